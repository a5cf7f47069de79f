"""What each model pass costs a row."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raybatch.detector.method import Method
from raybatch.passes import Pass, Step


@dataclass
class Costs:
    seconds: dict[Step, float] = field(default_factory=lambda: defaultdict(float))  # of one actor
    rows: dict[Step, int] = field(default_factory=lambda: defaultdict(int))

    @classmethod
    def of(cls, seconds: Mapping[Step, float], rows: int) -> "Costs":
        return cls(dict(seconds), dict.fromkeys(seconds, rows))

    def add(self, other: "Costs") -> None:
        for step, seconds in other.seconds.items():
            self.seconds[step] += seconds
            self.rows[step] += other.rows[step]

    def record(self, method: Method, earlier: Mapping[str, list[float]]) -> dict[str, list[float]]:
        """Seconds and rows by fingerprint, earlier runs' included: a rerun may compute nothing."""
        totals = {}
        for step in method.steps(method.passes):
            name = f"{step}-{method.fingerprint(step)}"
            seconds, rows = earlier.get(name, (0, 0))
            totals[name] = [seconds + self.seconds[step], rows + self.rows[step]]
        return totals


def pass_costs(method: Method, totals: Mapping[str, list[float]]) -> dict[str, dict[str, Any]]:
    """The report's `passes`, from what `Costs.record` gave."""
    found = {}
    for name in (name for name in Pass if name in method.passes):
        steps = [totals[f"{step}-{method.fingerprint(step)}"] for step in method.steps({name})]
        is_known = all(rows for _, rows in steps)
        found[str(name)] = {
            "seconds_a_row": sum(seconds / rows for seconds, rows in steps) if is_known else None,
            "scores": [score for score in method.recipe.scores if name in method.needs(score)],
        }
    return found
