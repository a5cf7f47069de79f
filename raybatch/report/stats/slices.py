"""Flags by the values of a column, and whether a value has more than its share."""

import heapq
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch.report.schema import Slice
from raybatch.report.stats.drift import hypergeometric_cdf
from raybatch.report.stats.slice_values import shown, whole_values

MOST_COUNTED = 50_000  # values of a column; beyond that, the rarest are dropped as the count goes
MOST_SHOWN = 100  # of a column

Counts = dict[Any, np.ndarray]  # rows, scored rows and flagged rows, by value


def count_by(values: pa.ChunkedArray, scores: pa.Table) -> Counts:
    """Values are numbers, booleans, null or short texts, so that JSON can hold them."""
    flags = [np.ones(len(scores)), scores["error"].is_null(), scores["flagged"].fill_null(False)]
    places: dict[Any, int] = {}
    place = [places.setdefault(shown(value), len(places)) for value in whole_values(values)]
    sums = [np.bincount(np.array(place, int), np.asarray(f), len(places)) for f in flags]
    return dict(zip(places, np.array(sums, int).T, strict=True))


def add_counts(total: Counts, other: Counts) -> bool:
    """Whether any value had to be dropped."""
    for value, counts in other.items():
        total[value] = total.get(value, 0) + counts
    if len(total) <= MOST_COUNTED:
        return False
    for value in heapq.nsmallest(len(total) - MOST_COUNTED // 2, total, lambda v: total[v][0]):
        del total[value]
    return True


def slices(columns: Mapping[str, Counts], scored: int, flagged: int) -> list[Slice]:
    """The most surprising first. Each is tested against the other rows, by Fisher's exact test,
    and its p-value is multiplied by the number of slices.
    """
    tests, listed = sum(map(len, columns.values())), []

    def p_value(rows: int, its_flagged: int) -> float:
        if its_flagged * scored <= rows * flagged:
            return 1
        unflagged = rows - its_flagged
        return min(1, tests * hypergeometric_cdf(unflagged, scored - flagged, flagged, rows))

    def order(one: Slice) -> tuple[float, int, int, str]:
        return one["p_value"], -one["flagged"], -one["rows"], str(one["value"])

    for column, counts in columns.items():
        of_column = (
            Slice(column=column, value=value, rows=n, flagged=k, p_value=p_value(m, k))
            for value, (n, m, k) in ((value, row.tolist()) for value, row in counts.items())
        )
        listed += heapq.nsmallest(MOST_SHOWN, of_column, order)
    return sorted(listed, key=order)


def notes(dataset: str, columns: Mapping[str, Counts], pruned: Collection[str]) -> Iterator[str]:
    for column, counts in columns.items():
        if column in pruned or len(counts) > MOST_SHOWN:
            many = f"over {MOST_COUNTED:,}" if column in pruned else f"{len(counts):,}"
            doubt = " The counts of its rarer values may be low." if column in pruned else ""
            yield (
                f"`{column}` has {many} values in {dataset}, so its slices are capped at the "
                f"{MOST_SHOWN} that stand out most.{doubt}"
            )
