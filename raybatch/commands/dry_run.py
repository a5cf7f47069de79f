"""`raybatch accept --dry-run`: which flagged rows the next run would take as familiar.

It learns the accepted rows as that run will, from the stored results, and writes only to TMPDIR.
"""

import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch import files, migration
from raybatch.cluster.worker import Worker
from raybatch.commands.last_run import LastRun
from raybatch.detector import accepted
from raybatch.detector.fitted import ACCEPTED, FittedDetector
from raybatch.detector.storage import SavedDetector
from raybatch.errors import JobError
from raybatch.groups.points import sample
from raybatch.passes import Pass
from raybatch.pipeline.fit import shard_points
from raybatch.pipeline.plan import make_plan
from raybatch.pipeline.shard_work import LoadedShard, ShardTask, ShardWork, compute
from raybatch.pipeline.work import WorkPlan
from raybatch.report.wording import counted
from raybatch.runners.answer import ANSWER
from raybatch.scores.rows import Rows
from raybatch.scores.score import Fit
from raybatch.store.accepted import accepted_rows
from raybatch.store.arrow import write_scratch
from raybatch.store.data_files import DataFile
from raybatch.store.keys import KEY, as_numbers, input_keys
from raybatch.store.lookup import Lookup
from raybatch.store.tables import FIT_EXAMPLES, RESULTS, ROWS

log = logging.getLogger("raybatch")

_CONTENT = ("key", "text", "text_pair", "messages", "error")
_ONLY_THE_FIT = {"datasets": {}, "trust_remote_code": False}  # a stored job must not run code
_MAY_BE_MORE = "So more rows may stop being flagged than are counted here."


@dataclass(frozen=True)
class Effect:
    # By dataset and group, the rows that are `flagged` now, and those of them that would not be,
    # because they are `accepted` or `alike`.
    counts: dict[tuple[str, int | None], Counter[str]]
    accepted: pa.ChunkedArray  # the keys of those rows
    alike: pa.ChunkedArray


def effect_of_accepting(run: LastRun) -> Effect:
    """Of the acceptances in the run's catalogue, which need not be committed."""
    counts = defaultdict[tuple[str, int | None], Counter[str]](Counter)
    keys: dict[str, list[pa.Array]] = {"accepted": [], "alike": []}
    unknown = 0
    with tempfile.TemporaryDirectory(prefix="raybatch-") as scratch:
        store = _Store(run, scratch)
        detector = _with_accepted(store)
        if detector.config.saved_scores or migration.is_needed(run.catalog.output):
            log.warning(
                "An earlier release fitted the detector, so the next run may flag otherwise."
            )
        for shard in store.shards(_flagged(store)):
            rows, is_known = shard.rows, _has_results(shard)
            every_row = Rows(as_numbers(rows["key"]), {}, input_keys=input_keys(rows), content=rows)
            is_listed = accepted.is_listed(detector.fits[ACCEPTED].arrays, every_row)
            is_cleared = is_listed.copy()
            if store.passes and is_known.any():
                known = _with_results(shard).scorable(detector.config)
                is_cleared[is_known] = detector.is_accepted(known)
            is_cleared &= detector.can_accept
            unknown += np.sum(~is_known & ~is_listed) if store.passes else 0
            kinds = {"accepted": is_cleared & is_listed, "alike": is_cleared & ~is_listed}
            for kind, is_of_kind in kinds.items():
                keys[kind] += rows["key"].filter(is_of_kind).chunks
            for kind, is_of_kind in {"flagged": np.ones(len(rows), bool), **kinds}.items():
                for group, count in Counter(rows["group"].filter(is_of_kind).to_pylist()).items():
                    counts[shard.task.dataset, group][kind] += count
    if unknown:
        lacking = counted(unknown, "flagged row")
        log.warning("The folder lacks the text or the results of %s. %s", lacking, _MAY_BE_MORE)
    return Effect(counts, *(pa.chunked_array(chunks, KEY) for chunks in keys.values()))


class _Store:
    """Gives rows the stored results from which the detector tells whether they are alike."""

    def __init__(self, run: LastRun, scratch: str) -> None:
        self.run, self.scratch = run, scratch
        self.saved = SavedDetector.open(run.catalog.output.path("detector"))
        self.detector = self.saved.without_models()
        config = self.detector.config
        needs = config.needs(self.detector.topic_score) - {ANSWER}
        self.passes = config.stored(needs) if self.detector.has_vectors else frozenset[Pass]()

    def task(self, role: str, rows: pa.Table) -> ShardTask:
        with tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as file:
            write_scratch(file.name, rows)
        return ShardTask(role, file.name, len(rows), False, self.passes)

    def shards(self, tasks: Sequence[ShardTask]) -> Iterator[LoadedShard]:
        names, fields = list(map(str, self.passes)), self.saved.index["passes"]
        stored = {
            n: self.run.catalog.files(RESULTS, f"{n}-{files.digest(fields[n])}") for n in names
        }
        places = [DataFile(task.path, task.rows) for task in tasks]
        lookup = Lookup(
            places, [names] * len(tasks), stored, tempfile.mkdtemp(dir=self.scratch), map
        )
        for task, results in zip(tasks, lookup.deliver(()), strict=True):
            yield ShardWork("", {}, {}).read(replace(task, passes=self.passes, stored=results))


def _flagged(store: _Store) -> list[ShardTask]:
    tasks = []
    for file in store.run.catalog.current(ROWS):
        rows = store.run.read(file, ["flagged", "group", *_CONTENT])
        if rows := rows.filter(rows["flagged"]):
            for name in {"text", "group"}.difference(rows.column_names):
                rows = rows.append_column(name, pa.nulls(len(rows), pa.string()))
            tasks.append(store.task(f"datasets.{file.partition}", rows))
    return tasks


def _with_accepted(store: _Store) -> FittedDetector:
    """The detector as the next run will fit it."""
    detector, tasks = store.detector, []
    for _, rows in sorted(accepted_rows(store.run.catalog).items()):
        rows = rows.select([n for n in rows.column_names if rows[n].null_count < len(rows)])
        tasks.append(
            store.task("accepted", rows.append_column("error", pa.nulls(len(rows), "str")))
        )
    shards = list(store.shards(tasks))
    every_row = [
        pa.table({"row": shard.rows["key"], "input_key": input_keys(shard.rows)})
        for shard in shards
    ]
    learn = partial(accepted.learn, seed=detector.config.settings.seed)
    fit = learn(every_row, pa.table({}), None)
    if store.passes:
        _compute_lacking(store, shards)
        points = [shard_points(detector, _with_results(shard)) for shard in shards]
        fit = Fit({**learn(points, _fit_sample(store), detector.topic_score).arrays, **fit.arrays})
    return replace(detector, fits={**detector.fits, ACCEPTED: fit})


def _compute_lacking(store: _Store, shards: list[LoadedShard]) -> None:
    """Rows that no run has seen go through the model, and their results are not kept."""
    if not (count := sum(np.sum(~_has_results(shard)) for shard in shards)):
        return
    log.info("Running the model on %s that no run has seen.", counted(count, "row"))
    try:
        config = store.saved.restore(
            {}, store.run.catalog.output.manifest().get("hashed", {})
        ).config
    except JobError as error:
        log.warning("%s The rows that are like those cannot be found. %s", error, _MAY_BE_MORE)
        return
    cores = 1 if config.runs_locally(store.passes) else None
    worker = Worker(config, "cpu", lambda rows: None, cores=cores)
    for shard in shards:
        compute(shard, worker)


def _fit_sample(store: _Store) -> pa.Table:
    """The points of the fit rows, against which accepted rows stand out."""
    run, detector = store.run, store.detector
    if stored := run.catalog.files(FIT_EXAMPLES):
        examples = run.read(stored[0]).rename_columns({"key": "row"})
        arrays = detector.fits.get(ACCEPTED, Fit()).arrays  # the rows accepted before are there too
        keys, of_fit = (arrays.get(name, np.empty(0, np.uint64)) for name in ("keys", "fit_keys"))
        others = np.setdiff1d(keys, of_fit)
        return examples.filter(~np.isin(as_numbers(examples["row"]), others))
    try:
        plan = make_plan(run.job.model_copy(update=_ONLY_THE_FIT), run.catalog)
        work = WorkPlan(plan, run.catalog, store.scratch, map)
    except JobError as error:
        log.warning(
            "Only the accepted rows are counted, and not their like. The folder keeps no sample of "
            "this job's fit rows, and they cannot be read: %s",
            error,
        )
        return pa.table({})
    shards = map(_with_results, store.shards(work.of("fit")))
    return sample(map(partial(shard_points, detector), shards), detector.config.settings.seed)


def _with_results(shard: LoadedShard) -> LoadedShard:
    return replace(shard, rows=shard.rows.filter(_has_results(shard)))


def _has_results(shard: LoadedShard) -> np.ndarray:
    """[rows], whether each has its text and every result."""
    rows = shard.rows
    is_whole = np.asarray(pc.and_(rows["key"].is_valid(), rows["text"].is_valid()))
    for lacking in shard.lacking(shard.task.passes).values() if shard.task.passes else ():
        is_whole = is_whole & ~np.asarray(pc.is_in(rows["key"], lacking["key"]))
    return is_whole
