"""A fitted detector: what it knows, how it is stored, and scoring with it in process."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.checkpoints import locate_model
from raybatch.config.schema import COMPANIONS
from raybatch.corpus.reading import mark_errors
from raybatch.detector.runner import Runner
from raybatch.detector.scorer import Scorer
from raybatch.detector.storage import SavedDetector
from raybatch.scores import Rows
from raybatch.store.keys import as_numbers, row_keys


class Detector:
    """Scores texts in this process, with no Ray, as the run that saved it would."""

    def __init__(self, scorer: Scorer, device: str | None = None) -> None:
        from raybatch.models.device import default_device  # imports torch

        self._scorer = scorer
        self._runner = Runner(scorer.method, scorer.method.passes, device or default_device())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        classifier: str | os.PathLike[str] | None = None,
        language_model: str | os.PathLike[str] | None = None,
        sentence_encoder: str | os.PathLike[str] | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
    ) -> "Detector":
        """Open the `detector` folder of an output, and load its models.

        Each model's argument says where the same weights are now, if they have moved. `device` is
        a torch device; by default a GPU where there is one.
        """
        settings: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        places = model, classifier, language_model, sentence_encoder
        for key, place in zip(("model", *COMPANIONS), places, strict=True):
            if place:
                settings[key] = {"name": locate_model(os.fspath(place), ".")}
        saved = SavedDetector.open(files.absolute(os.fspath(path), "."))
        return cls(saved.restore(settings), device)

    def score(
        self, texts: Iterable[str | None], *, pairs: Iterable[str | None] | None = None
    ) -> pa.Table:
        """One row for each text, with the columns of a run's scores. `id` is its position.

        `pairs` holds each row's second text, as a corpus's `text_pair` does.
        """
        columns = {"text": _strings(texts)}
        count = len(columns["text"])
        columns["error"] = columns["text_pair"] = pa.nulls(count, pa.string())
        if pairs is not None:
            columns["text_pair"] = _strings(pairs)
        if len(columns["text_pair"]) != count:
            raise ValueError(f"There are {count} texts and {len(columns['text_pair'])} pairs.")
        checked = pa.table(columns | mark_errors(columns))
        errors = checked["error"].to_pylist()
        usable = [position for position, error in enumerate(errors) if error is None]
        rows = Rows(as_numbers(row_keys([])), {})
        if usable:
            given = [checked[name].take(usable).to_pylist() for name in ("text", "text_pair")]
            method = self._scorer.method
            done = self._runner.run(given[0], given[1], method.steps(method.passes))
            for position, error in done.errors.items():
                errors[usable[position]] = error
            keys = np.delete(as_numbers(row_keys(given[0], pairs=given[1])), list(done.errors))
            rows = Rows(keys, method.by_pass(done.results))
        table = self._scorer.table(rows, pa.array(errors, pa.string()))
        return table.add_column(0, "id", pa.array(range(count), pa.int64()))


def _strings(texts: Iterable[str | None]) -> pa.Array:
    if isinstance(texts, str):
        raise TypeError("`score` takes a list of texts; wrap a single one in a list.")
    return pa.array(texts, pa.string(), from_pandas=True)  # NaN is a missing text
