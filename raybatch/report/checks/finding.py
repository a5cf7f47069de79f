"""What a check is, and what it gives."""

import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from raybatch.report.schema import Measurements, Severity, SliceName


@dataclass(frozen=True)
class Finding:
    """One thing that a check has to say. `schema.Finding` describes the fields."""

    check: str
    dataset: str | None
    severity: Severity
    sentence: str
    figures: Mapping[str, float] = field(default_factory=dict)
    next_command: str | None = None
    slice: SliceName | None = None
    since: str | None = None


@dataclass(frozen=True)
class Check:
    name: str  # also the key of its limit in the job's `alert` section, if it has one
    find: Callable[[Measurements, str], Iterable[Finding]]  # called for each dataset, by name
    can_alert: bool = True  # then `metrics.prom` has its series on quiet nights too
    fails_run: bool = False  # its finding ends the run with an error, and is not in `alerts`


def command(report: Measurements, name: str, *options: str) -> str:
    """A raybatch command on the run's output folder, quoted for a shell."""
    return shlex.join(["raybatch", name, report["output"], *options])
