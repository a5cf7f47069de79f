"""`Detector`: fitting on rows that a program holds, saving, and scoring in this process."""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa

from raybatch import corpus, files
from raybatch.api.workers import SharedWorker, shared_worker
from raybatch.checkpoints import locate_model
from raybatch.cluster.worker import Worker
from raybatch.config import Corpus
from raybatch.config.schema import OTHER_MODELS, Rated
from raybatch.corpus.heads import HEAD_ROWS
from raybatch.corpus.logs.detection import with_logged_columns
from raybatch.corpus.tables import first_rows
from raybatch.detector import storage
from raybatch.detector.fitted import FittedDetector
from raybatch.errors import RaybatchError
from raybatch.pipeline.binding import for_corpora
from raybatch.pipeline.detection import detect, present_in
from raybatch.pipeline.failures import load_for_run
from raybatch.pipeline.logged import passes_for
from raybatch.pipeline.parts import score_rows, with_logged_output
from raybatch.pipeline.run import run_job
from raybatch.pipeline.shard_work import Computed, LoadedShard, ShardTask, compute
from raybatch.pipeline.sources import layout_of
from raybatch.progress import progress
from raybatch.store.keys import keyed
from raybatch.store.output import Output

Location = str | os.PathLike[str]
_COLUMNS = ("text", "text_pair")


class Detector:
    """Scores texts in this process, with no Ray, as the run that saved it would.

    It loads its models on first use. Threads may share it, and take turns. It can be pickled and
    sent to other processes, where each loads the models once, from their own folders or the hub.
    """

    def __init__(self, fitted: FittedDetector, device: str | None = None) -> None:
        self._fitted, self._device = fitted, device
        self._columns: dict[str, str] = {}  # those of `_COLUMNS` that `fit` was given
        self._name = uuid.uuid4().hex  # that its copies share
        self._is_a_copy = False
        self._shared: SharedWorker | None = None  # so that the models live as long as it does

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shared": None, "_is_a_copy": True}

    def __repr__(self) -> str:
        config = self._fitted.config
        models = [model.name.partition("?")[0] for model in config.models.named.values()]
        rate = config.flag_rate if self._fitted.can_flag else None
        return f"Detector(models={models}, scores={config.settings.scores}, flag_rate={rate})"

    @classmethod
    def fit(cls, train: Any = None, **job: Any) -> "Detector":
        """Fit and calibrate on in-domain rows: texts, a table with a `text` column, or a path.

        The keywords are job keys, such as `model` and `flag`. `fit` holds any options of `train`,
        such as `{"text": "body"}`, and `calibration` may be rows too. With an `output` folder, a
        later fit computes only the rows that are new. `p_error` needs `rated`, and no `train`.
        """
        job = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in job.items()}
        job["fit"] = {**(job.get("fit") or {}), **({} if train is None else _corpus(train))}
        columns = {key: job["fit"][key] for key in _COLUMNS if key in job["fit"]}
        if job.get("calibration") is not None:
            job["calibration"] = columns | _corpus(job["calibration"])
        if job.get("rated") is not None:
            job["rated"] = columns | _corpus(job["rated"])
            columns = {key: job["rated"][key] for key in _COLUMNS if key in job["rated"]} | columns
        if train is None:
            del job["fit"]
        job["resources"] = {"executor": "local", **(job.get("resources") or {})}
        with tempfile.TemporaryDirectory(prefix="raybatch-") as scratch:
            output = files.absolute(job.pop("output", None) or scratch, ".")
            try:
                run_job(loaded := load_for_run(job, (), output))
            except RaybatchError as error:  # a log in the scratch folder is about to go
                error.args = (str(error).partition(f" The run's log is {scratch}")[0],)
                raise
            trust = {"trust_remote_code": job.get("trust_remote_code", False)}
            for key in ("model", "sentence_encoder"):
                if isinstance(section := job.get(key), Mapping) and section.get("endpoint"):
                    trust[key] = {"endpoint": section["endpoint"]}
            saved = storage.SavedDetector.open(files.join(output, "detector"))
            fitted = saved.restore(trust, Output(output).manifest()["hashed"])
        fitted = replace(fitted, config=fitted.config.with_functions(loaded.code))
        detector = cls(fitted, "cpu" if job["resources"].get("device") == "cpu" else None)
        detector._columns = columns
        return detector

    @classmethod
    def load(
        cls,
        path: Location,
        *,
        model: Location | Mapping[str, Any] | None = None,
        adapter: Location | None = None,
        classifier: Location | None = None,
        language_model: Location | None = None,
        sentence_encoder: Location | Mapping[str, Any] | None = None,
        nli_model: Location | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        custom_scores: Mapping[str, str | Callable[[pa.Table], Any]] | None = None,
        code: Location = ".",
    ) -> "Detector":
        """Open what `save` wrote, or the `detector` folder of an output.

        Each model's argument says where the same weights are now, if they have moved. A served
        model's is its job keys, such as `{"endpoint": URL}`, and is needed unless the server is on
        this machine. `device` is a torch device; by default a GPU where there is one, unless the
        precision is int8. `custom_scores` and `code` are the job keys. A detector that has such
        scores is refused unless you name their functions again.
        """
        settings: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        places = model, classifier, language_model, sentence_encoder, nli_model
        for key, place in zip(("model", *OTHER_MODELS), places, strict=True):
            if isinstance(place, Mapping):
                settings[key] = dict(place)
            elif place:
                settings[key] = {"name": locate_model(os.fspath(place), ".")}
        if adapter:
            settings.setdefault("model", {})["adapter"] = locate_model(os.fspath(adapter), ".")
        if custom_scores:
            settings["custom_scores"] = dict(custom_scores)
        saved = storage.SavedDetector.open(files.absolute(os.fspath(path), "."))
        restored, folder = saved.restore(settings, {}), files.absolute(os.fspath(code), ".")
        return cls(saved.with_functions(restored, custom_scores or {}, folder), device)

    def save(self, path: Location) -> None:
        """Write the folder that `load` and `--detector` read. It replaces a detector there."""
        storage.save(self._fitted, files.absolute(os.fspath(path), "."))

    def score(
        self,
        texts: Any,
        *,
        pairs: Iterable[str | None] | None = None,
        text: str | None = None,
        text_pair: str | None = None,
        output: str | None = None,
        logprobs: str | None = None,
        context: str | None = None,
        samples: str | None = None,
        verbatim: bool = False,
    ) -> pa.Table:
        """One row for each text, or for each row of a table, with the columns of a run's scores.

        A table may be a mapping of columns, such as a batch of Ray Data's `map_batches`.
        `id` is the table's own, or else the row's position. `pairs` holds the second texts of a
        list. The other keywords name a table's columns, by default as the fit did or as a log's
        shape shows. `verbatim` is the corpus key.
        """
        text = text or self._columns.get("text", "text")
        text_pair = text_pair or self._columns.get("text_pair")
        if pairs is not None:
            if isinstance(texts, Mapping) or hasattr(texts, "columns"):
                raise TypeError("Name a table's second texts with `text_pair`, not `pairs`.")
            text_pair = "text_pair"
            texts = {text: _listed(texts), text_pair: _listed(pairs)}
            if len(set(counts := list(map(len, texts.values())))) > 1:
                raise ValueError(f"There are {counts[0]} texts and {counts[1]} pairs.")
        columns = self._fitted.answer_columns
        if text == "text" and (keys := _log_columns(texts)):
            text, response = keys["text"], (columns.get("output"), columns.get("logprobs"))
            columns = {k: keys.get("output", c) if c in response else c for k, c in columns.items()}
        named = {"output": output, "logprobs": logprobs, "context": context, "samples": samples}
        columns = {**columns, **{key: column for key, column in named.items() if column}}
        keep = {}
        if self._fitted.config.custom_scores:  # each function says if it lacks a column
            head = first_rows(texts, text, HEAD_ROWS)
            keep = present_in(head, self._fitted.kept)
            if not self._fitted.config.reads_answers:
                columns = present_in(head, columns)
        given = Corpus.model_validate(
            {"table": [], "text": text, "text_pair": text_pair, "keep": keep, **columns}
        )
        self._shared = shared = shared_worker(
            self._name, self._fitted.config, self._device, is_a_copy=self._is_a_copy
        )
        with shared.lock:
            return _score(self._fitted, shared.worker, texts, given, verbatim)


def _score(
    fitted: FittedDetector, worker: Worker, texts: Any, given: Corpus, verbatim: bool
) -> pa.Table:
    # The table decides whether answers are generated, and the worker remembers what it was asked.
    config = replace(fitted.config, can_answer=worker.config.can_answer)
    worker.config = config = for_corpora({"The table": given}, config)
    layout = layout_of(given, config.settings, labels=config.reads_labels)
    layout = replace(layout, verbatim=verbatim)
    if given.text != "text":  # a list may be of one text, which must not be refused for being odd
        layout = with_logged_columns(layout, first_rows(texts, given.text, HEAD_ROWS), "the table")
    tables = [corpus.table_file(texts, layout, "the table")]
    schema = corpus.inspect(tables, layout)
    rows = keyed(pa.Table.from_batches(corpus.read(tables, layout, schema), schema))
    passes = passes_for(layout, config.stored(config.passes), config)
    task = ShardTask("datasets", "", len(rows), False, passes)
    shard = LoadedShard(task, rows, {name: [] for name in task.passes}, Computed())
    shard.placement = worker.placement
    _compute(shard, worker)
    table = score_rows(replace(fitted, config=config), shard)
    return with_logged_output(table, rows).add_column(0, "id", rows["id"])


def _compute(shard: LoadedShard, worker: Worker) -> None:
    config, passes, done = worker.config, shard.task.passes, 0
    visits = len(config.by_model([p for p in passes if not p.ensemble])) + (
        config.ensemble_size > 1
    )
    total = len(shard.rows["key"].drop_null().unique())

    def count(rows: int) -> None:
        nonlocal done
        if rows:
            done += rows
            advance(done // max(1, visits))

    with progress("Scoring", total) as advance:
        worker.report_to(count)
        compute(shard, worker)


def _log_columns(rows: Any) -> dict[str, str]:
    """Of a table that has no column `text`, and has requests in a known shape."""
    if not any(name != "text" for row in first_rows(rows, "text", 1) for name in row):
        return {}
    return detect("the table", Corpus(table=rows)).keys


def _corpus(rows: Any) -> dict[str, Any]:
    if isinstance(rows, str | os.PathLike):
        return {"path": os.fspath(rows)}
    is_section = isinstance(rows, Mapping) and rows.keys() <= Rated.model_fields.keys()
    return dict(rows) if is_section and rows.keys() & {"path", "table"} else {"table": rows}


def _listed(texts: Any) -> Any:
    return texts if hasattr(texts, "__len__") else list(texts)
