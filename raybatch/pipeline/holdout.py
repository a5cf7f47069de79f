"""Calibration rows are kept apart from the rows that a score is fitted on.

A fit finds its own rows too familiar, so a threshold set on them would flag too much. All copies of
a text therefore fall on the same side, and a text counts once among the calibration rows. The rate
then holds for texts that the fit has not seen, however often the corpus repeats its own.

A text is *common* if it makes up 1 in 2,000 rows of `fit` or of `calibration`, and has at least
three times as many copies as the median text there. It is in-domain beyond doubt, so it is not held
out, has no say in the threshold, and is never flagged. A corpus that was merely duplicated has no
common text.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch.pipeline.conversations import CONVERSATION, message_keys
from raybatch.scores.statistics import draw_lots
from raybatch.store.keys import as_numbers, input_keys

SHARE = 5  # one text in five
MOST = 2000
ENOUGH = 200  # to flag at the default rate, with some to spare
COMMON_COPIES = 3  # times those of the median text

Keys = NDArray[np.uint64]
Batches = Callable[[], Iterable[pa.RecordBatch]]  # reads the same rows on each call


def held_out_keys(read: Batches, seed: int) -> Keys:
    """A seeded draw of the keys that are not common: a fifth of them, and 2,000 at most.

    A corpus that has many rows but few texts gives up to half of them.
    """
    factor = (1 + 2 * seed * 0x9E3779B97F4A7C15) % 2**64  # an odd one shuffles the keys one to one
    rows, smallest, common = _census(lambda: (_keys(b) * np.uint64(factor) for b in read()))
    keys = np.setdiff1d(smallest, common) * np.uint64(pow(factor, -1, 2**64))
    count = max(len(keys) // SHARE, min(ENOUGH, rows // SHARE, len(keys) // 2))
    return keys[: min(count, MOST)]


def common_rows(read: Batches) -> Keys:
    """[common texts, 2]: each one's key and input key. Chats are copies only if all is the same."""

    def readable() -> Iterator[pa.RecordBatch]:
        return (batch.filter(batch["key"].is_valid()) for batch in read())

    common, pairs = _census(lambda: map(input_keys, readable()))[2], np.empty((0, 2), np.uint64)
    for batch in readable() if len(common) else ():
        keys, (inputs, first) = _keys(batch), np.unique(input_keys(batch), return_index=True)
        new = np.column_stack([keys[first], inputs])[np.isin(inputs, common)]
        pairs = np.unique(np.concatenate([pairs, new]), axis=0)
    return pairs


def common_messages(read: Batches) -> Keys:
    """The keys of the texts that are common among all the rows' user messages."""

    def keys(batch: pa.RecordBatch) -> Keys:
        chats = message_keys(batch := batch.filter(batch["key"].is_valid()))
        return np.concatenate([np.delete(_keys(batch), list(chats)), *chats.values()])

    return _census(lambda: map(keys, read()))[2]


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
        yield batch.filter((np.isin(_numbers(batch), keys) & has_key) == among)


def _keys(batch: pa.RecordBatch) -> Keys:
    return _numbers(batch)[np.asarray(batch["key"].is_valid(), bool)]


def _numbers(batch: pa.RecordBatch) -> Keys:
    """Rows that share one stay together: the copies of a text, or the turns of a conversation."""
    has_chats = CONVERSATION in batch.column_names
    return batch[CONVERSATION].to_numpy() if has_chats else as_numbers(batch["key"])


def _census(read: Callable[[], Iterable[Keys]]) -> tuple[int, Keys, Keys]:
    """The number of rows, the smallest keys, which are a uniform sample, and the common keys.

    Memory is bounded: a first pass keeps only the keys that may be frequent (Misra and Gries,
    1982), and a second counts them.
    """
    smallest = frequent = np.empty(0, np.uint64)
    counts: np.ndarray = np.empty(0)
    rows = 0
    for keys in read():
        rows += len(keys)
        smallest = np.union1d(smallest, keys)[: (SHARE + 1) * MOST]
        frequent, places = np.unique(np.concatenate([frequent, keys]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([counts, np.ones(len(keys))]))
        if len(counts) > MOST:
            counts -= np.partition(counts, -MOST - 1)[-MOST - 1]
            frequent, counts = frequent[counts > 0], counts[counts > 0]
    if not rows:
        return 0, smallest, frequent
    counted = np.union1d(smallest, frequent)
    copies = np.zeros(len(counted), int)
    for keys in read():
        places = np.searchsorted(counted, keys).clip(max=len(counted) - 1)
        copies += np.bincount(places[counted[places] == keys], minlength=len(counted))
    least = max(rows / MOST, COMMON_COPIES * np.median(copies[: len(smallest)]))
    return rows, smallest, counted[copies >= least]
