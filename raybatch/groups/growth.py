"""From a few of a dataset's rows to the region of their whole topic, and its telling words."""

import numpy as np

from raybatch.groups.regions import Region
from raybatch.groups.scan import CONTRAST, LEAST_ROWS, Pool
from raybatch.groups.words import MOST_WORDS
from raybatch.passes import FloatArray

_ROUNDS = 3
_ABOVE_ANY_COSINE = 2.0
_AXIS_ROWS = 512
_LEAST_OF_CORE, _CONTRASTED_ROWS = 0.8, 80
_LEAST_DISTANCE = 0.25  # squared, between the means of two topics

Grown = tuple[Region, np.ndarray]  # and whether it holds each row of the pool


def narrowing(pool: Pool, core: np.ndarray, is_free: np.ndarray) -> list[Grown]:
    """The grown region, and what is left each time that another topic is parted from it.

    Two new topics with no reference row between them would otherwise grow into one.
    """
    sides, regions = pool.sides, []
    sides[~is_free, 0] = 0  # reference rows still count, or an earlier group's rim would look new
    while grown := _grown(pool, core, sides):
        regions.append(grown)
        core = grown[1] & (sides[:, 0] > 0)
        if not len(other := _other_topic(pool.vectors[core])):
            break
        other = np.flatnonzero(core)[other]
        sides[other], core[other] = (0, 0, 1), False  # they now count against the region
    return regions


def _other_topic(vectors: FloatArray) -> np.ndarray:
    """The rows on the smaller side of the first principal axis, if the sides are far apart."""
    centred = vectors - vectors.mean(axis=0)
    is_above = centred @ np.linalg.svd(centred[:_AXIS_ROWS], full_matrices=False).Vh[0] > 0
    is_other = is_above if is_above.mean() < 0.5 else ~is_above
    if is_other.sum() < 2 * LEAST_ROWS:
        return np.empty(0, int)
    halves = vectors[is_other], vectors[~is_other]
    distance = np.square(halves[0].mean(axis=0) - halves[1].mean(axis=0)).sum()
    spread = max(half.var(axis=0).sum() for half in halves)
    return np.flatnonzero(is_other & (distance > max(spread, _LEAST_DISTANCE)))


def _grown(pool: Pool, core: np.ndarray, sides: FloatArray) -> Grown | None:
    """The region with the highest statistic around some of the dataset's rows.

    Its centre points away from the reference rows' mean. Next to a known topic such a region may
    lose much of the core, and then one that points away from the nearest of them is tried too.
    """
    reference = pool.vectors[pool.sizes[0] :]
    usual = reference.mean(axis=0)
    value, grown = _grow(pool, core, sides, usual, usual)
    if grown and sides[grown[1], 0].sum() >= _LEAST_OF_CORE * core.sum():
        return grown
    nearest = np.argsort(reference @ pool.vectors[core].mean(axis=0))[-_CONTRASTED_ROWS:]
    origin = CONTRAST * reference[nearest].mean(axis=0)
    local_value, local = _grow(pool, core, sides, usual, origin)
    return local if local_value > value else grown


def _grow(
    pool: Pool, core: np.ndarray, sides: FloatArray, usual: FloatArray, origin: FloatArray
) -> tuple[float, Grown | None]:
    """The best region whose centre points away from `origin`, after its statistic.

    Each round centres it on the rows that it holds, and tries it with and without their most
    telling word.
    """
    best, grown = 0.0, None
    for _ in range(_ROUNDS):
        centre = pool.vectors[core].mean(axis=0) - origin
        centre /= np.linalg.norm(centre).clip(min=1e-9)
        cosines = pool.vectors @ centre
        halfway = (np.median(cosines[core]) + usual @ centre) / 2
        for word in (None, *telling_words(pool, core)[:1]):
            has_word = np.zeros_like(core) if word is None else pool.holds[[word]].toarray()[0] > 0
            value, cosine = _widest(pool, sides, has_word, cosines, halfway)
            if value > best:
                hashed = None if word is None else int(pool.vocabulary[word])
                inside = has_word | (cosines > cosine)
                best, grown = value, (Region(centre.tolist(), cosine, hashed), inside)
        core = grown[1] & (sides[:, 0] > 0) if grown else core
    return best, grown


def _widest(
    pool: Pool, sides: FloatArray, is_in: np.ndarray, cosines: FloatArray, least: float
) -> tuple[float, float]:
    """The highest statistic as rows above the `least` cosine join, and the cosine to cut at."""
    order = np.flatnonzero(~is_in & (cosines > least))
    order = order[np.argsort(-cosines[order])]
    counts = np.vstack([sides[is_in].sum(axis=0), sides[order]]).cumsum(axis=0)
    falling = np.r_[_ABOVE_ANY_COSINE, cosines[order], least]
    # With any excess, so that a known topic that has grown a little is judged whole, and not by
    # its luckiest corner.
    values = pool.statistic(*counts.T, excess=1)
    values *= falling[:-1] > falling[1:]  # no cut parts equal rows
    joined = values.argmax()
    cut = float(falling[joined : joined + 2].mean()) if joined else _ABOVE_ANY_COSINE
    return values[joined], cut


def telling_words(pool: Pool, core: np.ndarray, excess: float = 2) -> list[int]:
    """Places in the vocabulary, by f log(f / g): class-based TF-IDF against the reference.

    f is the share of the rows `core` that hold a word, and g the share of the reference rows.
    f must be above `excess` times g.
    """
    counts, is_reference = pool.holds @ core, pool.sides[:, 0] == 0
    shares, usual = counts / core.sum(), (pool.holds @ is_reference + 1) / (is_reference.sum() + 1)
    words = np.flatnonzero((counts > 1) & (shares > excess * usual))
    weights = shares[words] * np.log(shares[words] / usual[words])
    return words[np.argsort(-weights, kind="stable")[:MOST_WORDS]].tolist()
