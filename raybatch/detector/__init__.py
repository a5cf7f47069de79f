"""A fitted detector: what it knows, how it is stored, and scoring with it in process."""

import os
from collections.abc import Iterable

import pyarrow as pa

from raybatch import files
from raybatch.checkpoints import locate_model
from raybatch.corpus.reading import mark_errors
from raybatch.detector.scorer import Scorer
from raybatch.detector.storage import SavedDetector


class Detector:
    """Scores texts in this process, with no Ray, as the run that saved it would."""

    def __init__(self, scorer: Scorer, device: str | None = None) -> None:
        from raybatch.models.device import default_device  # imports torch

        self._scorer = scorer
        self._engine = scorer.method.load_engine(scorer.method.passes, device or default_device())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        device: str | None = None,
    ) -> "Detector":
        """Open the `detector` folder of an output, and load its models.

        `model` says where the same weights are now, if they have moved. `device` is a torch
        device; by default a GPU where there is one.
        """
        moved = {"model": {"name": locate_model(os.fspath(model), ".")}} if model else {}
        return cls(SavedDetector.open(files.absolute(os.fspath(path), ".")).restore(moved), device)

    def score(self, texts: Iterable[str | None]) -> pa.Table:
        """One row for each text, with the columns of a run's scores. `id` is its position."""
        if isinstance(texts, str):
            raise TypeError("`score` takes a list of texts; wrap a single one in a list.")
        given = pa.array(texts, pa.string(), from_pandas=True)  # NaN is a missing text
        checked = mark_errors({"text": given, "error": pa.nulls(len(given), pa.string())})
        rows, errors = checked["text"].to_pylist(), checked["error"].to_pylist()
        usable = [position for position, error in enumerate(errors) if error is None]
        outcome = self._engine.run([rows[i] for i in usable], self._scorer.method.passes)
        for position, error in outcome.errors.items():
            errors[usable[position]] = error
        table = self._scorer.table(outcome.results, pa.array(errors, pa.string()))
        return table.add_column(0, "id", pa.array(range(len(rows)), pa.int64()))
