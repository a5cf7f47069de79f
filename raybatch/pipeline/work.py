"""What a worker does with one shard: read it, compute what is not stored, and finish it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.detector.method import Method
from raybatch.detector.runner import Runner
from raybatch.detector.specs import engine_passes
from raybatch.passes import RESULT_TYPES, Pass, Step, pass_of
from raybatch.pipeline.costs import Costs
from raybatch.pipeline.item import Item, Trail
from raybatch.scores import Rows
from raybatch.store.keys import KEY, as_numbers
from raybatch.store.segments import write_segment
from raybatch.store.tables import gather, read_table

T = TypeVar("T")


@dataclass
class Desk:
    """A shard in a worker's memory, with the results that it has so far."""

    item: Item
    rows: pa.Table  # key, id, text, error, and any other columns that the job names
    stored: dict[Step, list[pa.Table]]  # from earlier runs
    fresh: dict[Step, list[pa.Table]]  # from this one
    trail: Trail
    costs: Costs = field(default_factory=Costs)

    def lacks(self, step: Step) -> np.ndarray:
        """[rows], whether each has neither a result of the step nor an error."""
        known = self._among(self.stored[step] + self.fresh[step])
        return self.rows["key"].is_valid().to_numpy() & ~known

    def distinct(self, rows: list[int]) -> tuple[list[bytes], list[str], list[str | None]]:
        """The keys, texts and pairs of these rows, each once."""
        chosen = self.rows.take(rows)
        chosen = chosen.take(pc.index_in(pc.unique(chosen["key"]), chosen["key"]))
        has_pairs = "text_pair" in chosen.column_names
        pairs = chosen["text_pair"].to_pylist() if has_pairs else [None] * len(chosen)
        return chosen["key"].to_pylist(), chosen["text"].to_pylist(), pairs

    @property
    def computed(self) -> np.ndarray:
        return self._among([table for tables in self.fresh.values() for table in tables])

    def _among(self, tables: list[pa.Table]) -> np.ndarray:
        """Rows on which a model failed count as among any."""
        keys = [chunk for table in tables for chunk in table["key"].chunks]
        keys.append(pa.array(self.trail.failures.keys(), KEY))
        return pc.is_in(self.rows["key"], pa.chunked_array(keys)).to_numpy()


@dataclass(frozen=True)
class Answered:
    """A shard with every result that can be had."""

    item: Item
    rows: pa.Table
    results: Rows  # those whose error is null
    errors: pa.Array  # [rows]
    computed: np.ndarray  # [rows], whether the row went through a model in this run


@dataclass(frozen=True)
class Computing:
    """Computes and stores what a shard lacks."""

    folders: Mapping[Step, str]  # of the stored results

    def read(self, item: Item) -> Desk:
        partitions = item.partitions or {}
        stored = {s: [gather([partitions[s]])] if s in partitions else [] for s in item.steps}
        fresh: dict[Step, list[pa.Table]] = {step: [] for step in item.steps}
        for step, path in item.trail.segments:
            fresh[step].append(read_table(path))
        return Desk(item, read_table(item.path), stored, fresh, item.trail)

    def prepare(self, desk: Desk, runner: Runner) -> None:
        lacking = [desk.lacks(step) for step in engine_passes(desk.item.steps)]
        if rows := np.flatnonzero(np.any(lacking, axis=0)).tolist():
            _, texts, pairs = desk.distinct(rows)
            runner.prepare(texts, pairs, permute=desk.item.permute)

    def run(self, desk: Desk, runner: Runner, leader: bool) -> tuple[Trail, Costs]:
        """Every member of a gang reads the same files, and so decodes the same rows in lock step.

        The leader alone goes on to run the other steps and to write.
        """
        steps = desk.item.steps
        if Pass.ENSEMBLE in steps:
            rows = np.flatnonzero(desk.lacks(Pass.ENSEMBLE)).tolist()
            self._compute(desk, rows, frozenset({Pass.ENSEMBLE}), runner, store=leader)
        # Rows that lack the same steps go together, so that those share one encoding.
        lacking = {step: desk.lacks(step) for step in steps if leader}
        groups: dict[frozenset[Step], list[int]] = {}
        for row in np.flatnonzero(np.any(list(lacking.values()), axis=0)).tolist():
            groups.setdefault(frozenset(s for s in lacking if lacking[s][row]), []).append(row)
        for group, rows in groups.items():
            self._compute(desk, rows, group, runner, store=True)
        return desk.trail + Trail(steps), desk.costs

    def _compute(
        self, desk: Desk, rows: list[int], steps: frozenset[Step], runner: Runner, *, store: bool
    ) -> None:
        if not rows:
            return
        keys, texts, pairs = desk.distinct(rows)
        done = runner.run(texts, pairs, steps, permute=desk.item.permute)
        good = pa.array([key for n, key in enumerate(keys) if n not in done.errors], KEY)
        segments = []
        for step, result in done.results.items() if store else ():
            desk.fresh[step].append(table := result.to_table().add_column(0, "key", good))
            segments.append((step, write_segment(self.folders[step], table)))
        failures = {keys[position]: why for position, why in done.errors.items()}
        desk.trail += Trail(steps, tuple(segments), failures)
        desk.costs.add(Costs.of(done.seconds, len(keys)))


@dataclass(frozen=True)
class Finishing(Generic[T]):
    """Computes what a shard still lacks, and hands all of its results to `finish`."""

    method: Method
    computing: Computing
    finish: Callable[[Answered], T]

    def read(self, item: Item) -> Desk:
        return self.computing.read(item)

    def prepare(self, desk: Desk, runner: Runner) -> None:
        self.computing.prepare(desk, runner)

    def run(self, desk: Desk, runner: Runner, leader: bool) -> tuple[T, Costs] | None:
        _, costs = self.computing.run(desk, runner, leader)
        return (self.finish(self._answer(desk)), costs) if leader else None

    def from_store(self, item: Item) -> tuple[T, Costs]:
        """For a shard that needs no model."""
        return self.finish(self._answer(self.read(item))), Costs()

    def _answer(self, desk: Desk) -> Answered:
        failures = desk.trail.failures
        failed = pc.index_in(desk.rows["key"].combine_chunks(), pa.array(failures.keys(), KEY))
        reasons = pa.array(failures.values(), pa.string()).take(failed)
        errors = pc.coalesce(desk.rows["error"].combine_chunks(), reasons)
        sound = desk.rows.filter(errors.is_null())
        results = {}
        for step in desk.item.steps if len(sound) else ():
            known = pa.concat_tables(desk.stored[step] + desk.fresh[step])
            ordered = known.take(pc.index_in(sound["key"], known["key"]))
            results[step] = RESULT_TYPES[pass_of(step)].from_table(ordered)
        labels = sound["label"].to_numpy() if "label" in sound.column_names else None
        rows = Rows(as_numbers(sound["key"]), self.method.by_pass(results), labels)
        return Answered(desk.item, desk.rows, rows, errors, desk.computed)
