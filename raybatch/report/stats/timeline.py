"""A dataset's flags by day, and the day on which their current rise began."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch.passes import FloatArray
from raybatch.report.schema import Basis, Day, Flag, Onset
from raybatch.report.stats.drift import flagged_p_value
from raybatch.store.output import date_of

MOST_DAYS = 3660  # the latest
RISE = 2  # times the usual share
CHANCE = 0.01
PENALTY = 4  # with the log of the number of days: the log-likelihood that a change must gain

# Rows, scored rows and flagged rows, by day since 1970 or by the id of a night.
Counts = Mapping[Any, np.ndarray]


def days_of(rows: pa.Table) -> pa.Array | pa.ChunkedArray:
    """In UTC, since 1970. Null for a row with no time."""
    if "time" not in rows.column_names:
        return pa.nulls(len(rows), pa.int32())
    return rows["time"].cast(pa.date32()).cast(pa.int32())


def timeline(counts: Counts) -> list[Day]:
    days: dict[str, np.ndarray] = {}
    for period in sorted(counts)[-MOST_DAYS:]:  # an hourly job has several nights a day
        days[spelled(period)] = days.get(spelled(period), 0) + counts[period]
    return [Day(day=day, rows=int(c[0]), flagged=int(c[2])) for day, c in days.items()]


def rise_began(counts: Counts, flag: Flag) -> str | None:
    """The first day of a rise that chance does not explain, whatever the new rows show."""
    if flag["threshold"] is None:
        return None
    if not (rise := onset(counts, "time", flag["rate"], is_bad=False)):
        return None
    totals = rise["flagged"], rise["scored"]
    is_clear = flagged_p_value(*totals, flag["calibration_rows"], flag["rate"]) < CHANCE
    return rise["day"] if is_clear else None


def onset(counts: Counts, basis: Basis, rate: float, *, is_bad: bool = True) -> Onset | None:
    """The days are cut into stretches of one flagged share each. The rise is the last stretches
    that have twice the usual share: that of the calmest stretch, or the false-alarm rate.

    Rows that a test has found bad may show no such rise. Then theirs is the last stretches that
    have twice the rate, or else the last days that do. After a rise that is over, which may be all
    that the test found, those stretches need four times the rate.
    """
    if not (days := [day for day in sorted(counts)[-MOST_DAYS:] if counts[day][1]]):
        return None
    rows, flagged = np.array([counts[day][1:] for day in days], float).T
    starts = _stretches(rows, flagged)
    sizes, flags = (np.add.reduceat(values, starts) for values in (rows, flagged))
    # A stretch too short to show its share must not pass for the calmest.
    calmest = min(((flags + np.sqrt(flags + 1)) / sizes)[:-1], default=0)
    shares = np.repeat(flags / sizes, np.diff([*starts, len(days)]))
    raised = [shares >= RISE * max(rate, calmest if calmest < 1 / RISE else 0)]
    if is_bad and raised[0].any():
        raised += [shares >= RISE**2 * rate]
    elif is_bad:
        raised += [shares >= RISE * rate, flagged / rows >= RISE * rate]
    if (is_raised := next((by_day for by_day in raised if by_day[-1]), None)) is None:
        return None
    first = len(days) - int(np.append(~is_raised[::-1], True).argmax())
    return {
        "day": spelled(days[first]),
        "basis": basis,
        "scored": int(rows[first:].sum()),
        "flagged": int(flagged[first:].sum()),
        "scored_before": int(rows[:first].sum()),
        "flagged_before": int(flagged[:first].sum()),
    }


def _stretches(rows: FloatArray, flagged: FloatArray) -> list[int]:
    """Where each begins, by optimal partitioning (Jackson et al., 2005) of binomial counts."""
    rows, flagged = (np.append(0, values.cumsum()) for values in (rows, flagged))
    best, starts = np.zeros(len(rows)), np.zeros(len(rows), int)
    for end in range(1, len(rows)):
        n, k = rows[end] - rows[:end], flagged[end] - flagged[:end]
        fits = best[:end] + sum(part * np.log(np.maximum(part, 1) / n) for part in (k, n - k))
        starts[end] = fits.argmax()
        best[end] = fits.max() - PENALTY - np.log(len(rows))
    chosen = [int(starts[-1])]
    while chosen[0]:
        chosen.insert(0, int(starts[chosen[0]]))
    return chosen


def spelled(period: int | str) -> str:
    """The date of a day or of a night."""
    if isinstance(period, str):
        return date_of(period) or period
    return (date(1970, 1, 1) + timedelta(period)).isoformat()
