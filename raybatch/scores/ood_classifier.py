"""How `ood` joins its signals in a job with a classifier.

A classifier has usually been trained on the fit rows, so a new row can lie many of their deviations
away and still be ordinary. Each signal is therefore a *normal score*: the z that a normal variable
has at the same percentile of the fit rows. Past their 99th percentile it grows logarithmically.

Several signals see a new topic, each with its own errors, so they are added up. The weights are 1
for the two class distances and `ood_vocabulary`, 0.5 for confidence and energy, and 4 for the
neighbours under a sentence encoder. The standardised sum is one test of a row, and each signal but
the classifier's four is another. `ood` is minus the log of the tests' harmonic mean p-value
(Wilson, 2019):

    log(Σ_k w_k / p_k) − log(Σ_k w_k),    p_k = 1 − Φ(z_k)

The smallest p-value rules that mean, so tests that see nothing hardly dilute one that does. The sum
has a weight of 4, which reliable classes multiply by up to 2.5. `ood_repetition` has 0.5 and
`ood_perplexity` 1.5, and the other signals have the weights above.

Classes such as sentiments are not topics, and what troubles their classifier is often a small edit.
That lowers the confidence a little and raises the perplexity a little, and the mean above would
hide both. In such a job with a `language_model`, the standardised sum of those two is a test of its
own, with the p-value e. In the harmonic mean h, `ood_repetition` then has a weight of 8 and
`ood_perplexity` of 4, since they see the repeated text that e misses:

    ood = log(1 / e + 0.02 / h²).

The two terms are equal where both p-values are 2%. So e orders the ordinary rows, and a new topic
counts only where h is small. The classes count as topics if there are more than five, or if they
have at least half of their full weight.

A threshold on `ood` is too low if it is set on rows that the classifier was trained on.
`ood_independent` is the same mean over only the signals that this training cannot move: those of
the bigrams, of `sentence_encoder` and of `model`. It has no sum, whose weight goes to the
neighbours under a sentence encoder. A job that would flag by `ood` and has no `calibration` gets
this score and flags by it, unless it sets `flag.score`.
"""

from collections.abc import Mapping
from dataclasses import astuple

import numpy as np

from raybatch.passes import FloatArray
from raybatch.scores.ood_signals import OF_A_CLASSIFIER, SIGNALS, TOPICS, Arrays
from raybatch.scores.scale import Scale, normal_scores, quantiles_of
from raybatch.scores.score import Columns

SUMMED = {
    "ood_class_distance": 1,
    "ood_relative_distance": 1,
    "ood_confidence": 0.5,
    "ood_energy": 0.5,
    "ood_vocabulary": 1,
}
SENTENCE_NEIGHBOURS = 4  # their weight in that sum
SUM_WEIGHT = 4  # among the tests
EDIT_SIGNALS = ("ood_confidence", "ood_perplexity")
WEIGHTS_BESIDE_EDITS = {"ood_repetition": 8, "ood_perplexity": 4}
EQUAL_AT = 0.02  # the p-value at which the test of edits and the harmonic mean count alike
EDITS_NOTE = (
    "The classifier's classes do not seem to be topics, so `ood` uses the `language_model` to look "
    "for small edits first. Leave that model out if new topics matter more."
)


def learn(
    parts: Columns,
    lengths: FloatArray,
    sentence_neighbours: str | None,
    boost: float,
    *,
    classes_are_topics: bool,
) -> dict[str, np.ndarray]:
    """From the fit rows' standardised signals, of which one may be under a sentence encoder."""
    summed = SUMMED | ({sentence_neighbours: SENTENCE_NEIGHBOURS} if sentence_neighbours else {})
    arrays = {
        f"{name}.quantiles": quantiles_of(values, may_tie=bool(SIGNALS[name].least_deviation))
        for name, values in parts.items()
    }
    arrays |= {f"{name}.in_sum": np.array(weight, float) for name, weight in summed.items()}
    signed = _normal_scores(arrays, parts)
    sums = {"sum": _sum(arrays, signed)}
    if "ood_perplexity" in parts and not classes_are_topics:
        sums["edits"] = _edits(signed)
    for name, values in sums.items():
        arrays[f"{name}.scale"] = np.array(astuple(Scale.of(values, lengths, given_length=False)))
    return arrays | {"sum.weight": np.array(SUM_WEIGHT * boost)}


def join(arrays: Arrays, parts: Columns, lengths: FloatArray) -> Columns:
    """`ood` and its columns, from the standardised signals."""
    signed = _normal_scores(arrays, parts)
    parts = {name: np.abs(z) if SIGNALS[name].two_sided else z for name, z in signed.items()}
    tests = parts | {"sum": Scale(*arrays["sum.scale"]).standardise(_sum(arrays, parts), lengths)}
    weights = {name: SIGNALS[name].weight for name in parts if name not in OF_A_CLASSIFIER}
    weights["sum"] = arrays["sum.weight"].item()
    if "edits.scale" not in arrays:
        return {"ood": harmonic_surprise(tests, weights)} | parts
    others = harmonic_surprise(tests, weights | WEIGHTS_BESIDE_EDITS)
    edits = Scale(*arrays["edits.scale"]).standardise(_edits(signed), lengths)
    return {"ood": np.logaddexp(_surprise(edits), 2 * others + np.log(EQUAL_AT))} | parts


def join_independent(arrays: Arrays, parts: Columns) -> FloatArray:
    """`ood_independent`, from the normal scores of the signals that read no classifier."""
    weights = {name: SIGNALS[name].weight for name in parts}
    neighbours = (name for name in TOPICS if f"{name}.in_sum" in arrays)
    return harmonic_surprise(
        parts, weights | dict.fromkeys(neighbours, arrays["sum.weight"].item())
    )


def harmonic_surprise(tests: Columns, weights: Mapping[str, float]) -> FloatArray:
    """Minus the log of the weighted harmonic mean of the normal scores' one-sided p-values."""
    total = sum(weights.values())
    terms = [np.log(weight / total) + _surprise(tests[name]) for name, weight in weights.items()]
    return np.logaddexp.reduce(terms)


def _surprise(normal_score: FloatArray) -> FloatArray:
    """Minus the log of its one-sided p-value."""
    from scipy.special import log_ndtr

    return -log_ndtr(-normal_score)


def _normal_scores(arrays: Arrays, parts: Columns) -> Columns:
    return {name: normal_scores(z, arrays[f"{name}.quantiles"]) for name, z in parts.items()}


def _edits(signed: Columns) -> FloatArray:
    return np.sum([signed[name] for name in EDIT_SIGNALS], axis=0)


def _sum(arrays: Arrays, parts: Columns) -> FloatArray:
    return np.sum([arrays.get(f"{name}.in_sum", 0) * z for name, z in parts.items()], axis=0)
