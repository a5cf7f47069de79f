"""What a worker does with one shard: read it, compute what is not stored, and finish it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.passes import RESULT_TYPES, Pass, PassResult
from raybatch.pipeline.backlog import Item
from raybatch.store.segments import write_segment
from raybatch.store.tables import gather, read_table

if TYPE_CHECKING:
    from raybatch.models.engine import Engine

T = TypeVar("T")


@dataclass(frozen=True)
class Loaded:
    item: Item
    rows: pa.Table  # key, id, text, error, and any kept columns
    stored: dict[Pass, list[pa.Table]]


@dataclass(frozen=True)
class Answered:
    """A shard with every result that can be had."""

    item: Item
    rows: pa.Table
    results: dict[Pass, PassResult]  # for the rows whose error is null
    errors: pa.Array  # [rows]
    computed: np.ndarray  # [rows], whether the row went through a model in this run


@dataclass(frozen=True)
class ShardWork(Generic[T]):
    folders: Mapping[Pass, str]  # of the stored results
    finish: Callable[[Answered], T]

    def read(self, item: Item) -> Loaded:
        parcels = item.parcels or {}
        stored = {
            name: [gather([parcels[name]])] if name in parcels else [] for name in item.passes
        }
        return Loaded(item, read_table(item.path), stored)

    def from_store(self, item: Item) -> T:
        """For a shard that needs no model."""
        return self._finish(self.read(item), {}, np.zeros(item.rows, bool))

    def run(self, loaded: Loaded, engine: "Engine", leader: bool) -> T | None:
        """Every member of a gang reads the same files, and so decodes the same rows in lock step.

        The leader alone goes on to run the other passes and to write.
        """
        missing = {name: _missing(loaded.rows, tables) for name, tables in loaded.stored.items()}
        errors: dict[bytes, str] = {}
        if Pass.ENSEMBLE in missing:
            errors |= self._compute(loaded, missing[Pass.ENSEMBLE], {Pass.ENSEMBLE}, engine, leader)
        if not leader:
            return None
        # Rows that lack the same passes go together, so that those share one encoding.
        groups: dict[frozenset[Pass], list[int]] = {}
        computed = np.any(list(missing.values()), axis=0)
        for row in np.flatnonzero(computed).tolist():
            lacking = frozenset(name for name in missing if missing[name][row]) - {Pass.ENSEMBLE}
            groups.setdefault(lacking, []).append(row)
        for passes, rows in groups.items():
            if passes:
                chosen = np.isin(np.arange(len(computed)), rows)
                errors |= self._compute(loaded, chosen, set(passes), engine, leader)
        return self._finish(loaded, errors, computed)

    def _compute(
        self, loaded: Loaded, chosen: np.ndarray, passes: set[Pass], engine: "Engine", store: bool
    ) -> dict[bytes, str]:
        """Run the passes on the chosen rows, each distinct text once. Returns errors by key."""
        rows = loaded.rows.filter(chosen)
        texts = dict(zip(rows["key"].to_pylist(), rows["text"].to_pylist(), strict=True))
        if not texts:
            return {}
        keys = list(texts)
        outcome = engine.run(list(texts.values()), passes, permute=loaded.item.permute)
        good = [key for position, key in enumerate(keys) if position not in outcome.errors]
        for name, result in outcome.results.items() if store else ():
            table = result.to_table().add_column(0, "key", pa.array(good, rows["key"].type))
            write_segment(self.folders[name], table)
            loaded.stored[name].append(table)
        return {keys[position]: error for position, error in outcome.errors.items()}

    def _finish(self, loaded: Loaded, failures: dict[bytes, str], computed: np.ndarray) -> T:
        keys = loaded.rows["key"].combine_chunks()
        failed = pc.index_in(keys, pa.array(failures.keys(), keys.type))
        reasons = pa.array(failures.values(), pa.string()).take(failed)
        errors = pc.coalesce(loaded.rows["error"].combine_chunks(), reasons)
        keys = keys.filter(errors.is_null())
        results = {}
        for name, tables in loaded.stored.items() if len(keys) else ():
            stored = pa.concat_tables(tables)
            ordered = stored.take(pc.index_in(keys, stored["key"]))
            results[name] = RESULT_TYPES[name].from_table(ordered)
        return self.finish(Answered(loaded.item, loaded.rows, results, errors, computed))


def _missing(rows: pa.Table, stored: list[pa.Table]) -> np.ndarray:
    missing = rows["key"].is_valid().to_numpy()
    for table in stored:
        missing = missing & ~pc.is_in(rows["key"], table["key"]).to_numpy()
    return np.asarray(missing)
