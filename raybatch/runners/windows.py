"""`profile` and `encoder` for the rest of a long row: each window after the first."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from raybatch.passes import Fields, Pass, PassResult, TextArray
from raybatch.runners.encoder import ENCODER, Encoded, encode
from raybatch.runners.profile import PROFILE, Profile, profile

if TYPE_CHECKING:
    from raybatch.engine.batch import EngineBatch

WINDOWED = (PROFILE, ENCODER)  # the passes whose later windows it holds


@dataclass(frozen=True)
class Windows(PassResult):
    """A row's windows are all as long as each other. A row that fits in one has empty bytes."""

    ids: TextArray  # [rows], bytes: int32 [windows, tokens]
    states: TextArray  # [rows], bytes: float32 [windows, 3, width]: mean, end and embedding
    covered: np.ndarray  # [rows], whether the windows reach the end of the text

    def counts(self, width: int) -> np.ndarray:
        return np.array([len(states) // (3 * 4 * width) for states in self.states])

    def unpacked(self, width: int) -> tuple[Profile, Encoded]:
        """With one row for each window."""
        counts = self.counts(width)
        rows = zip(self.ids[counts > 0], counts[counts > 0], strict=True)
        ids = [w.tobytes() for own, n in rows for w in np.frombuffer(own, "<i4").reshape(n, -1)]
        states = np.frombuffer(b"".join(self.states), "<f4").reshape(-1, 3, width)
        inputs = np.array([len(own) // 4 for own in ids], np.int32), np.zeros(len(ids), bool)
        mean, end, embedding = states.swapaxes(0, 1)
        return Profile(*inputs, np.array(ids, object), mean, end), Encoded(*inputs, embedding)


def encode_windows(batch: "EngineBatch") -> Fields:
    waiting = [(n, replace(row, ids=ids)) for n, row in enumerate(batch.rows) for ids in row.later]
    states: list[list[np.ndarray]] = [[] for _ in batch.rows]
    # A window is as long as the batch's longest row, so as many of them fit in memory.
    for start in range(0, len(waiting), len(batch.rows)):
        owners, rows = zip(*waiting[start : start + len(batch.rows)], strict=True)
        part = type(batch)(batch.runner, list(rows))
        found = profile(part) | encode(part)
        stacked = np.stack([found["mean"], found["end"], found["embedding"]], axis=1)
        for owner, own in zip(owners, stacked, strict=True):
            states[owner].append(own)
            batch.unsound[owner] |= not np.isfinite(own).all()
        batch.runner.on_progress(0)
    return {
        "ids": np.array([np.array(row.later, "<i4").tobytes() for row in batch.rows], object),
        "states": np.array([np.array(own, "<f4").tobytes() for own in states], object),
        "covered": np.array([row.covered for row in batch.rows]),
    }


WINDOWS = Pass("windows", Windows, encode_windows, settings=("pooling",))
