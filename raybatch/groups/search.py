"""From the regions that the scan finds significant to whole groups, with their telling words."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from raybatch.groups.points import Reference
from raybatch.groups.regions import Region
from raybatch.groups.scan import LEAST_ROWS, Pool, candidates, null_maxima

LEVEL = 0.05
# A group's rows exceed the expected by so many, or by this share of a small dataset.
LEAST_SURPLUS, LEAST_SURPLUS_SHARE = 15, 0.01
MOST_GROUPS = 20
MOST_WORDS = 5
_ROUNDS = 3
_ABOVE_ANY_COSINE = 2.0


@dataclass(frozen=True)
class Group:
    region: Region
    p_value: float
    expected_share: float  # of in-domain rows, that lie in it
    words: list[int]  # their hashes, the most telling first
    rows: list[int]  # positions among the searched points, the most central first


def find_groups(points: pa.Table, reference: Reference, seed: int) -> list[Group]:
    """The groups among distinct texts. A row that lies in several belongs to the first."""
    if len(points) < LEAST_ROWS or not len(reference.calibration):
        return []
    pool, random = Pool.of(points, reference), np.random.default_rng(seed)
    regions = candidates(pool, random)
    maxima = null_maxima(pool, regions, random)
    sides, groups = pool.sides, list[Group]()
    _, calibration, fit = (regions @ sides).T
    is_free = np.ones(len(sides), bool)  # in no group yet
    is_unspent = sides[:, 0] > 0  # the dataset's rows that have been evidence for no group yet
    least_surplus = min(LEAST_SURPLUS, LEAST_SURPLUS_SHARE * len(points))
    while len(groups) < MOST_GROUPS:
        values = pool.statistic(regions @ is_unspent, calibration, fit)
        p_value = (1 + np.count_nonzero(maxima >= values.max(initial=0))) / (1 + len(maxima))
        if p_value > LEVEL:
            break
        core = is_unspent & (regions[[values.argmax()]].toarray()[0] > 0)
        if grown := _grow(pool, core, is_free):
            region, inside = grown
            group = _group(pool, region, inside, float(p_value))
            if len(group.rows) - group.expected_share * len(points) >= least_surplus:
                groups.append(group)
                is_free &= ~inside
        is_unspent &= is_free & ~core
    return groups


def _grow(pool: Pool, own: np.ndarray, is_free: np.ndarray) -> tuple[Region, np.ndarray] | None:
    """The region with the highest statistic around some of the dataset's rows, and its rows.

    Each round centres it on the rows that it holds, and tries it with and without their most
    telling word.
    """
    best, found, is_own = 0.0, None, pool.sides[:, 0] > 0
    usual = pool.vectors[~is_own].mean(axis=0)
    for _ in range(_ROUNDS):
        centre = pool.vectors[own].mean(axis=0) - usual
        centre /= np.linalg.norm(centre).clip(min=1e-9)
        cosines = pool.vectors @ centre
        for word in (None, *_telling_words(pool, own)[:1]):
            has_word = np.zeros_like(own) if word is None else pool.holds[[word]].toarray()[0] > 0
            value, cosine = _widest(pool, cosines, has_word, is_free)
            if value > best:
                hashed = None if word is None else int(pool.vocabulary[word])
                inside = is_free & (has_word | (cosines > cosine))
                best, found = value, (Region(centre.tolist(), cosine, hashed), inside)
        own = found[1] & is_own if found else own
    return found


def _widest(
    pool: Pool, cosines: np.ndarray, is_in: np.ndarray, is_free: np.ndarray
) -> tuple[float, float]:
    """The highest statistic as the nearest rows join those that are in, and the cosine there."""
    # Reference rows of earlier groups still count, or an earlier group's rim would look new.
    sides = pool.sides
    sides[~is_free, 0] = 0
    order = np.flatnonzero(~is_in)[np.argsort(-cosines[~is_in])]
    counts = np.vstack([sides[is_in].sum(axis=0), sides[order]]).cumsum(axis=0)[:-1]
    falling = np.append(_ABOVE_ANY_COSINE, cosines[order])
    values = pool.statistic(*counts.T) * (falling[:-1] > falling[1:])  # no cut parts equal rows
    if not values.any():
        return 0, _ABOVE_ANY_COSINE
    joined = values.argmax()
    return values[joined], float(
        falling[joined : joined + 2].mean()
    ) if joined else _ABOVE_ANY_COSINE


def _telling_words(pool: Pool, own: np.ndarray) -> list[int]:
    """Places in the vocabulary, by f log(f / g): class-based TF-IDF against the reference.

    f is the share of the rows `own` that hold a word, and g the share of the reference rows.
    """
    counts, is_reference = pool.holds @ own, pool.sides[:, 0] == 0
    shares, usual = counts / own.sum(), (pool.holds @ is_reference + 1) / (is_reference.sum() + 1)
    words = np.flatnonzero((counts > 1) & (shares > 2 * usual))
    weights = shares[words] * np.log(shares[words] / usual[words])
    return words[np.argsort(-weights, kind="stable")[:MOST_WORDS]].tolist()


def _group(pool: Pool, region: Region, inside: np.ndarray, p_value: float) -> Group:
    own = inside & (pool.sides[:, 0] > 0)
    _, calibration, fit = pool.sides[inside].sum(axis=0)
    rows = np.flatnonzero(own)
    words = pool.vocabulary[_telling_words(pool, own)].tolist()
    return Group(
        replace(region, telling=next(iter(words), None)),
        p_value,
        float(pool.usual_share(calibration, fit)),
        words,
        rows[np.argsort(-pool.vectors[rows] @ region.centre, kind="stable")].tolist(),
    )
