"""The search looks for regions with too many of a dataset's rows, and grows each into a group.

- It samples up to 8,192 distinct texts of the dataset, and at most eight for each calibration row.
  It compares them with up to 4,096 calibration rows and 8,192 fit rows. Texts that differ only in
  case, spacing or punctuation are one text.
- The candidate regions are the 10 to 160 rows nearest to a centre, and the rows that share a word.
  A centre starts at a row and moves away from the fit rows around it, which parts a new topic from
  a known one next to it. Words find a new product's name, which may hardly move a vector.
  Regions too small to be significant are left out: with five rows for each calibration row, those
  of under 28 neighbours, or of a word that under 17 rows hold.
- The best region is tested against the best after each of 999 shuffles.
- A significant region grows to the radius that fits best. Two topics far apart within it are
  parted, unless too few rows would be left for a group. The search goes on among the other rows.
- Training text and live traffic always differ a little. So a group must hold three times its
  expected rows, and exceed them by 15 texts, or by 1.5% of a sample under 1,000. If it exceeds
  them by under 0.6% of the sample, its p-value must be at most 0.01.
- A smaller group counts from 0.5% if it is three times as common as among the dataset's own
  earlier rows that were in no group. With under 1,000 such rows, it counts from 1%.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy import sparse

from raybatch.groups.growth import narrowing, telling_words
from raybatch.groups.points import SCHEMA, Reference
from raybatch.groups.regions import Region, members
from raybatch.groups.scan import LEAST_EXCESS, LEAST_ROWS, Pool, candidates, null_maxima
from raybatch.passes import FloatArray

LEVEL = 0.05
# A group's rows exceed the expected by so many, or by this share of a small dataset.
LEAST_SURPLUS, LEAST_SURPLUS_SHARE = 15, 0.015
SHARE_IF_RISEN, SHARE_WITH_NO_HISTORY = 0.005, 0.01
SLIGHT_SHARE, LEVEL_IF_SLIGHT = 0.006, 0.01
LEAST_EARLIER_ROWS = 1000
MOST_GROUPS = 20
NAMING_EXCESS = 5  # a word like "an" easily doubles in a few dozen rows
MOST_A_CALIBRATION_ROW = 8  # with more rows, a shuffle leaves whole regions as they were
_MOST_TAKEN = 0.1  # of a region's rows, by earlier groups, for it to be tested again


@dataclass(frozen=True)
class Group:
    region: Region
    p_value: float
    expected_share: float  # of in-domain rows, that lie in it
    words: list[int]  # their hashes, the most telling first
    rows: list[int]  # positions among the searched points, the most central first


def find_groups(
    points: pa.Table,
    reference: Reference,
    seed: int,
    earlier: Callable[[], pa.Table] = SCHEMA.empty_table,
) -> list[Group]:
    """The groups in a `sample`. A row that lies in several belongs to the first.

    `earlier` gives a sample of the earlier nights' rows, and is called only for a small group.
    """
    points = points[: MOST_A_CALIBRATION_ROW * len(reference.calibration)]
    if len(points) < LEAST_ROWS:
        return []
    pool, random = Pool.of(points, reference), np.random.default_rng(seed)
    regions, groups = candidates(pool, random), list[Group]()
    is_free = np.ones(len(pool.vectors), bool)  # in no group yet
    # A large group raises the null and may hide a small one, so the rest is tested again without
    # it: the step-down of Westfall and Young.
    while True:
        before, maxima = len(groups), null_maxima(pool, regions, random)
        for core, p_value in _significant(pool, regions, maxima, is_free):
            for region, inside in reversed(narrowing(pool, core, is_free)):
                group = _group(pool, region, inside & is_free, p_value)
                if _is_large(group, len(points), earlier):
                    groups.append(group)
                    is_free &= ~inside
                    break
            if len(groups) == MOST_GROUPS:
                return groups
        if len(groups) == before:
            return groups
        regions = regions[regions @ ~is_free <= _MOST_TAKEN * regions.sum(axis=1)]


def _significant(
    pool: Pool, regions: sparse.csr_array, maxima: FloatArray, is_free: np.ndarray
) -> Iterator[tuple[np.ndarray, float]]:
    """The dataset's rows in the best region, and its p-value; then the best of the other rows.

    The caller may change `is_free` in between.
    """
    _, calibration, fit = (regions @ pool.sides).T
    is_left = pool.sides[:, 0] > 0
    while True:
        is_left &= is_free
        values = pool.statistic(regions @ is_left, calibration, fit, excess=LEAST_EXCESS)
        p_value = (1 + np.count_nonzero(maxima >= values.max(initial=0))) / (1 + len(maxima))
        if p_value > LEVEL:
            return
        core = is_left & (regions[[values.argmax()]].toarray()[0] > 0)
        yield core, float(p_value)
        is_left &= ~core


def _is_large(group: Group, searched: int, earlier: Callable[[], pa.Table]) -> bool:
    rows, expected = len(group.rows), group.expected_share * searched
    if rows < max(LEAST_ROWS, LEAST_EXCESS * expected):
        return False
    surplus = rows - expected
    if surplus < SLIGHT_SHARE * searched and group.p_value > LEVEL_IF_SLIGHT:
        return False
    if surplus >= min(LEAST_SURPLUS, LEAST_SURPLUS_SHARE * searched):
        return True
    if surplus < SHARE_IF_RISEN * searched:
        return False
    if len(before := earlier()) < LEAST_EARLIER_ROWS:
        return surplus >= SHARE_WITH_NO_HISTORY * searched
    return rows >= LEAST_EXCESS * searched * float(members([group.region], before).mean())


def _group(pool: Pool, region: Region, inside: np.ndarray, p_value: float) -> Group:
    is_member = inside & (pool.sides[:, 0] > 0)
    _, calibration, fit = pool.sides[inside].sum(axis=0)
    rows = np.flatnonzero(is_member)
    words = pool.vocabulary[telling_words(pool, is_member, NAMING_EXCESS)].tolist()
    return Group(
        replace(region, telling=next(iter(words), None)),
        p_value,
        float(pool.usual_share(calibration, fit)),
        words,
        rows[np.argsort(-pool.vectors[rows] @ region.centre, kind="stable")].tolist(),
    )
