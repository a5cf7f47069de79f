"""Part of a stream of batches: its first rows, or a random sample."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

# Rows, and the random key of each.
_Keyed = tuple[pa.RecordBatch, NDArray[np.float64]]


def first(batches: Iterator[pa.RecordBatch], count: int) -> Iterator[pa.RecordBatch]:
    while count > 0 and (batch := next(batches, None)) is not None:
        yield batch.slice(0, count)
        count -= batch.num_rows


def sample(batches: Iterator[pa.RecordBatch], count: int, seed: int) -> Iterator[pa.RecordBatch]:
    """The `count` rows with the smallest random keys, in input order.

    Row n's key is the generator's nth number, so the choice does not depend on how the rows are
    split into files or batches. About twice `count` rows are held at most.
    """
    if count == 0:
        return
    generator = np.random.default_rng(seed % 2**64)
    held: list[_Keyed] = []
    held_rows, bar = 0, 1.0
    for batch in batches:
        entrants = _up_to(bar, [(batch, generator.random(batch.num_rows))])
        held += entrants
        held_rows += sum(len(keys) for _, keys in entrants)
        if held_rows > 2 * count:
            bar = _smallest(held, count)
            held, held_rows = _up_to(bar, held), count
    if held_rows > count:
        held = _up_to(_smallest(held, count), held)
    yield from (batch for batch, _ in held)


def _smallest(held: list[_Keyed], rank: int) -> float:
    keys = np.concatenate([keys for _, keys in held])
    return float(np.partition(keys, rank - 1)[rank - 1])


def _up_to(bar: float, held: list[_Keyed]) -> list[_Keyed]:
    # Filtering copies the rows, so the batch that they came in is freed.
    masked = ((batch, keys, keys <= bar) for batch, keys in held)
    return [(batch.filter(mask), keys[mask]) for batch, keys, mask in masked if mask.any()]
