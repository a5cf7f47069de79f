"""A kernel ridge regression of the classes' indicators says how well any class fits a row.

    −max_c k(x, X) (k(X, X) + λI)⁻¹ Y_c
    k = exp(γ (cosine of vectors − 1)) + w · cosine of tokens

The regression learns what tells the classes apart, which no distance does, and falls to 0 away
from the fit rows. Tokens, weighed by their IDF, let it learn the names that mark a class.

γ is 2, w is 0.5 and λ is 0.2. It takes up to 4,096 rows, drawn evenly from the classes, and is left
out with more than 800 classes.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from raybatch.passes import FloatArray, IntArray, TextArray
from raybatch.scores.bigrams import distinct_tokens
from raybatch.scores.device import Array, beside, blocks, namespace, to_host
from raybatch.scores.neighbours import unit

if TYPE_CHECKING:
    from scipy.sparse import csr_array

RIDGE, SHARPNESS, TOKENS_WEIGHT = 0.2, 2, 0.5  # λ, γ and w
MOST_ROWS = 4096  # the time is cubic in them
MOST_CLASSES = 800


@dataclass(frozen=True)
class ClassRidge:
    centre: FloatArray  # [width]
    points: FloatArray  # [rows, width]: unit vectors, in float32
    of_points: FloatArray  # [rows, classes]
    tokens: IntArray  # [tokens], ascending: those that two or more of the rows hold
    idf: FloatArray  # [tokens + 1]; the last is of any other token
    of_tokens: FloatArray  # [tokens, classes], summed over the rows so that no row's are kept

    @classmethod
    def of(cls, vectors: FloatArray, ids: TextArray, classes: IntArray) -> Self:
        from scipy.linalg import cho_factor, cho_solve

        chosen = _evenly(classes)
        vectors, ids, classes = vectors[chosen], ids[chosen], classes[chosen]
        tokens, counts = np.unique(distinct_tokens(ids)[1], return_counts=True)
        tokens, counts = tokens[counts > 1], counts[counts > 1]
        idf = np.log((len(ids) + 2) / np.append(counts + 1, 1))
        centre, bags = vectors.mean(axis=0), _bags(ids, tokens, idf)
        points = unit(vectors - centre).astype(np.float32)
        kernel = _kernel(points, points) + TOKENS_WEIGHT * (bags @ bags.T).toarray()
        np.fill_diagonal(kernel, 1 + TOKENS_WEIGHT + RIDGE)
        indicators = np.float32(classes[:, None] == np.unique(classes))
        factor = cho_factor(kernel.T, overwrite_a=True)  # the transpose needs no copy
        weights = np.ascontiguousarray(cho_solve(factor, indicators))
        return cls(centre, points, weights, tokens, idf, TOKENS_WEIGHT * (bags.T @ weights))

    def doubt(self, vectors: Array, ids: TextArray) -> FloatArray:
        xp, claims = namespace(self.points), []
        points = beside(unit(beside(vectors, self.centre) - self.centre), self.points)
        by_tokens = beside(_bags(ids, self.tokens, self.idf) @ self.of_tokens, self.of_points)
        parts = (blocks(rows, len(self.points)) for rows in (points, by_tokens))
        for block, of_tokens in zip(*parts, strict=True):
            claims.append(xp.amax(_kernel(block, self.points) @ self.of_points + of_tokens, axis=1))
        return -to_host(xp.concatenate(claims)).astype(np.float64)


def _evenly(classes: IntArray) -> IntArray:
    """The first rows of each class. One that the regression had not met would pass for new."""
    order = np.argsort(classes, kind="stable")
    rank = np.arange(len(classes)) - np.searchsorted(classes[order], classes[order])
    return order[np.argsort(rank, kind="stable")[:MOST_ROWS]]


def _kernel(points: Array, known: Array) -> Array:
    return namespace(known).exp(SHARPNESS * (points @ known.T - 1))


def _bags(ids: TextArray, tokens: IntArray, idf: FloatArray) -> "csr_array":
    """[rows, tokens]. A row has unit length together with its other tokens."""
    from scipy.sparse import csr_array

    rows, own = distinct_tokens(ids)
    columns = np.where(np.isin(own, tokens), np.searchsorted(tokens, own), len(tokens))
    values = idf[columns] / np.sqrt(np.bincount(rows, idf[columns] ** 2))[rows]
    return csr_array((np.float32(values), (rows, columns)), (len(ids), len(idf)))[:, :-1]
