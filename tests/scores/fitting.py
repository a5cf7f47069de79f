"""Embeddings to fit on, and the steps from them to a density."""

from functools import reduce

import numpy as np

from raybatch.scores import SCORES
from raybatch.scores.density import Density, FitOptions
from raybatch.scores.rows import Rows
from raybatch.scores.score import Fit
from raybatch.scores.statistics import Statistics


def gaussian(rows, width, seed=0):
    """Correlated float32 rows around a mean that is not 0. Only the draws depend on `seed`."""
    shape = np.random.default_rng(width)
    mixing = np.linalg.qr(shape.normal(size=(width, width)))[0] * np.geomspace(3, 0.3, width)
    draws = np.random.default_rng(seed).normal(size=(rows, width))
    return (draws @ mixing.T + shape.normal(size=width)).astype(np.float32)


def layer_norm(states):
    """States on a hyperplane, with one coordinate far larger than the rest as in real models."""
    width = states.shape[1]
    gain = np.linspace(0.5, 2, width, dtype=np.float32)
    bias = np.zeros(width, dtype=np.float32)
    gain[0], bias[0] = 100, 30
    centred = states - states.mean(axis=1, keepdims=True)
    return centred / centred.std(axis=1, keepdims=True) * gain + bias


def to_bfloat16(states):
    """Round float32 to the nearest number with 8 significant bits."""
    return ((states.view(np.uint32) + 0x8000) & 0xFFFF0000).view(np.float32)


def statistics(rows, keys=None, *, shards=1, sample=True, seed=0):
    keys = np.arange(len(rows)) if keys is None else np.asarray(keys)
    parts = zip(np.array_split(rows, shards), np.array_split(keys, shards), strict=True)
    each = (Statistics.of(r, k.astype(np.uint64), sample=sample, seed=seed) for r, k in parts)
    return reduce(Statistics.merge, each)


def fit(name, rows, keys=None, *, shards=1, components=100, precision="float32"):
    score = SCORES[name]
    merged = statistics(rows, keys, shards=shards, sample=score.needs_sample)
    fitted = score.fit(merged, FitOptions(components, 0, precision))
    return Density(**fitted.arrays, notes=fitted.notes)


def columns(name, result):
    """What a score that needs no fit makes of its pass's result."""
    score = SCORES[name]
    return score.compute(Fit(), Rows(np.arange(len(result.n_tokens)), {score.needs[0]: result}))
