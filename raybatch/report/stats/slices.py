"""Flags by the values of a column: is a value above the flag rate, and does it stand out?"""

import heapq
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch.corpus.layout import KEEP, KEPT_BY
from raybatch.report.schema import Flag, Slice
from raybatch.report.stats.drift import flagged_p_value, hypergeometric_cdf
from raybatch.report.stats.slice_values import shown, whole_values
from raybatch.scores.statistics import draw_lots

MOST_COUNTED = 50_000  # values of a column; beyond that, the rarest are dropped as the count goes
MOST_SHOWN = 100  # of a column
STANDS_OUT = 1.5  # times the other rows' share: with enough rows, a trifle is significant

Counts = dict[Any, np.ndarray]  # rows, scored rows and flagged rows, by value


@dataclass(frozen=True)
class Criteria:
    """What it takes for a slice to be bad."""

    flag: Flag
    level: float
    least_share: float


def stored(column: str) -> str:
    """The name of a column of `by` in the table `rows`."""
    return KEEP + KEPT_BY + column


def places_of(rows: pa.Table, columns: Iterable[str]) -> dict[tuple[str, Any], np.ndarray]:
    """The positions of the rows, by each of these columns that they have and their value in it."""
    places = defaultdict(list)
    for column in filter(rows.column_names.__contains__, columns):
        for place, value in enumerate(whole_values(rows[column])):
            places[column, shown(value)].append(place)
    return {key: np.array(positions) for key, positions in places.items()}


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


def texts_by(values: pa.ChunkedArray, texts: pa.Table) -> pa.Table:
    """For `distinct.merged`: each of the rows' `texts` once in each slice that has it.

    The flagged ones get the lowest keys, so that a sample holds them all as long as it can.
    """
    codes = np.fromiter(map(cache(_code), map(shown, whole_values(values))), np.uint64)
    is_flagged = np.asarray(texts["flagged"].fill_null(False))
    lots = draw_lots(texts["key"].to_numpy() + codes, seed=0)
    keys = lots >> np.uint64(1) | (~is_flagged).astype(np.uint64) << np.uint64(63)
    return pa.table({"key": keys, "copies": texts["copies"], "flagged": is_flagged, "slice": codes})


def slices(
    columns: Mapping[str, Counts],
    samples: Mapping[str, pa.Table],
    scored: int,
    flagged: int,
    criteria: Criteria,
) -> list[Slice]:
    """Those that stand out, those above the rate, and the rest, each the most surprising first.

    `samples` has each column's merged `texts_by`. The columns share the level equally, so that one
    with many values does not weaken the tests of another.
    """
    flag, every_slice, listed = criteria.flag, sum(map(len, columns.values())), []
    against_rate, against_others = cache(flagged_p_value), cache(_fisher)

    def order(one: Slice) -> tuple[Any, ...]:
        chances = not one["stands_out"], not one["above_rate"], one["p_value"], one["rate_p_value"]
        return *chances, -one["flagged"], -one["rows"], str(one["value"])

    for column, counts in columns.items():
        texts, tests = _distinct_counts(counts, samples.get(column)), len(counts) * len(columns)
        all_texts, of_column = tuple(map(sum, zip(*texts.values(), strict=True))), []
        for value, (rows, n, k) in ((value, row.tolist()) for value, row in counts.items()):
            of_rate = tests * against_rate(*texts[value], flag["calibration_rows"], flag["rate"])
            is_high = bool(k) and k / n >= criteria.least_share
            is_apart = is_high and k * (scored - n) >= STANDS_OUT * (flagged - k) * n
            of_others = tests * against_others(*texts[value], *all_texts) if is_apart else 1
            one = Slice(
                column=column,
                value=value,
                rows=rows,
                scored=n,
                flagged=k,
                rate_p_value=min(1, of_rate),
                above_rate=is_high and of_rate <= criteria.level,
                p_value=min(1, every_slice * against_others(k, n, flagged, scored)),
                stands_out=of_others <= criteria.level,
            )
            of_column.append(one)
        listed += heapq.nsmallest(MOST_SHOWN, of_column, order)
    return sorted(listed, key=order)


def _fisher(flagged: int, rows: int, all_flagged: int, all_rows: int) -> float:
    """Fisher's exact test for more flags than the other rows have."""
    if flagged * all_rows <= rows * all_flagged:
        return 1
    return hypergeometric_cdf(rows - flagged, all_rows - all_flagged, all_flagged, rows)


def _distinct_counts(counts: Counts, sample: pa.Table | None) -> dict[Any, tuple[int, int]]:
    """By value, its flagged texts and all of its texts. They are exact if the sample is whole."""
    texts_a_row = {}
    if sample:
        sums = sample.group_by(["slice", "flagged"], use_threads=False)
        for of in sums.aggregate([("copies", "count"), ("copies", "sum")]).to_pylist():
            texts_a_row[of["slice"], of["flagged"]] = of["copies_count"] / of["copies_sum"]
    texts = {}
    for value, (_, scored, flagged) in ((value, row.tolist()) for value, row in counts.items()):
        unflagged = round((scored - flagged) * texts_a_row.get((_code(value), False), 1))
        flagged = round(flagged * texts_a_row.get((_code(value), True), 1))
        texts[value] = flagged, flagged + unflagged
    return texts


def _code(value: Any) -> int:
    """The same in every process, and for numbers that are equal."""
    is_number = isinstance(value, int | float)
    return zlib.crc32(repr(hash(value) if is_number else value).encode())


def notes(dataset: str, columns: Mapping[str, Counts], pruned: Collection[str]) -> Iterator[str]:
    for column, counts in columns.items():
        if column in pruned or len(counts) > MOST_SHOWN:
            many = f"over {MOST_COUNTED:,}" if column in pruned else f"{len(counts):,}"
            doubt = " The counts of its rarer values may be low." if column in pruned else ""
            yield (
                f"`{column}` has {many} values in {dataset}, so its slices are capped at the "
                f"{MOST_SHOWN} that stand out most.{doubt}"
            )
