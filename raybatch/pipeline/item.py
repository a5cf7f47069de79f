"""One shard to work on, as the driver knows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from raybatch.passes import Step
from raybatch.store.tables import Partition


@dataclass(frozen=True, slots=True)
class Trail:
    """What models have done for a shard in this run."""

    steps: frozenset[Step] = frozenset()
    segments: tuple[tuple[Step, str], ...] = ()  # the paths of the results
    failures: Mapping[bytes, str] = field(default_factory=dict)  # by row key

    def __add__(self, other: "Trail") -> "Trail":
        failures = {**self.failures, **other.failures}
        return Trail(self.steps | other.steps, self.segments + other.segments, failures)


@dataclass(frozen=True, slots=True)
class Item:
    role: str
    path: str
    rows: int
    permute: bool
    steps: frozenset[Step]
    part: str | None  # where a dataset's scores go
    unreadable: int  # rows that have an error already
    stored: int = 0  # rows that need no model in this run
    partitions: Mapping[Step, Partition] | None = None  # the results of earlier runs
    trail: Trail = Trail()

    @property
    def to_compute(self) -> int:
        return self.rows - self.unreadable - self.stored

    @property
    def needs_an_actor(self) -> bool:
        return bool(self.to_compute and self.steps - self.trail.steps)
