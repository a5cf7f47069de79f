"""The job keys that say where the work is done."""

from typing import Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
)

from raybatch.config.schema.section import Section


class Resources(Section):
    executor: Literal["auto", "local", "ray"] = Field(default="auto", examples=["local"])
    """Chooses whether the work is done in the calling process (`local`) or by Ray's actors (`ray`).
    Both give the same numbers, and either resumes the other's run. Of the keys below, `local` reads
    only `device` and `cpus_per_actor`.

    `auto` takes Ray if there is an address or an open connection, or if the job would use several
    actors, as it does on a machine with several GPUs or at least eight cores. On CPUs it stays
    local for less than 1 MB of changed files, or 64 KB if a score decodes.
    """
    actors: PositiveInt | Literal["auto"] = Field(default="auto", examples=[8])
    """Sets how many actors there are in all. `auto` starts as many as fit and have work, and uses
    nodes that join during the run.
    """
    members_per_actor: PositiveInt | Literal["auto"] = Field(default="auto", examples=[1])
    """Sets how many of an ensemble's members share an actor. On CPUs, `auto` puts them all into
    one. On GPUs, it spreads them over as many as it can. GPUs that are left over hold a further
    copy of the ensemble, if its members fit into half of each card's memory.
    """
    cpus_per_actor: PositiveInt | None = Field(default=None, examples=[2])
    """Sets how many cores and threads each actor has. By default a GPU's actor uses that GPU's
    share of its node's cores, and reserves one of them. Any other actor has up to 4.
    """
    device: Literal["auto", "cpu", "gpu"] = Field(default="auto", examples=["cpu"])
    """Chooses whether the models run on CPUs or GPUs. `auto` takes GPUs if the machine or cluster
    has any, or if the job waits for a cluster that has no worker yet. A GPU that torch cannot use
    is refused.
    """
    wait: bool = Field(default=False, examples=[True])
    """Waits for an autoscaler to add nodes, instead of refusing a job that does not fit the
    cluster. If ten minutes bring no room and `members_per_actor` is `auto`, an ensemble's members
    are packed on fewer actors.
    """
    timeout_s: PositiveFloat = Field(default=180, examples=[600])
    """Replaces actors that have finished no batch or decoding step for this many seconds. Starting
    and loading may take ten times as long.
    """
    verify: bool = Field(default=False, examples=[True])
    """Checks that an ensemble gives the same scores on several actors as in one process, by
    decoding four sentences in both ways. The run fails if a score differs by more than 1e-4 in
    float32 or 0.05 in bfloat16. For scores above 1, the difference is relative.
    """
