"""`meta_density`: the cosine distance to the 5th nearest fit row, by the sentence encoder."""

import numpy as np

from raybatch.errors import JobError
from raybatch.passes import FloatArray
from raybatch.runners.sentence import SENTENCE
from raybatch.scores.density import FitOptions
from raybatch.scores.rows import Rows
from raybatch.scores.score import Fit, Score

NAME = "meta_density"
RANK = 5
MOST_ROWS = 10_000


def fit(rows: Rows, options: FitOptions) -> Fit:
    count = len(rows.keys)
    if count < 2:
        raise JobError("`fit` has fewer than 2 different texts. Give it more in-domain rows.")
    arrays = {"keys": rows.keys, "embeddings": rows.results[SENTENCE].embedding}
    if count > RANK:
        return Fit(arrays)
    note = f"With only {count} fit rows, `{NAME}` measures to neighbour {count - 1}, not {RANK}."
    return Fit(arrays, (note,))


def compute(fitted: Fit, rows: Rows) -> dict[str, FloatArray]:
    """A row is not its own neighbour, so a fit row scores as a new row like it would."""
    from sklearn.neighbors import NearestNeighbors

    if not len(rows.keys):
        return {NAME: np.empty(0)}
    keys = fitted.arrays["keys"]
    rank = min(RANK, len(keys) - 1)
    # Between unit vectors the cosine distance is half the squared Euclidean one, which
    # scikit-learn searches in blocks and in float64, with no matrix of all the distances.
    search = NearestNeighbors(n_neighbors=rank + 1, algorithm="brute")
    search.fit(fitted.arrays["embeddings"])
    distances, neighbours = search.kneighbors(rows.results[SENTENCE].embedding)
    met_itself = (keys[neighbours[:, :rank]] == rows.keys[:, None]).any(axis=1)
    distance = np.where(met_itself, distances[:, rank], distances[:, rank - 1])
    return {NAME: np.square(distance, dtype=np.float64) / 2}


SCORE = Score(
    NAME, (SENTENCE,), compute, "no fit row of similar meaning", fit=fit, most_rows=MOST_ROWS
)
