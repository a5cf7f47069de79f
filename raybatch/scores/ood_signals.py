"""`ood` is made of several signals, and each sees a kind of shift that the others miss.

Each signal is an output column. Its unit is the standard deviation of in-domain rows, whose mean
is 0.

- `ood_distance` is the log of the Mahalanobis distance of the mean state. It sees another language
  or register.
- `ood_style` is the same for that state scaled to unit length. It sees the same shifts in long
  rows, whose means all lie near the centre.
- `ood_ending` is the same for the last token's state. It sees punctuation, case and sentence form.
- `ood_order` is the mean of log(p(token) / p(token | the one before)), under a bigram model of the
  fit rows with absolute discounting. It sees new phrases and broken order.
- `ood_vocabulary` is the mean of log((N q + 1) / (c + 1)), where c is the token's count among the
  fit rows' N tokens. It sees everyday words that the fit rows avoid.
- `ood_topic` is minus the mean cosine to the five nearest fit rows.
- `ood_meaning` is the same in the space of `sentence_encoder`, if the job names one.

A job with a classifier has these too:

- `ood_class_distance` is the log of the Mahalanobis distance to the nearest predicted class, for
  the classifier's mean state at unit length (Podolskiy et al., 2021).
- `ood_relative_distance` is that distance less the one to all the fit rows.
- `ood_confidence` is the log of the odds against the predicted class.
- `ood_energy` is −log Σ exp(logits).
- `ood_repetition` is the share of a row's tokens that stand earlier in it too. It sees padding,
  loops, and a pair whose second half copies its first.
- `ood_perplexity` is how far the log of the perplexity under `language_model` lies to either side
  of the usual, if the job names one. Garbled text lies above, and repeated text below. That model
  reads only a row's first window, and should not have been trained on the fit rows.

Style, ending, order, vocabulary, repetition and perplexity are judged against rows of the same
length, by a parabola in the log of the token count. In a row of over 128 tokens, order and
vocabulary are also taken over passages of 64 tokens, and the column holds the larger value. The
worst passage alone would miss a faint shift of the whole text.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from raybatch.passes import FloatArray, IntArray, TextArray
from raybatch.runners.class_profile import CLASS_PROFILE, ClassProfile
from raybatch.runners.language import LANGUAGE
from raybatch.runners.profile import PROFILE, Profile
from raybatch.runners.sentence import SENTENCE
from raybatch.runners.sentence_profile import SENTENCE_PROFILE
from raybatch.scores import by_class
from raybatch.scores.bigrams import Bigrams, repetition
from raybatch.scores.by_class import ClassGaussians
from raybatch.scores.class_ridge import ClassRidge
from raybatch.scores.density import Density, FitOptions
from raybatch.scores.device import Array, beside, to_host
from raybatch.scores.mahalanobis import md
from raybatch.scores.neighbours import unit
from raybatch.scores.rows import Rows
from raybatch.scores.score import Fit
from raybatch.scores.statistics import Statistics
from raybatch.scores.topic import Neighbours
from raybatch.scores.windows import of_highest_passage

Arrays = Mapping[str, np.ndarray]
States = dict[str, Array]  # by signal, each [rows, width] in float64
PASSAGE = ".passage"  # after a signal's name: its value for the row's most unfamiliar passage
GAUSSIANS, TOPICS = ("ood_distance", "ood_style", "ood_ending"), ("ood_topic", "ood_meaning")
PROFILES = (PROFILE, CLASS_PROFILE, SENTENCE_PROFILE)  # the first that a job has is read
ON_DEVICE = (
    *("mean", "whitening"),
    *("centre", "projection", "points", "discounts"),
    *("class_means", "within", "total", "of_points"),
)
_LEAST_DISTANCE = 1e-6
_ON_HOST = np.empty(0, np.float64)


@dataclass(frozen=True)
class Signal:
    weight: float
    meaning: str
    given_length: bool = False  # judged against fit rows of the same length
    two_sided: bool = False
    # For a signal on which most short rows tie. Its spread among them would make any step huge.
    least_deviation: float = 0


SIGNALS = {
    "ood_distance": Signal(1, "input far from the fit rows"),
    "ood_style": Signal(1, "unusual style for its length", given_length=True),
    "ood_ending": Signal(1, "unusual punctuation or sentence form", given_length=True),
    "ood_order": Signal(1.5, "unfamiliar word order", given_length=True),
    "ood_vocabulary": Signal(1.5, "everyday words that the fit rows rarely use", given_length=True),
    "ood_topic": Signal(1, "no fit row is like it"),
    "ood_meaning": Signal(1, "no fit row of similar meaning"),
    "ood_class_distance": Signal(1, "far from every class of the classifier"),
    "ood_relative_distance": Signal(1, "between the classifier's classes"),
    "ood_confidence": Signal(1, "classifier unsure"),
    "ood_energy": Signal(1, "no class of the classifier fits"),
    "ood_repetition": Signal(0.5, "repeats its own words", given_length=True, least_deviation=0.05),
    "ood_perplexity": Signal(
        1.5, "too surprising or too predictable", given_length=True, two_sided=True
    ),
}
OF_A_CLASSIFIER = ("ood_class_distance", "ood_relative_distance", "ood_confidence", "ood_energy")


def learn(
    rows: Rows, options: FitOptions, *, semantic: bool, classes: IntArray | None, shrink: bool
) -> Fit:
    """Put the fit rows into the form that the signals compare a row with."""
    bigrams, notes = Bigrams.of(profile_of(rows).ids), {}
    arrays: dict[str, np.ndarray] = {"codes": bigrams.codes, "counts": bigrams.counts}
    states = states_of(rows)
    for name in (name for name in GAUSSIANS if name in states):
        statistics = Statistics.of(states[name], rows.keys, sample=False, seed=options.seed)
        density = md(statistics, options, shrink=shrink)
        arrays |= {f"{name}.mean": density.mean, f"{name}.whitening": density.whitening}
        notes[name] = density.notes
    for name in (name for name in TOPICS if name in states):
        is_semantic = semantic or name == "ood_meaning"
        arrays |= _named(name, Neighbours.of(states[name], semantic=is_semantic))
    if classes is not None:
        gaussians, ridge = by_class.learn(*class_features(rows), classes)
        arrays |= _named("class_distance", gaussians)
        arrays |= _named("class_ridge", ridge) if ridge else {}
    if CLASS_PROFILE in rows.results:
        arrays |= _named("classifier", _predicted_classes(rows.results[CLASS_PROFILE]))
    return Fit(arrays, notes["ood_distance"])


def _predicted_classes(profile: ClassProfile) -> ClassGaussians:
    """Fit a Gaussian to each predicted class. A rare one is left out, as it would show its rows."""
    classes = by_class.class_numbers(profile.logits.argmax(axis=1))
    has_class = classes != by_class.NO_CLASS
    chosen = has_class if has_class.any() else slice(None)
    return ClassGaussians.of(unit(beside(profile.mean[chosen], _ON_HOST)), classes[chosen])


def of_states_and_tokens(arrays: Arrays, states: States, ids: TextArray) -> dict[str, FloatArray]:
    """Compute the signals of the Gaussians and of the bigrams over each whole row."""
    values = {}
    for name in (name for name in GAUSSIANS if name in states):
        density = Density(arrays[f"{name}.mean"], arrays[f"{name}.whitening"])
        values[name] = np.log(density.distance(states[name]).clip(min=_LEAST_DISTANCE))
    bigrams = Bigrams(arrays["codes"], arrays["counts"])
    return values | {"ood_order": bigrams.disorder(ids), "ood_vocabulary": bigrams.shortfall(ids)}


def measure(arrays: Arrays, rows: Rows) -> dict[str, FloatArray]:
    """Compute each signal and any class terms, on scales where the fit rows are nearly normal."""
    states, ids = states_of(rows, arrays["ood_distance.mean"]), profile_of(rows).ids
    values = of_states_and_tokens(arrays, states, ids)
    bigrams = Bigrams(arrays["codes"], arrays["counts"])
    for name, of_ids in {
        "ood_order": bigrams.disorder,
        "ood_vocabulary": bigrams.shortfall,
    }.items():
        values[name + PASSAGE] = of_highest_passage(of_ids, ids, values[name])
    for name in (name for name in TOPICS if name in states):
        values[name] = stored(Neighbours, name, arrays).remoteness(states[name])
    if gaussians := stored(ClassGaussians, "class_distance", arrays):
        ridge = stored(ClassRidge, "class_ridge", arrays)
        values |= by_class.terms(gaussians, ridge, states[sharpest(rows)], ids)
    if CLASS_PROFILE in rows.results:  # Liu et al. (2020)
        logits = rows.results[CLASS_PROFILE].logits.astype(np.float64)
        values["ood_energy"] = -np.logaddexp.reduce(logits, axis=1)
    if gaussians := stored(ClassGaussians, "classifier", arrays):
        values |= _of_a_classifier(gaussians, rows)
    return values


def _of_a_classifier(gaussians: ClassGaussians, rows: Rows) -> dict[str, FloatArray]:
    profile = rows.results[CLASS_PROFILE]
    nearest, overall = map(to_host, gaussians.distances(unit(beside(profile.mean, gaussians.mean))))
    logits = np.sort(profile.logits.astype(np.float64), axis=1)
    values = {
        "ood_class_distance": np.log(nearest.clip(min=_LEAST_DISTANCE)),
        "ood_relative_distance": nearest - overall,
        "ood_confidence": np.logaddexp.reduce(logits[:, :-1], axis=1) - logits[:, -1],
        "ood_repetition": repetition(profile_of(rows).ids),
    }
    if predicted := rows.results.get(LANGUAGE):
        values["ood_perplexity"] = -predicted.log_probability / predicted.length
    return values


def profile_of(rows: Rows) -> Profile:
    source = next(name for name in PROFILES if name in rows.results)
    profile: Profile = rows.results[source]
    return profile


def states_of(rows: Rows, fitted: Array = _ON_HOST) -> States:
    """Give the vectors that each signal reads, on the device of the array `fitted`."""
    profile = profile_of(rows)
    if SENTENCE_PROFILE in rows.results:
        return dict.fromkeys(("ood_distance", "ood_topic"), beside(profile.mean, fitted))
    mean, end = beside(profile.mean, fitted), beside(profile.end, fitted)
    states = {"ood_distance": mean, "ood_style": unit(mean), "ood_ending": unit(end)}
    states["ood_topic"] = states["ood_style"]
    if SENTENCE in rows.results:
        states["ood_meaning"] = unit(beside(rows.results[SENTENCE].embedding, fitted))
    return states


def topic_states(rows: Rows, fitted: Array = _ON_HOST) -> Array:
    """Give only the vectors of the signal that `sharpest` names."""
    has_sentences = SENTENCE in rows.results
    vectors = rows.results[SENTENCE].embedding if has_sentences else profile_of(rows).mean
    return unit(beside(vectors, fitted))


def sharpest(rows: Rows) -> str:
    """Name the signal whose space shows topics best."""
    return "ood_meaning" if SENTENCE in rows.results else "ood_topic"


def class_features(rows: Rows) -> tuple[FloatArray, TextArray]:
    return topic_states(rows), profile_of(rows).ids


def stored(kind: Any, name: str, arrays: Arrays) -> Any:
    """Rebuild a dataclass from the arrays under its name, or give None if the fit lacks them."""
    keys = [f"{name}.{field.name}" for field in fields(kind)]
    return kind(*(arrays[key] for key in keys)) if keys[0] in arrays else None


def _named(name: str, fitted: Any) -> dict[str, np.ndarray]:
    return {f"{name}.{field}": values for field, values in vars(fitted).items()}
