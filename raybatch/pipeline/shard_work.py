"""What a worker does with one shard: read it, compute what is not stored, and finish it."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.cluster.worker import Worker
from raybatch.columns import joined_texts
from raybatch.config.resolved import ResolvedConfig
from raybatch.detector.placement import Placement
from raybatch.passes import Outcome, Pass, take_rows
from raybatch.pipeline.bad_rows import NOT_OF_A_ROW, outcomes, simpler_tries, texts_hidden
from raybatch.pipeline.labels import class_of_each
from raybatch.pipeline.logged import NO_OUTPUT, as_read_by, goes_through, lacks_of, logged_answers
from raybatch.pipeline.passages import has_passages
from raybatch.pipeline.supplied import with_supplied
from raybatch.pipeline.windows import may_have_windows, with_windows
from raybatch.runners import SUPPLIERS
from raybatch.runners.answer import ANSWER
from raybatch.runners.classes import CLASSES
from raybatch.scores.rows import Rows
from raybatch.store.arrow import read_table
from raybatch.store.data_files import Facts, write_file
from raybatch.store.keys import KEY, as_numbers, input_keys
from raybatch.store.lookup import SCORED
from raybatch.store.shuffle import Partition, gather
from raybatch.store.tables import RESULTS


@dataclass(frozen=True, slots=True)
class ShardTask:
    role: str  # that of its source
    path: str
    rows: int
    permute: bool
    passes: frozenset[Pass]
    to_compute: int = 0  # rows that the task itself takes through a model
    stored: Mapping[str, Partition] = field(default_factory=dict)  # by pass, and as `SCORED`
    facts: Facts = field(default_factory=Facts)  # unless its rows are pooled from other shards
    old_rows: Partition | None = None  # of a dataset: the `row` and `first_seen` of those not new

    @property
    def dataset(self) -> str:
        """Empty for any other role."""
        return self.role.partition(".")[2]


@dataclass
class Computed:
    """What the models have done in this run, for one shard or for all."""

    segments: set[str] = field(default_factory=set)  # the paths of the results that were stored
    failures: dict[tuple[str, bytes], str] = field(default_factory=dict)  # by pass and row key
    seconds: Counter[Pass] = field(default_factory=Counter)  # of one worker
    rows: Counter[Pass] = field(default_factory=Counter)
    tracebacks: dict[str, str] = field(default_factory=dict)  # of failed rows, by kind of error

    def add(self, other: "Computed") -> None:
        self.segments |= other.segments
        self.failures |= other.failures
        self.tracebacks |= other.tracebacks
        self.seconds.update(other.seconds)
        self.rows.update(other.rows)


@dataclass
class LoadedShard:
    """A shard in a worker's memory, with the results that it has so far."""

    task: ShardTask
    rows: pa.Table  # key, text, and any other columns that the job names
    results: dict[Pass, list[pa.Table]]  # by `key`; those of this run are `fresh`
    computed: Computed
    reused: pa.Table | None = None  # the keys and scores of the rows that are left out of `rows`
    unstored: list[tuple[Pass, pa.Table]] = field(default_factory=list)  # results of this worker
    placement: Placement = field(default_factory=Placement)  # where its rows are scored

    def lacking(self, passes: frozenset[Pass]) -> dict[frozenset[Pass], pa.Table]:
        """The distinct rows with neither a result nor an error, by the passes that they lack."""
        keys, names = self.rows["key"], sorted(passes, key=str)
        first = pc.index_in(keys, keys).to_numpy()

        def is_lacking(name: Pass) -> np.ndarray:
            is_open = keys.is_valid().to_numpy() & ~_among(keys, self.results[name])
            if name.head:
                is_open &= may_have_windows(self.rows, self.results.get(name.head, []))
            is_open &= goes_through(name, self.rows, self.task.role)
            is_open &= np.asarray(self.errors_of(name).is_null())
            return np.bincount(first, is_open, len(first)) > 0

        lacks = np.array(list(map(is_lacking, names))).T
        by_passes = {}
        for pattern in filter(np.any, np.unique(lacks, axis=0)):
            lacked, rows = frozenset(np.array(names)[pattern]), (lacks == pattern).all(axis=1)
            by_passes[lacked] = as_read_by(self._supplied(self.rows.filter(rows), lacked), lacked)
        return by_passes

    def only(self, passes: Collection[Pass]) -> "LoadedShard":
        """With no other pass's results, and so with none of their errors."""
        kept = {*passes, *(supplier for name in passes for supplier in self._suppliers(name))}
        return replace(self, results={n: t for n, t in self.results.items() if n in kept})

    def errors_of(self, name: Pass) -> pa.Array:
        """Why each row can have no result of a pass, or null."""
        failures = {
            key: why for (of, key), why in self.computed.failures.items() if of == name.name
        }
        failed = pc.index_in(self.rows["key"], pa.array(failures.keys(), KEY))
        reasons = pa.array(failures.values(), pa.string()).take(failed)
        reasons = pc.coalesce(*lacks_of(name, self.rows), reasons)
        if name.head:
            reasons = pc.coalesce(reasons, self.errors_of(name.head))
        of_suppliers = map(self.errors_of, self._suppliers(name))
        reasons = pc.coalesce(reasons, *of_suppliers, self.stored_texts(name, NO_OUTPUT))
        return reasons.combine_chunks()

    def stored_texts(self, name: Pass, column: str) -> pa.Array:
        """A column of a pass's results, such as what a server's answer lacks, or null."""
        tables = [
            t.select(["key", column])
            for t in self.results.get(name, ())
            if column in t.column_names
        ]
        if not tables:
            return pa.nulls(len(self.rows), pa.string())
        known = pa.concat_tables(tables)
        return known[column].take(pc.index_in(self.rows["key"], known["key"])).combine_chunks()

    def errors(self) -> pa.Array:
        """Null for the rows that could be read and have every pass's result."""
        passes = sorted(self.results, key=str)
        return pc.coalesce(self.rows["error"], *map(self.errors_of, passes)).combine_chunks()

    def true_classes(self, config: ResolvedConfig) -> pa.ChunkedArray:
        """The classifier's number for each row's label, or null."""
        if "label" not in self.rows.column_names or not self.results.get(CLASSES):
            return pa.chunked_array([pa.nulls(len(self.rows), pa.int32())])
        count = self.results[CLASSES][0]["log_probability"].type.list_size
        return class_of_each(self.rows["label"], config.class_names(count))

    def scorable(self, config: ResolvedConfig) -> Rows:
        """The rows that have no error, with their results."""
        sound, results = self.rows.filter(self.errors().is_null()), {}
        for name, tables in self.results.items() if len(sound) else ():
            if name.head:
                continue
            known = pa.concat_tables(tables)
            ordered = take_rows(known, pc.index_in(sound["key"], known["key"]))
            results[name] = name.result.from_table(ordered)
        labels = sound["label"].to_numpy() if "label" in sound.column_names else None
        named = {"messages", "output", "logprobs"}.intersection(sound.column_names)
        logged = frozenset(name for name in named if sound[name].null_count < len(sound))
        keys, inputs = as_numbers(sound["key"]), input_keys(sound)
        if config.review_score and len(sound) and ANSWER not in results and logged - {"messages"}:
            results[ANSWER] = logged_answers(sound)
        texts = sound["text"].to_numpy() if config.review_score else None
        classes = None
        if config.reads_labels:
            classes = replace(self, rows=sound).true_classes(config).fill_null(-1).to_numpy()
        results, whole = config.results(results), self._supplied(sound, self.results)
        rows = Rows(keys, results, labels, classes, texts, logged, input_keys=inputs, content=whole)
        return with_windows(rows, sound, self.results)

    def texts(self) -> list[str]:
        """Of the rows that have no error, each with any pair."""
        return joined_texts(self.rows.filter(self.errors().is_null()))

    def is_computed(self) -> np.ndarray:
        """[rows], whether each went through a model in this run."""
        results = (table for tables in self.results.values() for table in tables)
        fresh = [table.select(["key"]).filter(table["fresh"]) for table in results]
        failed = pa.table({"key": pa.array((key for _, key in self.computed.failures), KEY)})
        is_read = not self.task.passes  # with no model, nothing is stored to reuse
        return _among(self.rows["key"], [failed, *fresh]) | (
            is_read & self.rows["key"].is_valid().to_numpy()
        )

    def _suppliers(self, name: Pass) -> list[Pass]:
        """The passes that give what this one reads and the rows lack."""
        lacking = (SUPPLIERS.get(c) for c in name.reads if c not in self.rows.column_names)
        return [supplier for supplier in lacking if supplier and supplier in self.results]

    def _supplied(self, rows: pa.Table, passes: Collection[Pass]) -> pa.Table:
        """Only for passes that read answers, as `model` would take its own for logged ones."""
        return with_supplied(rows, self.results) if any(name.reads for name in passes) else rows


def compute(shard: LoadedShard, worker: Worker) -> None:
    """Run the passes that the shard's rows lack.

    Every worker of a gang reads the same files, and so decodes the same rows in lock step. The
    leader alone goes on to the other passes, in which rows that lack the same share an encoding.
    A model's passes of windows come after its others, which tell which rows are long.
    A server's passes that decode share no request, and so run one by one. Only passes that
    decode are given a row's passages, and they then share no encoding with the others.
    """
    passes = worker.share_of(shard.task.passes)
    together = frozenset(name for name in passes if name.ensemble)
    models = worker.config.by_model(passes - together)
    stages = [together]
    for group in models:
        heads, decoding = _of_heads(group), frozenset(name for name in group if name.decodes)
        if any(map(worker.config.is_served, decoding)):
            stages += (frozenset({name}) for name in sorted(decoding, key=str))
        elif has_passages(shard.rows):
            stages.append(decoding)
        stages += [heads, group - heads]
    for group in filter(None, stages):
        for lacked, rows in shard.lacking(group).items():
            _run_passes(shard, worker, rows, lacked)


def _run_passes(
    shard: LoadedShard, worker: Worker, rows: pa.Table, passes: frozenset[Pass]
) -> None:
    runner, permute, computed = worker.runner(passes), shard.task.permute, shard.computed
    # A rank that raises has left the lock step.
    if in_lock_step := worker.in_gang and all(name.ensemble for name in passes):
        parts = iter([(rows, runner.run(rows, passes, permute=permute))])
    else:
        parts = outcomes(runner, rows, passes, permute, computed.tracebacks)
    failed: list[tuple[pa.Table, str]] = []
    for part, outcome in parts:
        computed.rows.update(dict.fromkeys(passes, len(part)))
        _keep(shard, part["key"], outcome)
        if outcome.interruption:
            raise outcome.interruption
        failed += ((part.slice(row, 1), why) for row, why in outcome.errors.items())
    if not failed:
        return
    rows = pa.concat_tables(row for row, _ in failed)
    if not in_lock_step and (tries := simpler_tries(rows, passes)):
        for rows_again, fewer in tries:
            _run_passes(shard, worker, rows_again, fewer)
        return
    for key, (_, why) in zip(rows["key"].to_pylist(), failed, strict=True):
        computed.failures |= {(name.name, key): why for name in passes}


def _of_heads(passes: frozenset[Pass]) -> frozenset[Pass]:
    return frozenset(name for name in passes if not name.head)


def _keep(shard: LoadedShard, keys: pa.ChunkedArray, outcome: Outcome) -> None:
    computed = shard.computed
    computed.seconds.update(outcome.seconds)
    keys = keys.take(np.delete(np.arange(len(keys)), list(outcome.errors)))
    for name, table in outcome.tables.items():
        keyed = table.add_column(0, "key", keys)
        shard.results[name].append(keyed.append_column("fresh", pa.repeat(True, len(keys))))
        shard.unstored.append((name, keyed))


@dataclass(frozen=True)
class ShardWork:
    """Computes and stores what a shard lacks, and hands it to `finish`."""

    root: str  # the output folder
    partitions: Mapping[Pass, str]  # of its store
    failures: Mapping[tuple[str, bytes], str]  # of this run so far
    finish: Callable[[LoadedShard], Any] | None = None

    def read(self, task: ShardTask, worker: Worker | None = None) -> LoadedShard:
        rows, permute = read_table(task.path), task.permute
        stored = {name: gather([partition]) for name, partition in task.stored.items()}
        results = {n: [stored[n.name]] if n.name in stored else [] for n in task.passes}
        if reused := stored.get(SCORED):
            rows = rows.filter(~_among(rows["key"], [reused]))
        keys = rows["key"].to_pylist() if self.failures else ()
        tried = ((name.name, key) for key in keys for name in task.passes)
        failures = {pair: self.failures[pair] for pair in tried if pair in self.failures}
        shard = LoadedShard(task, rows, results, Computed(failures=failures), reused)
        shard.placement = worker.placement if worker else shard.placement
        if worker and (passes := _of_heads(worker.share_of(task.passes))):
            last = worker.config.by_model(passes)[-1]
            if lacking := list(shard.lacking(last).values()):
                try:
                    rows = pa.concat_tables(lacking, promote_options="default")
                    worker.prepare(rows, min(last, key=str), permute=permute)
                except NOT_OF_A_ROW:
                    raise
                except BaseException:  # noqa: BLE001 (`run` meets it again, and finds its row)
                    pass
        return shard

    def run(self, shard: LoadedShard, worker: Worker) -> LoadedShard:
        try:
            with texts_hidden(shard.rows):
                compute(shard, worker)
        except Exception:
            self._store(shard, worker)  # so that the passes that ended are not run again
            raise
        return shard

    def complete(self, shard: LoadedShard, worker: Worker) -> tuple[Any, Computed]:
        self._store(shard, worker)  # here, so that the model does not wait for it
        with texts_hidden(shard.rows):
            return self.finish(shard) if self.finish and worker.is_leader else None, shard.computed

    def from_store(self, task: ShardTask) -> tuple[Any, Computed]:
        """For a shard that needs no model."""
        assert self.finish
        with texts_hidden((shard := self.read(task)).rows):
            return self.finish(shard), Computed()

    def _store(self, shard: LoadedShard, worker: Worker) -> None:
        for name, results in shard.unstored if worker.is_leader else ():
            file = write_file(self.root, RESULTS, self.partitions[name], results)
            shard.computed.segments.add(file.path)


def _among(keys: pa.ChunkedArray, tables: list[pa.Table]) -> np.ndarray:
    known = pa.chunked_array([chunk for table in tables for chunk in table["key"].chunks], KEY)
    return pc.is_in(keys, known).to_numpy()
