"""The filters and the order of `raybatch rows` that go by the values of a column."""

import datetime
import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.commands.selection import Selection
from raybatch.config.loading import parse_day
from raybatch.corpus.layout import KEPT_BY, listing
from raybatch.errors import JobError
from raybatch.report.stats.slice_values import is_spelled_by, shown, spelled_value, whole_values

log = logging.getLogger("raybatch")

MOST_VALUES, MOST_LISTED = 1000, 20  # that are counted and named when a slice has no rows
SORTED_CHARACTERS = 200
Columns = Mapping[str, pa.Array | pa.ChunkedArray]


class Slices:
    """Rows must match in every column that is named, and there with any of its values."""

    def __init__(self, selection: Selection, schema: pa.Schema) -> None:
        self._wanted = defaultdict[str, list[str]](list)
        for option in selection.slices:
            column, spelling = _parsed(option, schema.names)
            self._wanted[column].append(spelling)
        self._seen = {column: Counter[str]() for column in self._wanted}
        self._matched = set[tuple[str, str]]()

    def hold(self, columns: Columns, rows: int) -> np.ndarray:
        is_held = np.ones(rows, bool)
        for column, spellings in self._wanted.items():
            if column not in columns:  # it is another dataset's
                return np.zeros(rows, bool)
            values = whole_values(columns[column])
            counts, matching = Counter(values), set()
            for spelling in spellings:
                if matches := {value for value in counts if is_spelled_by(value, spelling)}:
                    self._matched.add((column, spelling))
                    matching |= matches
            is_held &= np.fromiter((value in matching for value in values), bool, rows)
            if len(seen := self._seen[column]) < MOST_VALUES:
                seen.update(
                    {spelled_value(shown(v)): n for v, n in counts.most_common(MOST_VALUES)}
                )
        return is_held

    def warn_of_unmatched(self) -> None:
        for column, spellings in self._wanted.items():
            unmatched = [s for s in spellings if (column, s) not in self._matched]
            if unmatched and (seen := [value for value, _ in self._seen[column].most_common()]):
                log.warning(
                    "None of these rows has %s as its `%s`. They have %s.",
                    *(listing(unmatched), column.removeprefix(KEPT_BY), listing(seen, MOST_LISTED)),
                )


class Days:
    """Rows whose `time` is on some days in UTC, which are the days of the report's timeline."""

    def __init__(self, selection: Selection) -> None:
        bounds = (selection.day, selection.since), (selection.day, selection.until)
        firsts, lasts = ([parse_day(d) for d in days if d is not None] for days in bounds)
        self._is_given = bool(firsts or lasts)
        self._first = max(firsts, default=datetime.date.min)
        self._last = min(lasts, default=datetime.date.max)
        if self._first > self._last:
            raise JobError(f"No day is both from {self._first} on and up to {self._last}.")
        self._seen, self._count = set[datetime.date](), 0
        self._has_time = dict[str, bool]()  # by dataset

    def hold(self, dataset: str, rows: pa.Table) -> np.ndarray:
        has_time = "time" in rows.column_names
        if not (self._is_given and has_time):
            self._has_time.setdefault(dataset, False)
            return np.full(len(rows), not self._is_given)
        self._has_time[dataset] = True
        days = rows["time"].cast(pa.date32())
        self._seen.update(filter(None, pc.min_max(days).as_py().values()))
        is_held = pc.and_(pc.greater_equal(days, self._first), pc.less_equal(days, self._last))
        self._count += pc.sum(is_held).as_py() or 0
        return np.asarray(is_held.fill_null(False), bool)

    def check(self) -> None:
        """Say why there are no rows, or none of some dataset."""
        if not self._is_given:
            return
        if timeless := [name for name, has_time in self._has_time.items() if not has_time]:
            lack = f"The rows of {listing(timeless)} have no day, because the job names no `time`."
            if len(timeless) == len(self._has_time):
                raise JobError(f"{lack} --new gives the rows that came last.")
            log.warning("%s They are left out.", lack)
        if self._seen and not self._count:
            days = min(self._seen), max(self._seen)
            log.warning("No row is of those days. These rows are from %s to %s.", *days)


def sort_field(name: str, schema: pa.Schema) -> pa.Field:
    names = [field.name for field in schema if not pa.types.is_nested(field.type)]
    if not (column := _column(name, names)):
        raise JobError(f"--sort {name}: the rows can be sorted by {_listed(names)}.")
    return schema.field(column)


def sort_keys(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """In the same order, as narrow values of a type that both Arrow and DuckDB sort."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return sort_keys(values.cast(kind.value_type))
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return values
    if pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        numbers = values.cast(pa.float64())
        return pc.if_else(pc.is_nan(numbers), None, numbers)
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return values.cast(pa.int32() if kind.bit_width == 32 else pa.int64())
    texts = (text and text[:SORTED_CHARACTERS] for text in whole_values(values))
    return pa.chunked_array([pa.array(texts, pa.string())])


def _parsed(option: str, names: Sequence[str]) -> tuple[str, str]:
    """The column and the value's spelling. Either may hold `=`."""
    for place in reversed([n for n, character in enumerate(option) if character == "="]):
        if column := _column(option[:place], names):
            return column, option[place + 1 :]
    fault = "there is no such column" if "=" in option else "write COLUMN=VALUE"
    raise JobError(f"--slice {option}: {fault}. The columns are {_listed(names)}.")


def _column(name: str, names: Sequence[str]) -> str | None:
    """A column of the job's `by` goes by the name that the report gives it."""
    column = next((column for column in (KEPT_BY + name, name) if column in names), None)
    if not column and name in ("reason", "nearest"):
        raise JobError(
            f"`{name}` is worked out only after the rows are chosen and sorted. Write them to a "
            "file with -o, and filter or sort that."
        )
    return column


def _listed(names: Sequence[str]) -> str:
    sliced_first = sorted(names, key=lambda name: not name.startswith(KEPT_BY))
    return listing(list(dict.fromkeys(name.removeprefix(KEPT_BY) for name in sliced_first)), 100)
