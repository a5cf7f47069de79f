"""What a dataset's files of rows add up to. Summaries merge, so no one holds all the rows."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.passes import FloatArray
from raybatch.report.context import ReportContext, percentiles
from raybatch.report.explain import examples
from raybatch.report.stats import distinct, errors, missing, quality, slices, timeline
from raybatch.report.stats.slice_values import shown, whole_values
from raybatch.report.stats.slices import Counts, add_counts, count_by
from raybatch.report.stats.weighted import Overlap
from raybatch.scores import is_of_answer, ranking
from raybatch.scores.answers import OUTSIDE
from raybatch.store.arrivals import Arrivals
from raybatch.store.data_files import DataFile, read_file
from raybatch.store.keys import answer_keys

MOST_REASONS = 10
MOST_FAILED = 5  # rows that are named, for each kind of error
_SAMPLES = {"texts": distinct.of_rows, "answers": distinct.of_answers}
_PLACE = re.compile(r".* (line|item) \d+ ")


@dataclass
class Summary:
    # Rows by kind: rows, failed, truncated, flagged, lost, unpatched, outside_rated.
    counts: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)  # the commonest errors
    missing: Counter[tuple[str, str]] = field(default_factory=Counter)  # see `missing`
    lost: Counter[str] = field(default_factory=Counter)  # rows, by lost character
    groups: Counter[int] = field(default_factory=Counter)  # rows, by id
    classes: Counter[str] = field(default_factory=Counter)  # rows, by prediction
    p_error: FloatArray | None = None  # the sums of its terms
    overlap: Overlap | None = None  # with the rated rows, if those have weights
    days: Counts = field(default_factory=dict)  # None for the rows with no time
    slices: dict[str, Counts] = field(default_factory=dict)  # by column
    pruned: set[str] = field(default_factory=set)  # the columns that had too many values to count
    new: "Summary | None" = None  # of the new rows alone, with no flagged rows and no sample
    # By score, the number of rows that have a percentile and the sum of those.
    percentiles: dict[str, FloatArray] = field(default_factory=dict)
    # Samples of the distinct "texts" and "answers", in pieces: see `distinct`. Under the stored
    # name of a column of `by` are those of its slices.
    distinct: dict[str, list[pa.Table]] = field(default_factory=dict)
    examples: pa.Table | None = None
    flagged: pa.Table | None = None  # the examples that are listed as flagged rows
    failed: dict[str, list[Any]] = field(default_factory=dict)  # the last rows' ids, by error
    quality: FloatArray | None = None  # the sums of the metric's terms
    # Evenly spaced rows, in pieces: each score's values, and under "terms" the metric's.
    sample: dict[str, list[FloatArray]] = field(default_factory=dict)

    def sampled(self, name: str) -> FloatArray:
        return np.concatenate(self.sample[name])

    def distinct_rows(self, score: str | None = None) -> pa.Table | None:
        """A sample of the distinct texts, or of the distinct answers for a score of those."""
        pieces = self.distinct.get(_unit(score))
        return distinct.merged(pieces) if pieces else None


@dataclass(frozen=True)
class Summariser:
    context: ReportContext
    arrivals: Arrivals | None  # without them, every row is new
    examples: int
    metric: str
    sampled_scores: Sequence[str]
    sampled_share: float  # of the rows
    by: Sequence[str] = ()
    flagged: int = 0  # rows to list

    def __call__(self, some_files: Sequence[DataFile]) -> Summary:
        total = Summary(new=Summary())
        for rows in map(read_file, some_files):
            summary = self._summarise(rows)
            is_new = self._is_new(rows)
            if is_new.any():
                new = summary if is_new.all() else self._summarise(rows.filter(is_new))
                summary.new = replace(new, sample={}, days={})
            if self.examples:
                self._choose_examples(summary, rows, is_new)
            self.add(total, summary)
        for part in filter(None, [total, total.new]):  # so that little is sent to the driver
            part.distinct = {unit: [distinct.merged(p)] for unit, p in part.distinct.items()}
        return total

    def _choose_examples(self, summary: Summary, rows: pa.Table, is_new: np.ndarray) -> None:
        rows = rows.append_column("new", pa.array(is_new))
        unusual = examples.highest(rows, self.context.example_scores, self.examples)
        summary.examples, summary.failed = self._shown(rows.take(unusual)), _failed(rows)
        if summary.new and is_new.all():
            summary.new.examples = summary.examples
        elif summary.new and self.context.review_score:
            new = rows.filter(is_new)
            unusual = examples.highest(new, self.context.example_scores, self.examples)
            summary.new.examples = self._shown(new.take(unusual))
        if flagged := rows.filter(rows["flagged"]):
            listed = examples.first_flagged(flagged, self.context.flag_score, self.flagged)
            summary.flagged = self._shown(listed.drop_columns(examples.of_answers(listed)))

    def _shown(self, rows: pa.Table) -> pa.Table:
        """As examples, with their `slices` as JSON and their `day`."""
        values = {name: whole_values(rows[slices.stored(name)]) for name in self.by}
        by_row = ({name: shown(values[name][n]) for name in values} for n in range(len(rows)))
        days = timeline.days_of(rows).to_pylist()
        days = [None if day is None else timeline.spelled(day) for day in days]
        listed = examples.shown(rows).append_column("day", pa.array(days, pa.string()))
        return listed.append_column("slices", pa.array(map(json.dumps, by_row), pa.string()))

    def flagged_in(
        self, names: Sequence[tuple[str, Any]], count: int, some_files: Sequence[DataFile]
    ) -> dict[tuple[str, Any], pa.Table | None]:
        """The first flagged rows of some slices, each named by its stored column and its value."""
        listed: dict[tuple[str, Any], pa.Table | None] = {}
        for rows in map(read_file, some_files):
            rows = rows.drop_columns(examples.of_answers(rows)).filter(rows["flagged"])
            rows = rows.append_column("new", pa.array(self._is_new(rows), pa.bool_()))
            places = slices.places_of(rows, {column for column, _ in names})
            for name in filter(places.__contains__, names):
                first = examples.first_flagged(
                    rows.take(places[name]), self.context.flag_score, count
                )
                both = listed.get(name), self._shown(first)
                listed[name] = examples.merge_flagged(both, self.context.flag_score, count)
        return listed

    def _is_new(self, rows: pa.Table) -> np.ndarray:
        return self.arrivals.is_new(rows) if self.arrivals else np.ones(len(rows), bool)

    def add(self, total: Summary, other: Summary) -> None:
        total.counts.update(other.counts)
        total.missing.update(other.missing)
        total.lost.update(other.lost)
        total.groups.update(other.groups)
        add_counts(total.days, other.days)
        total.pruned |= other.pruned
        for column, counts in other.slices.items():
            if add_counts(total.slices.setdefault(column, {}), counts):
                total.pruned.add(column)
        if total.new and other.new:
            self.add(total.new, other.new)
        total.classes.update(other.classes)
        if other.p_error is not None:
            total.p_error = other.p_error + (0 if total.p_error is None else total.p_error)
        if other.overlap:
            total.overlap = total.overlap + other.overlap if total.overlap else other.overlap
        total.reasons = Counter(dict((total.reasons + other.reasons).most_common(MOST_REASONS)))
        total.failed = {
            kind: [*total.failed.get(kind, ()), *other.failed.get(kind, ())][-MOST_FAILED:]
            for kind in total.reasons
        }
        for name, sums in other.percentiles.items():
            total.percentiles[name] = sums + total.percentiles.get(name, 0)
        for unit, samples in other.distinct.items():
            total.distinct[unit] = distinct.bounded(total.distinct.get(unit, []) + samples)
        for name, pieces in other.sample.items():
            total.sample.setdefault(name, []).extend(pieces)
        if other.quality is not None:
            total.quality = other.quality + (0 if total.quality is None else total.quality)
        both = total.examples, other.examples
        total.examples = examples.merge(both, self.context.example_scores, self.examples)
        both = total.flagged, other.flagged
        total.flagged = examples.merge_flagged(both, self.context.flag_score, self.flagged)

    def _summarise(self, table: pa.Table) -> Summary:
        reasons = Counter(map(_kind_of, table["error"].drop_null().to_pylist()))
        summary = Summary(Counter(rows=len(table), failed=reasons.total()), reasons)
        summary.missing = missing.count(table, self.context.scores)
        for column in ("truncated", "flagged"):
            summary.counts[column] = pc.sum(table[column]).as_py() or 0
        if "lost" in table.column_names:
            summary.lost.update("".join(table["lost"].drop_null().to_pylist()))
        for column in {"lost", "unpatched"}.intersection(table.column_names):
            summary.counts[column] = sum(map(bool, table[column].to_pylist()))
        for column, counts in (("group", summary.groups), ("prediction", summary.classes)):
            if column in table.column_names:
                counts.update(table[column].drop_null().to_pylist())
        if "time" in table.column_names:
            summary.days = count_by(timeline.days_of(table), table)
        summary.slices = {name: count_by(table[slices.stored(name)], table) for name in self.by}
        if self.context.rated:
            summary.counts[OUTSIDE] = pc.sum(table[OUTSIDE]).as_py() or 0
            p_error = ranking("p_error", table)
            summary.p_error = errors.terms(p_error, summary.counts[OUTSIDE])
            if answers := self.context.rated.answers:
                summary.overlap = Overlap.of(p_error, answer_keys(table), answers)
        size = math.ceil(len(table) * self.sampled_share)
        spaced = np.arange(size) * len(table) // max(1, size)
        may_drift = {unit: self._may_drift(table, unit) for unit in _SAMPLES}
        comparable = missing.without_filled(table, self.context.logged_only)
        for name in self.context.scores:
            if name in self.sampled_scores:
                summary.sample[name] = [ranking(name, table)[spaced]]
            values = ranking(name, comparable)
            compared = values[may_drift[_unit(name)] & ~np.isnan(values)]
            if len(calibration := self.context.calibration_of(name)) and len(compared):
                ranks = percentiles(compared, calibration)
                summary.percentiles[name] = np.array([len(ranks), ranks.sum()])
        for unit, sample_of in _SAMPLES.items():
            scores = [name for name in self.context.scores if _unit(name) == unit]
            if not scores and unit == "texts" and summary.classes:
                scores = [self.context.flag_score]
            if scores and may_drift[unit].any():
                summary.distinct[unit] = [sample_of(comparable.filter(may_drift[unit]), scores)]
        if self.by and (judged := table.filter(table["flagged"].is_valid())):
            sample_of = _SAMPLES[_unit(self.context.flag_score)]
            texts = sample_of(judged, [self.context.flag_score])
            for column in map(slices.stored, self.by):
                summary.distinct[column] = [slices.texts_by(judged[column], texts)]
        if self.metric in table.column_names:
            terms = quality.terms(self.metric, table)
            summary.quality, summary.sample["terms"] = terms.sum(axis=0), [terms[spaced]]
        return summary

    def _may_drift(self, table: pa.Table, unit: str) -> np.ndarray:
        """The rows of the kind that calibrates. The answers to a common text do, but not it."""
        is_scored: np.ndarray = table["error"].is_null().to_numpy()
        if self.context.has_accepted or (self.context.has_common and unit == "texts"):
            return np.logical_and(is_scored, table["p_value"].to_numpy() != 1)
        return is_scored


def _unit(score: str | None) -> str:
    """What the calibration rows count once each, for this score."""
    return "answers" if score and is_of_answer(score) else "texts"


def _failed(rows: pa.Table) -> dict[str, list[Any]]:
    """The ids of the rows that could not be scored, by kind of error."""
    failed = rows.select(["id", "error"]).filter(rows["error"].is_valid())
    ids, by_kind = examples.shown_ids(failed["id"]).to_pylist(), defaultdict(list)
    for id_, error in zip(ids, failed["error"].to_pylist(), strict=True):
        by_kind[_kind_of(error)].append(id_)
    return by_kind


def _kind_of(error: str) -> str:
    """Without its place in the file, and without what follows a colon, which may quote the row."""
    return _PLACE.sub(lambda place: f"the {place[1]} ", error.partition(": ")[0])
