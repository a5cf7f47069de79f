"""From pass results to the output's columns. Batch jobs and `Detector` share this one way."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch.columns import COLUMNS, EMBEDDINGS, Column, joined_texts, spread
from raybatch.config.resolved import ResolvedConfig
from raybatch.corpus.layout import TEXT_LISTS
from raybatch.detector import accepted
from raybatch.groups.points import Reference, as_points
from raybatch.passes import FloatArray, IntArray, TextArray, to_arrow
from raybatch.scores import SCORES, conformal, familiar, ranking, windows
from raybatch.scores.bigrams import Bigrams
from raybatch.scores.rows import Rows
from raybatch.scores.score import Columns, Fit

GROUPS = "groups"  # among the fits, the reference rows of the search for groups
ACCEPTED = "accepted"  # among the fits, the keys and vectors of rows that are never flagged
COMMON = "common"  # among the fits, the keys of texts that the in-domain rows often repeat
COMMON_MESSAGES = "messages"  # among the fits, the keys of those that the fit chats often repeat
CLASS_MIX = "class_mix"  # among the fits, how many in-domain rows were given each class
USAGE = "usage"  # among the fits, the hashed words and the forms that reasons are drawn from
PREDICTION = ("prediction", "confidence")  # the columns of a classifier


def class_mix(predictions: TextArray) -> Fit:
    counts = Counter(predictions).items()
    return Fit({name: np.array(count) for name, count in counts if name is not None})


@dataclass(frozen=True)
class FittedDetector:
    config: ResolvedConfig
    identity: str  # names the config, the fit rows and the calibration rows
    fits: Mapping[str, Fit] = field(default_factory=dict)
    calibration: Mapping[str, FloatArray] = field(default_factory=dict)  # sorted, by signal
    rows: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # counts, by role
    calibration_keys: Mapping[str, np.ndarray] = field(default_factory=dict)  # in that order
    answer_columns: Mapping[str, str] = field(default_factory=dict)  # as the fit named them
    kept: Mapping[str, str] = field(default_factory=dict)  # for custom scores: columns, by name

    @property
    def notes(self) -> list[str]:
        return [f"{name}: {note}" for name, fit in self.fits.items() for note in fit.notes]

    @property
    def calibration_rows(self) -> int:
        return len(self.calibration.get(self.config.flag_score, ()))

    @property
    def can_flag(self) -> bool:
        return self.calibration_rows >= conformal.rows_needed(self.config.flag_rate)

    @property
    def can_accept(self) -> bool:
        """Accepting a text says nothing of whether the next answer to it has support."""
        return self.config.answer_evidence(self.config.flag_score).isdisjoint(TEXT_LISTS)

    @property
    def reference(self) -> Reference | None:
        """None if it was fitted without groups."""
        return Reference.from_arrays(self.fits.get(GROUPS, Fit()).arrays)

    def is_common(self, input_keys: Any) -> np.ndarray:
        return np.isin(input_keys, self.fits.get(COMMON, Fit()).arrays.get("input_keys", []))

    def is_like_accepted(self, points: pa.Table) -> np.ndarray:
        return accepted.margins(self.fits.get(ACCEPTED, Fit()).arrays, points) >= 0

    @property
    def topic_score(self) -> str:
        """The score by which a row's window is chosen, and which gives its vector if it can."""
        return "ood" if "ood" in self.fits else self.config.flag_score

    @property
    def has_vectors(self) -> bool:
        name = self.topic_score
        return name in self.fits and bool(self.config.score(name).topic_vectors)

    def points(self, rows: Rows, texts: Sequence[str]) -> pa.Table:
        """The rows as the search for groups takes them, each by its most unfamiliar window.

        The column `passage` has what to show of a row with several.
        """
        name = self.topic_score
        passages: Any = [None] * len(texts)
        if rows.windows and (passes := self.config.windowed(name)):
            split, chosen, _ = self._by_window(name, rows)
            arrays = self.fits.get("ood", Fit()).arrays
            measure = Bigrams(arrays["codes"], arrays["counts"]).shortfall if arrays else None
            messages, passages = windows.texts_of(rows, passes, chosen, measure)
            rows, texts = split.take(chosen), messages.tolist()
        has_vectors = texts and self.has_vectors
        vectors = self._topic_vectors(rows) if has_vectors else np.zeros((len(texts), 1))
        points = as_points(vectors, texts, passages)
        return points.append_column("passage", pa.array(passages, pa.string()))

    def schema(self, embeddings: bool = False) -> pa.Schema:
        scores = dict.fromkeys(self.config.columns, pa.float64())
        return pa.schema(scores | {c.name: c.type for c in self._columns(embeddings)})

    def table(self, rows: Rows, errors: pa.Array, embeddings: bool = False) -> pa.Table:
        """A row for each of `errors`. `rows` are those whose error is null."""
        is_scored = errors.is_null().to_numpy(zero_copy_only=False)
        values: dict[str, Any] = {}
        if is_scored.any():
            given = self._columns(embeddings)
            values = {c.name: c.values(rows, self.config) for c in given if c.values}
            values |= self._scores_and_flags(rows)
        schema = self.schema(embeddings)
        columns = {
            f.name: spread(to_arrow(values[f.name]).cast(f.type), is_scored)
            if values.get(f.name) is not None
            else pa.nulls(len(errors), f.type)
            for f in schema
        }
        return pa.table(columns | {"error": errors}, schema)

    def scored(self, rows: Rows) -> Rows:
        """With their scores. One that is fitted on the others comes last, once it is fitted."""
        values: dict[str, np.ndarray] = {}
        # `meta` gives a column `meta_density` too, which that score's own then replaces.
        order = {
            name: (SCORES[name].rated, bool(SCORES[name].made_from), name == "meta_density")
            for name in self.config.settings.scores
        }
        for name in sorted(order, key=order.__getitem__):
            if SCORES[name].rated and name not in self.fits:
                continue
            if whole := SCORES[name].made_from:
                values |= self.config.score(name).compute(self.fits[whole], rows)
            elif rows.windows and self.config.windowed(name):
                _, chosen, columns = self._by_window(name, rows)
                values |= {column: of_windows[chosen] for column, of_windows in columns.items()}
            else:
                values |= self.config.score(name).compute(self.fits.get(name, Fit()), rows)
            rows = replace(rows, scores=dict(values))
        return rows

    def _by_window(self, name: str, rows: Rows) -> tuple[Rows, IntArray, Columns]:
        """The windows, the place of each row's most unfamiliar one, and the windows' scores."""
        if name not in rows.by_window:
            split, owners = windows.split(rows, self.config.windowed(name))
            columns = self.config.score(name).compute(self.fits[name], split)
            chosen = windows.highest(columns[name], owners, self._is_common_message(split))
            rows.by_window[name] = split, chosen, columns
        return rows.by_window[name]

    def _is_common_message(self, split: Rows) -> np.ndarray:
        common = [self.fits[n].arrays["keys"] for n in (COMMON, COMMON_MESSAGES) if n in self.fits]
        return np.isin(split.keys, np.concatenate([np.empty(0, np.uint64), *common]))

    def _topic_vectors(self, rows: Rows) -> FloatArray:
        topic_vectors = self.config.score(self.topic_score).topic_vectors
        assert topic_vectors
        return topic_vectors(self.fits[self.topic_score], rows)

    def _columns(self, embeddings: bool) -> list[Column]:
        given = (column for column in COLUMNS if column.is_given and column.is_given(self.config))
        return [column for column in given if embeddings or column not in EMBEDDINGS]

    def _scores_and_flags(self, rows: Rows) -> dict[str, np.ndarray]:
        values = dict[str, np.ndarray](self.scored(rows).scores)
        if self.can_flag:
            name = self.config.flag_score
            ranked, calibration = ranking(name, pa.table(values)), self.calibration[name]
            # A key covers no log-probabilities, no label and no kept column.
            is_keyed = not rows.logged and SCORES[name].labels != "of every row"
            is_keyed &= name not in self.config.custom_scores
            if (keys := self.calibration_keys.get(name)) is not None and is_keyed:
                ranked = conformal.as_calibrated(ranked, rows.keys, calibration, keys)
            is_rounded = self.config.rounds and any(p.unrounded for p in self.config.needs(name))
            tie = conformal.ROUNDED_TIE if is_rounded else conformal.TIE
            p_value = conformal.p_values(conformal.with_ties(calibration, tie), ranked)
            if COMMON in self.fits and not SCORES[name].of_answer:
                p_value[self.is_common(rows.input_keys)] = 1
            if ACCEPTED in self.fits and self.can_accept:
                p_value[self.is_accepted(rows)] = 1
            values |= {"p_value": p_value, "flagged": p_value <= self.config.flag_rate}
        return values

    def is_accepted(self, rows: Rows) -> np.ndarray:
        """Whether each row is an accepted one, or like them."""
        arrays, name = self.fits[ACCEPTED].arrays, self.topic_score
        is_listed = accepted.is_listed(arrays, rows)
        # The vectors that were kept are those of one score, and a job may leave that one out.
        if "vectors" not in arrays or name not in self.config.settings.scores:
            return is_listed
        if f"of_{name}" not in arrays:
            if name == "ood" and "words" not in arrays:
                is_listed |= familiar.is_like_by_vectors(arrays, self._topic_vectors(rows))
            return is_listed
        assert rows.content is not None
        is_like = self.is_like_accepted(self.points(rows, joined_texts(rows.content)))
        if is_like.any() and rows.windows and self.config.windowed(name):
            is_like[self._with_other_unfamiliar_windows(rows, is_like)] = False
        return is_listed | is_like

    def _with_other_unfamiliar_windows(self, rows: Rows, among: np.ndarray) -> IntArray:
        """The rows with a window that is above the threshold, and unlike the accepted rows."""
        name, passes = self.topic_score, self.config.windowed(self.topic_score)
        split, chosen, columns = self._by_window(name, rows)
        owners = windows.owners_of(rows, passes)
        p_values = conformal.p_values(self.calibration[name], columns[name])
        is_other = among[owners] & (p_values <= self.config.flag_rate)
        is_other[chosen] = False
        if not len(others := np.flatnonzero(is_other & ~self._is_common_message(split))):
            return others
        texts = windows.window_texts(rows, passes, others)
        points = as_points(self._topic_vectors(split.take(others)), texts)
        margins = accepted.margins(self.fits[ACCEPTED].arrays, points)
        return owners[others[margins < familiar.OTHER_WINDOWS_MARGIN]]
