"""Keeping calibration rows apart from the rows that a density is fitted on.

A density finds its own fit rows too familiar, so a threshold set on them would flag too much.
Rows are told apart by their content: all copies of a text fall on the same side.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.scores.statistics import draw_lots
from raybatch.store.keys import as_numbers

SHARE = 5  # one row in five
MOST = 2000

Keys = NDArray[np.uint64]


def held_out_keys(batches: Iterable[pa.RecordBatch]) -> Keys:
    """The smallest keys, whose rows make up a fifth of all and 2,000 at most."""
    keys: Keys = np.empty(0, np.uint64)
    counts: np.ndarray = np.empty(0)
    rows = 0
    for batch in batches:
        new = _keys(batch)
        rows += len(new)
        keys, position = np.unique(np.concatenate([keys, new]), return_inverse=True)
        counts = np.bincount(position, np.concatenate([counts, np.ones(len(new))]))
        keys, counts = keys[: 2 * MOST], counts[: 2 * MOST]
    room, chosen = min(rows // SHARE, MOST), []
    for key, count in zip(keys, counts, strict=True):
        if count <= room:  # a text with more copies than there is room for stays in the fit
            chosen.append(key)
            room -= count
    return np.array(chosen, np.uint64)


def sampled_keys(batches: Iterable[pa.RecordBatch], most: int, seed: int) -> Keys:
    """The keys that a fit's sample will keep, so that no other row need go through a model."""
    keys: Keys = np.empty(0, np.uint64)
    for batch in batches:
        keys = np.concatenate([keys, _keys(batch)])
        keys = keys[np.unique(draw_lots(keys, seed), return_index=True)[1][:most]]
    return keys


def shared_keys(few: Iterable[pa.RecordBatch], many: Iterable[pa.RecordBatch]) -> Keys:
    """The keys on both sides. Only those of `few` are held in memory."""
    keys = np.unique(np.concatenate([np.empty(0, np.uint64), *map(_keys, few)]))
    shared = np.zeros(len(keys), bool)
    for batch in many if len(keys) else ():
        new = _keys(batch)
        position = np.searchsorted(keys, new).clip(max=len(keys) - 1)
        shared[position[keys[position] == new]] = True
    return keys[shared]


def rows_among(
    batches: Iterable[pa.RecordBatch], keys: Keys, among: bool
) -> Iterator[pa.RecordBatch]:
    """The rows whose key is one of `keys`, or with `among` false all the others."""
    for batch in batches:
        has_key = batch["key"].is_valid().to_numpy(zero_copy_only=False)
        yield batch.filter((np.isin(as_numbers(batch["key"]), keys) & has_key) == among)


def _keys(batch: pa.RecordBatch) -> Keys:
    return as_numbers(batch["key"].drop_null())
