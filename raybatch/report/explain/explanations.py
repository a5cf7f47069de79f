"""Stored examples as the report gives them: how each stands, why, and the nearest fit row."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch.columns import joined_texts
from raybatch.report.context import ReportContext, percentiles
from raybatch.report.explain.examples import ANSWER_CHARACTERS, most_unusual, unusualness
from raybatch.report.explain.nearest import FitExamples
from raybatch.report.explain.reasons import diagnose, signals
from raybatch.report.schema import Example, Explained, FlaggedRow
from raybatch.scores import ranking
from raybatch.text import shortened


@dataclass(frozen=True)
class Explainer:
    context: ReportContext
    fit_examples: FitExamples | None = None

    def examples(
        self, stored: pa.Table, score: str, count: int, characters: int = ANSWER_CHARACTERS
    ) -> list[Example]:
        """The highest by `score`, with so many `characters` of their answers."""
        stored = stored.take(most_unusual(unusualness(score, stored), stored["key"], count))
        columns = [*self.context.scores, *self.context.flag_parts]
        standings = self._standings(stored, columns)
        rows = zip(_rows(stored), signals(stored, self.context), self._why(stored), strict=True)
        return [
            Example(
                **why,
                output=row.get("output") and shortened(row["output"], characters),
                lost=row.get("lost"),
                truncated=bool(row.get("truncated")),
                flagged=row.get("flagged"),
                p_value=row.get("p_value"),
                signal=signal,
                scores={c: row[c] if math.isfinite(row[c]) else None for c in _had(row, columns)},
                percentiles={name: standings[name][0][n] for name in _had(row, standings)},
                beyond={name: by for name, (_, far) in standings.items() if (by := far[n])},
            )
            | _of_answer(row, characters)
            for n, (row, signal, why) in enumerate(rows)
        ]

    def flagged_rows(self, stored: pa.Table) -> list[FlaggedRow]:
        [standings] = self._standings(stored, [self.context.flag_score]).values()
        rows = zip(_rows(stored), self._why(stored), *standings, strict=True)
        return [
            FlaggedRow(**why, group=row.get("group"), percentile=rank, beyond=far)
            for row, why, rank, far in rows
        ]

    def _standings(
        self, stored: pa.Table, columns: list[str]
    ) -> dict[str, tuple[list[float], list[float | None]]]:
        """By column, the percentiles and the deviations beyond the highest calibration row."""
        standings = {}
        for name in columns:
            if len(usual := self.context.calibration_of(name)):
                values = ranking(name, stored)
                with np.errstate(all="ignore"):  # scores may be infinite, or all the same
                    beyond = ((values - usual[-1]) / usual.std()).tolist()
                far = [distance if 0 < distance < math.inf else None for distance in beyond]
                standings[name] = percentiles(values, usual).tolist(), far
        return standings

    def _why(self, stored: pa.Table) -> list[Explained]:
        rows, reasons = _rows(stored), diagnose(joined_texts(stored), stored, self.context)
        familiar = self.fit_examples.nearest(stored) if self.fit_examples else [None] * len(rows)
        return [
            Explained(
                id=row.get("id"),
                text=row.get("text") or "",
                text_pair=row.get("text_pair"),
                reason=(reason.name if reason else None) or "",
                words=list(reason.words) if reason else [],
                nearest=nearest,
                new=row.get("new", True),
                slices=json.loads(row.get("slices", "{}")),
                day=row.get("day"),
            )
            for row, reason, nearest in zip(rows, reasons, familiar, strict=True)
        ]


def _rows(stored: pa.Table) -> list[dict[str, Any]]:
    return stored.select([name for name in stored.column_names if name != "vector"]).to_pylist()


def _had(row: dict[str, Any], columns: Iterable[str]) -> list[str]:
    return [name for name in columns if row.get(name) is not None]


def _of_answer(row: dict[str, Any], characters: int) -> Any:
    predicted = {name: row[name] for name in _had(row, ("prediction", "confidence"))}
    lists = {n: json.loads(row[n]) for n in filter(row.get, ("doubtful", "unsupported", "samples"))}
    if "samples" in lists:
        lists["samples"] = [shortened(sample, characters) for sample in lists["samples"]]
    return predicted | lists
