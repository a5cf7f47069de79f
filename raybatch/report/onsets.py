"""Since when a dataset or a slice has been bad, and where the rows of each group lie.

This takes a second look at the rows, so that only the slices that are bad are counted by day. A
night with nothing wrong does without it.
"""

import datetime
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.errors import DamagedError
from raybatch.report import schema
from raybatch.report.checks import flagged_share
from raybatch.report.checks.rows import bad_slices, judged_rows
from raybatch.report.stats import slices, timeline
from raybatch.report.stats.slices import Counts, add_counts, count_by
from raybatch.store.arrivals import Arrivals, read_arrivals
from raybatch.store.catalog import Catalog
from raybatch.store.data_files import DataFile, read_keys
from raybatch.store.output import date_of
from raybatch.store.shuffle import Mapper, in_tasks
from raybatch.store.tables import ROWS

log = logging.getLogger("raybatch")

MOST_SLICES = 20  # of a dataset, that get an onset
DAYS_BACK = 90  # rows that left the corpus before then are not read
DAYS_SHOWN = 60
MOST_VALUES = 20  # of a column, in a group
_NONE = np.empty(0, int)


class Part(NamedTuple):
    """The rows that have a value in a column of `by`, or in `group`. With no column, all rows."""

    column: str | None = None
    value: Any = None

    @property
    def counted(self) -> int:
        """The place in `Counts` of the rows that a finding is about: all, or the flagged ones."""
        return 0 if self.column == "group" else 2


# By part, and by `time`, by `nights`, by the time of its `new` rows, or for a group's own rows by
# `day` or a column of `by`.
Tallies = dict[tuple[Part, str], Counts]


@dataclass(frozen=True)
class _Counter:
    parts: Sequence[Part]
    by: Sequence[str]
    arrivals: Arrivals | None  # None if the groups are of all rows
    date: str
    first_date: str  # of the files that are read, where each date has its own

    def __call__(self, some_files: Sequence[DataFile]) -> Tallies:
        total: Tallies = {}
        names = ["error", "flagged", "time", "first_seen", "group", *map(slices.stored, self.by)]
        for file in some_files:
            try:
                _add(total, self._tallies(file, read_keys(file, names)))
            except DamagedError as error:
                if not file.last_seen:
                    raise
                log.warning("%s Its rows are left out of the days that findings give.", error)
        return total

    def _tallies(self, file: DataFile, rows: pa.Table) -> Tallies:
        rows = rows.append_column("day", timeline.days_of(rows))
        seen = rows["first_seen"].combine_chunks().dictionary_encode(null_encoding="encode")
        nights = [self._night(file, night) for night in seen.dictionary.to_pylist()]
        rows = rows.append_column("night", pa.array(nights, pa.string()).take(seen.indices))
        places = slices.places_of(rows, [slices.stored(column) for column in self.by])
        tallies: Tallies = {}
        for part in self.parts:
            if part.column == "group" and "group" in rows.column_names:
                held = rows.filter(pc.equal(rows["group"], part.value))
                tallies |= {} if file.last_seen else self._of_group(part, held)
            else:
                held = (
                    rows.take(places.get((part.column, part.value), _NONE)) if part.column else rows
                )
            if held := held.filter(pc.field("night").is_null() | (pc.field("night") != "")):
                tallies[part, "time"] = count_by(held["day"], held)
                tallies[part, "nights"] = count_by(held["night"], held)
                if self.arrivals and not file.last_seen:
                    new = held.filter(self.arrivals.is_new(held))
                    tallies[part, "new"] = count_by(new["day"], new)
        return tallies

    def _night(self, file: DataFile, first_seen: str | None) -> str | None:
        """Empty for a row that the file of an earlier date has too. No night is after the run's."""
        if not (date := date_of(first_seen or "")):
            return None
        if self.first_date <= date < file.facts.get("date", ""):
            return ""
        return first_seen if date <= self.date else f"{self.date.replace('-', '')}T"

    def _of_group(self, group: Part, rows: pa.Table) -> Tallies:
        rows = rows.filter(self.arrivals.is_new(rows)) if self.arrivals else rows
        columns = ["day", *map(slices.stored, self.by)]
        return {(group, column): count_by(rows[column], rows) for column in columns}


def add_onsets(
    report: schema.Measurements,
    by: Mapping[str, Sequence[str]],
    catalog: Catalog,
    run: Mapper,
    date: str,
) -> None:
    """Fill in those fields of the drift, the bad slices and the groups. `by` is by dataset."""
    rate = report["flag"]["rate"]
    for name, drift in report["drift"].items():
        rows, groups = judged_rows(report, name), report["groups"].get(name, [])
        bad = bad_slices(rows)[:MOST_SLICES]
        is_high = bool(drift["since"] or list(flagged_share.CHECK.find(report, name)))
        if not (is_high or bad or groups):
            continue
        of_slices = [Part(slices.stored(one["column"]), one["value"]) for one in bad]
        of_groups = [Part("group", group["id"]) for group in groups]
        arrivals = read_arrivals(catalog).get(name) if rows.new else None
        stored = _files(catalog, name, date)
        first_date = min((file.facts.get("date", date) for file in stored), default=date)
        counter = _Counter([Part(), *of_slices, *of_groups], by[name], arrivals, date, first_date)
        tallies: Tallies = {}
        for of_task in run(counter, list(in_tasks(stored))):
            _add(tallies, of_task)
        periods, late = partial(_periods, tallies), _late_rows(tallies, arrivals)

        if is_high and Part() in late:
            drift["late"] = late[Part()]
        # Late rows may be all that is bad, so then only a clear rise counts.
        if is_high and (onset := timeline.onset(*periods(Part()), rate, is_bad=Part() not in late)):
            drift["onset"] = onset
            drift["since"] = onset["day"] if onset["basis"] == "time" else drift["since"]
        for one, part in zip(bad, of_slices, strict=True):
            if part in late:
                one["late"] = late[part]
            one["onset"] = timeline.onset(*periods(part), rate, is_bad=part not in late)
            one["days"] = timeline.timeline(periods(part)[0])[-DAYS_SHOWN:]
        for group, part in zip(groups, of_groups, strict=True):
            if part in late:
                group["late"] = late[part]
            _place_group(group, part, tallies, by[name], rows.scored)


def _files(catalog: Catalog, dataset: str, date: str) -> list[DataFile]:
    """The current ones, and those whose rows left lately. A backfill leaves later dates out."""
    first = (datetime.date.fromisoformat(date) - datetime.timedelta(DAYS_BACK)).isoformat()
    left = (f for f in catalog.retained(ROWS, dataset) if first <= (f.last_seen or "") <= date)
    return [file for file in (*left, *catalog.current(ROWS, dataset)) if file.rows]


def _add(total: Tallies, other: Tallies) -> None:
    for key, counts in other.items():
        add_counts(total.setdefault(key, {}), counts)


def _periods(tallies: Tallies, part: Part) -> tuple[Counts, schema.Basis]:
    """By the rows' own times if most flagged rows have one. A single night dates nothing."""
    days = tallies.get((part, "time"), {})
    place = part.counted
    dated = {day: counts for day, counts in days.items() if day is not None}
    if 2 * sum(counts[place] for counts in dated.values()) > sum(c[place] for c in days.values()):
        return dated, "time"
    nights = {night: c for night, c in tallies.get((part, "nights"), {}).items() if night}
    return nights if len(tallies.get((Part(), "nights"), {}).keys() - {None}) > 1 else {}, "nights"


def _late_rows(tallies: Tallies, arrivals: Arrivals | None) -> dict[Part, schema.Late]:
    """Of the parts in which most are dated before both the last run and its latest row."""
    if not (arrivals and arrivals.since):
        return {}
    days, new_days = (tallies.get((Part(), by), {}) for by in ("time", "new"))
    earlier = (day for day in days if day is not None and days[day][0] > new_days.get(day, [0])[0])
    if (latest := max(earlier, default=None)) is None:
        return {}
    end = min(timeline.spelled(latest), arrivals.since_date or arrivals.since[:10])
    late: dict[Part, schema.Late] = {}
    for part in (part for part, by in tallies if by == "new"):
        new = {day: int(counts[part.counted]) for day, counts in tallies[part, "new"].items()}
        dated = {timeline.spelled(d): rows for d, rows in new.items() if d is not None and rows}
        old = {day: rows for day, rows in dated.items() if day < end}
        if 2 * sum(old.values()) > sum(new.values()):
            late[part] = {"rows": sum(old.values()), "first_day": min(old), "last_day": max(old)}
    return late


def _place_group(
    group: schema.Group, part: Part, tallies: Tallies, by: Sequence[str], scored: int
) -> None:
    days = tallies.get((part, "day"), {})
    group["flagged"] = sum(int(counts[2]) for counts in days.values())
    shown = timeline.timeline({day: counts for day, counts in days.items() if day is not None})
    group["days"] = shown[-DAYS_SHOWN:]
    for column in by:
        counts = tallies.get((part, slices.stored(column)), {})
        commonest = sorted(counts, key=lambda value: (-counts[value][0], str(value)))[:MOST_VALUES]
        group["slices"] += (
            {"column": column, "value": value, "rows": int(counts[value][0])} for value in commonest
        )
    # Its rows take the place of flags, so that a few ordinary rows in its region do not date it.
    held, basis = _periods(tallies, part)
    shares = {
        period: np.append(counts[:2], held[period][0] if period in held else 0)
        for period, counts in tallies.get((Part(), basis), {}).items()
        if period is not None
    }
    onset = timeline.onset(
        shares, basis, group["expected"] / max(1, scored), is_bad="late" not in group
    )
    group["since"] = onset["day"] if onset and onset["scored_before"] else None
