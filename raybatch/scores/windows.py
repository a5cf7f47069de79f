"""Long rows, window by window. A score sees a window as it would a row."""

from collections.abc import Callable

import numpy as np

from raybatch.passes import FloatArray, IntArray, TextArray
from raybatch.runners.encoder import ENCODER
from raybatch.runners.profile import PROFILE
from raybatch.runners.windows import WINDOWED, WINDOWS
from raybatch.scores.rows import Rows
from raybatch.scores.statistics import draw_lots

PASSAGE_TOKENS = 64


def one_window_each(rows: Rows, seed: int) -> Rows:
    """For a fit. Windows of one text are alike, and would pass for each other's neighbours."""
    windows, owners = _split(rows)
    counts = np.bincount(owners)
    drawn = draw_lots(rows.keys, seed) % counts.astype(np.uint64)
    return windows.take(np.cumsum(counts) - counts + drawn.astype(np.int64))


def of_highest_window(
    name: str, compute: Callable[[Rows], dict[str, FloatArray]], rows: Rows
) -> dict[str, FloatArray]:
    """Each row's columns are those of its window with the highest value in the column `name`."""
    windows, owners = _split(rows)
    columns = compute(windows)
    highest = np.lexsort((columns[name], owners))[np.cumsum(np.bincount(owners)) - 1]
    return {column: values[highest] for column, values in columns.items()}


def of_highest_passage(measure: Callable[[TextArray], FloatArray], ids: TextArray) -> FloatArray:
    """Each row's highest value over its passages."""
    passages = [_passages(row) for row in ids]
    counts = np.array([len(own) for own in passages])
    values = measure(np.array([passage for own in passages for passage in own], object))
    return np.maximum.reduceat(values, counts.cumsum() - counts)


def truncated(rows: Rows) -> np.ndarray:
    """[rows], whether any pass left a part of the text unread."""
    cut = {name: result.truncated for name, result in rows.results.items()}
    if WINDOWS in cut:
        cut |= dict.fromkeys([WINDOWS, *WINDOWED], ~rows.results[WINDOWS].covered)
    return np.any(list(cut.values()), axis=0)


def _passages(ids: bytes) -> list[bytes]:
    """They overlap by half. A row of up to twice their length is left whole."""
    size = 4 * PASSAGE_TOKENS
    if len(ids) <= 2 * size:
        return [ids]
    last = len(ids) - size
    return [ids[start : start + size] for start in (*range(0, last, size // 2), last)]


def _split(rows: Rows) -> tuple[Rows, IntArray]:
    """A row for each window, in order, and the place in `rows` of the row that it is from."""
    results = dict(rows.results)
    later, places = results.pop(WINDOWS), np.arange(len(rows.keys))
    width = (results[PROFILE].mean if PROFILE in results else results[ENCODER].embedding).shape[1]
    owners = np.concatenate([places, places.repeat(later.counts(width))])
    order = np.argsort(owners, kind="stable")
    unpacked = dict(zip(WINDOWED, later.unpacked(width), strict=True))
    for name, result in results.items():
        if name in WINDOWED:
            results[name] = result.concatenate([result, unpacked[name]]).take(order)
        else:
            results[name] = result.take(owners[order])
    labels = None if rows.labels is None else rows.labels[owners[order]]
    return Rows(rows.keys[owners[order]], results, labels), owners[order]
