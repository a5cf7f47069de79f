"""The spread of each AUROC over several seeds."""

import statistics
from collections.abc import Sequence
from typing import Any


def add_repeats(
    report: dict[str, Any], others: Sequence[dict[str, Any]], seeds: Sequence[int]
) -> None:
    """`others` are the reports of the same job from the seeds after the first."""
    for rows in zip(*(found["detection"] for found in (report, *others)), strict=True):
        values = [row["auroc"] for row in rows]
        is_whole = None not in values
        rows[0]["repeats"] = {
            "seeds": list(seeds),
            "auroc": values,
            "mean": statistics.fmean(values) if is_whole else None,
            "std": statistics.stdev(values) if is_whole else None,
        }
