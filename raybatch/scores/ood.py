"""`ood` is the default score. It joins several signals from one pass over the input.

Each signal is standardised by its values on fit rows that it was not fitted on, which gives z_k.
They are then joined by a soft maximum, so that several weak signs count and so does one strong:

    T · log(Σ_k w_k exp(z_k / T) / Σ_k w_k)

With a sentence encoder or the fit rows' classes, one signal sees new topics that the others cannot,
and their noise would hide it. That signal, the *leader*, then stays out of the sum. `ood` is a
second soft maximum, with a lower T, of the leader and of the standardised sum.

T is 2, and w_k is 1.5 for `ood_order` and `ood_vocabulary` and 1 for the others. With a leader, T
is 0.5 in the last step. The leader is `ood_meaning` if there is one, and otherwise `ood_topic`. Its
weight against the others' 1 is 2 for a model that is itself a sentence encoder, or 0.5 for a
`sentence_encoder` beside the model. Classes that prove to be topics multiply it by up to 2.5. A job
with a classifier has more signals, and joins them in another way, which is given below.

The fit takes a seeded sample of at most 32,768 distinct rows, and needs 3. About 2,000 of them are
each scored by a fit that leaves them out, which gives the signals' scales. With a classifier and no
`model`, the classifier's last hidden states are read. If no model gives hidden states, as a served
one does not, `ood` reads the unit vectors of `sentence_encoder`, and has no `ood_style` or
`ood_ending`. `pooling` has no effect.

The score is raybatch's own. It takes neighbours from Sun et al. (2022) and energy from Liu et al.
(2020). Whitening a sentence encoder's space hurts, k-means clusters add next to nothing, and
weights that are learnt from left-out classes fail with two or three classes, so it uses none of
those.
"""

from collections.abc import Mapping
from dataclasses import astuple, replace

import numpy as np

from raybatch.errors import JobError
from raybatch.passes import FloatArray, IntArray, Pass
from raybatch.runners.class_profile import CLASS_PROFILE
from raybatch.runners.language import LANGUAGE
from raybatch.runners.profile import PROFILE
from raybatch.runners.sentence import SENTENCE
from raybatch.runners.sentence_profile import SENTENCE_PROFILE
from raybatch.scores import by_class, ood_classifier
from raybatch.scores import ood_signals as signals
from raybatch.scores.density import ROWS_A_DIMENSION, FitOptions
from raybatch.scores.device import as_type, to_host
from raybatch.scores.ood_signals import PASSAGE, SIGNALS, Arrays, profile_of, sharpest
from raybatch.scores.rows import Rows
from raybatch.scores.scale import LEAST_DEVIATION, Scale
from raybatch.scores.score import Columns, Fit, Score
from raybatch.scores.topic import Neighbours, is_semantic

TEMPERATURE = 2.0
LEADING_TEMPERATURE = 0.5
# The leader's weight, against 1 for the others. Those of a second model see what it cannot.
LEADER, LEADER_OF_A_SECOND_MODEL = 2, 0.5
CLASSES_BOOST = 2.5  # multiplies it, if the classes are wholly reliable
MOST_CLASSES_OF_NO_TOPIC = 5  # such as a review's stars
FOLDS = 5
SCALE_ROWS = 2000  # enough to standardise on, so a large fit needs fewer folds
FEWEST_ROWS = 3  # so that every fold leaves two to fit on
MOST_ROWS = 32_768
SCORED_BY_ARRAYS = (2, 3, 4)  # the versions whose saved arrays tell `compute` all that it needs
_ENCODERS = {PROFILE, SENTENCE}
_NO_CLASSES: tuple[IntArray, float, tuple[str, ...]] = (np.empty(0, int), 0, ())


def fit(rows: Rows, options: FitOptions) -> Fit:
    count = len(rows.keys)
    if count < FEWEST_ROWS:
        raise JobError(
            f"`fit` has fewer than {FEWEST_ROWS} different usable texts. "
            "Give it more in-domain rows."
        )
    # The rows come in the order of their lots, so consecutive ones make a random fold.
    folds = np.array_split(np.arange(count), max(min(FOLDS, count), count // SCALE_ROWS))
    folds = [fold for fold in folds if fold[0] < SCALE_ROWS]
    # If one fit is shrunk, all must be, or the folds would give the scale of another estimator.
    shrink = count - len(folds[0]) < ROWS_A_DIMENSION * profile_of(rows).mean.shape[1]
    semantic = SENTENCE_PROFILE in rows.results or is_semantic(profile_of(rows))
    # Classes that are left out of the fit are still known to a classifier that was trained on them.
    is_classifier_alone = CLASS_PROFILE in rows.results and not rows.results.keys() & _ENCODERS
    classes, reliability, class_notes = _NO_CLASSES if is_classifier_alone else _classes(rows)

    def learn(places: np.ndarray) -> Fit:
        own = classes[places] if reliability else None
        chosen = rows.take(places)
        return signals.learn(chosen, options, semantic=semantic, classes=own, shrink=shrink)

    everyone = np.arange(count)
    unseen = [signals.measure(learn(np.delete(everyone, f)).arrays, rows.take(f)) for f in folds]
    values = {name: np.concatenate([fold[name] for fold in unseen]) for name in unseen[0]}
    whole, lengths = learn(everyone), log_lengths(rows)[: folds[-1][-1] + 1]
    arrays, leader = dict(whole.arrays), sharpest(rows)
    for term in by_class.WEIGHTS.keys() & values.keys():
        ratio = values[leader].std() / max(values[term].std(), LEAST_DEVIATION)
        arrays[f"{term}.weight"] = np.array(by_class.WEIGHTS[term] * reliability * ratio)
    for name, of_signal in _with_classes(arrays, values, leader).items():
        signal = SIGNALS[name.removesuffix(PASSAGE)]
        scale = Scale.of(of_signal, lengths, given_length=signal.given_length)
        scale = replace(scale, deviation=max(scale.deviation, signal.least_deviation))
        arrays[f"{name}.scale"] = np.array(astuple(scale))
    arrays["keys"] = rows.keys  # of its points, by which `forget` finds them
    arrays["semantic"] = np.array(semantic or SENTENCE in rows.results)
    if CLASS_PROFILE in rows.results:
        parts = _standardised(arrays, values, lengths, leader)
        neighbours = leader if arrays["semantic"] and not is_classifier_alone else None
        has_many = rows.results[CLASS_PROFILE].logits.shape[1] > MOST_CLASSES_OF_NO_TOPIC
        are_topics = has_many or reliability >= 0.5
        arrays |= ood_classifier.learn(
            parts, lengths, neighbours, CLASSES_BOOST**reliability, classes_are_topics=are_topics
        )
    elif arrays["semantic"] or reliability:
        others = _joined(_standardised(arrays, values, lengths, leader), without=leader)
        arrays["others.scale"] = np.array(astuple(Scale.of(others, lengths, given_length=False)))
        weight = LEADER_OF_A_SECOND_MODEL if SENTENCE in rows.results else LEADER
        arrays["leader.weight"] = np.array(weight * CLASSES_BOOST**reliability)
    edit_notes = [ood_classifier.EDITS_NOTE] if "edits.scale" in arrays else []
    return Fit(arrays, (*whole.notes, *class_notes, *edit_notes))


def compute(fitted: Fit, rows: Rows) -> Columns:
    arrays, lengths, leader = fitted.arrays, log_lengths(rows), sharpest(rows)
    parts = _standardised(arrays, signals.measure(arrays, rows), lengths, leader)
    if "sum.scale" in arrays:
        return ood_classifier.join(arrays, parts, lengths)
    if "others.scale" not in arrays:
        return {"ood": _joined(parts)} | parts
    others = Scale(*arrays["others.scale"]).standardise(_joined(parts, without=leader), lengths)
    both = {"others": others, "leader": parts[leader]}
    weights = {"others": 1, "leader": arrays["leader.weight"].item()}
    return {"ood": soft_maximum(both, weights, LEADING_TEMPERATURE)} | parts


def compute_independent(fitted: Fit, rows: Rows) -> Columns:
    names = _parts(PROFILE) if PROFILE in rows.results else _WITHOUT_STATES
    parts = {name: rows.scores[name] for name in names if name in rows.scores}
    return {INDEPENDENT.name: ood_classifier.join_independent(fitted.arrays, parts)}


def topic_vectors(fitted: Fit, rows: Rows) -> FloatArray:
    """[rows, width], unit vectors in float32. Rows on one topic have a high cosine."""
    arrays, name = fitted.arrays, sharpest(rows)
    if arrays["semantic"]:
        return signals.topic_states(rows).astype(np.float32)
    space = signals.stored(Neighbours, name, arrays)
    return to_host(as_type(space.project(signals.topic_states(rows, space.centre)), "float32"))


def soft_maximum(values: Columns, weights: Mapping[str, float], temperature: float) -> FloatArray:
    total = sum(weights[name] for name in values)
    terms = [found / temperature + np.log(weights[name] / total) for name, found in values.items()]
    return temperature * np.logaddexp.reduce(terms)


def _classes(rows: Rows) -> tuple[IntArray, float, tuple[str, ...]]:
    """Each row's class, how far to rely on the classes, and what the report should say of them."""
    if rows.labels is not None and any(label is not None for label in rows.labels):
        kind, labels = "classes", rows.labels
    elif CLASS_PROFILE in rows.results:
        kind, labels = "predicted classes", rows.results[CLASS_PROFILE].logits.argmax(axis=1)
    else:
        return _NO_CLASSES
    classes = by_class.class_numbers(labels)
    known = classes[classes != by_class.NO_CLASS]
    count, share = len(set(known)), len(known) / len(classes)
    if count < 3 or share < 0.9:
        note = (
            f"The fit rows' {kind} are not used in `{sharpest(rows)}`. That takes 3 or more of "
            f"at least {by_class.FEWEST_ROWS} rows each, which hold 90% of the rows; there are "
            f"{count:,}, which hold {share:.0%}."
        )
        return classes, 0, (note,)
    auroc = by_class.unseen_class_auroc(*signals.class_features(rows), classes)
    reliability = by_class.reliability(auroc)
    note = (
        f"With some of the fit rows' {count:,} {kind} left out in turn, the others find them "
        f"with an AUROC of {auroc:.2f}, so classes have {reliability:.0%} of their full weight."
    )
    return classes, reliability, (note,)


def _with_classes(arrays: Arrays, values: Columns, leader: str) -> Columns:
    """The classes' terms are part of the leading signal."""
    values = dict(values)
    for term in by_class.WEIGHTS:
        if term in values:
            values[leader] = values[leader] + arrays[f"{term}.weight"] * values.pop(term)
    return values


def _standardised(arrays: Arrays, values: Columns, lengths: FloatArray, leader: str) -> Columns:
    parts: Columns = {}
    for name, signal in _with_classes(arrays, values, leader).items():
        if f"{name}.scale" not in arrays:  # the signal is newer than the fit
            continue
        z = Scale(*arrays[f"{name}.scale"]).standardise(signal, lengths)
        # A row's mean hides a short foreign passage, and a passage is too noisy for a faint shift.
        part = name.removesuffix(PASSAGE)
        parts[part] = np.maximum(z, parts.get(part, z))
    return parts


def _joined(parts: Columns, without: str | None = None) -> FloatArray:
    weights = {name: signal.weight for name, signal in SIGNALS.items()}
    return soft_maximum({n: z for n, z in parts.items() if n != without}, weights, TEMPERATURE)


def log_lengths(rows: Rows) -> FloatArray:
    return np.log(profile_of(rows).n_tokens)


def as_saved(score: Score, version: int, arrays: Arrays) -> Score:
    """The score of a saved detector, with only the classifier's signals that it was fitted on."""
    lacked = {name for name in _CLASSIFIER_PARTS if f"{name}.scale" not in arrays}
    parts = {name: part for name, part in score.parts.items() if name not in lacked}
    return replace(score, version=version, parts=parts)


def _with_a_classifier(source: Pass) -> Score:
    return replace(OF_A_MODEL, needs=(source,), parts=_parts(source) | _CLASSIFIER_PARTS)


def _parts(source: Pass) -> dict[str, tuple[Pass, str]]:
    names = [name for name in SIGNALS if name not in _CLASSIFIER_PARTS]
    if source == SENTENCE_PROFILE:
        names = [name for name in names if name not in ("ood_style", "ood_ending", "ood_meaning")]
    return {n: (SENTENCE if n == "ood_meaning" else source, SIGNALS[n].meaning) for n in names}


_CLASSIFIER_PARTS = {
    name: (CLASS_PROFILE, SIGNALS[name].meaning)
    for name in (*signals.OF_A_CLASSIFIER, "ood_repetition")
} | {"ood_perplexity": (LANGUAGE, SIGNALS["ood_perplexity"].meaning)}
# Those that a job has only if it names the model of their pass.
OPTIONAL_PARTS = {"ood_meaning": SENTENCE} | {n: part[0] for n, part in _CLASSIFIER_PARTS.items()}
OF_A_MODEL = Score(
    "ood",
    needs=(PROFILE,),
    meaning="unlike the fit rows, all signals together",
    version=4,
    most_rows=MOST_ROWS,
    fit=fit,
    compute=compute,
    topic_vectors=topic_vectors,
    on_device=signals.ON_DEVICE,
    labels="if named",
    parts=_parts(PROFILE),
)
_OF_A_SENTENCE_ENCODER = replace(
    OF_A_MODEL, needs=(SENTENCE_PROFILE,), parts=_parts(SENTENCE_PROFILE)
)
# The signals of a lone classifier's job that read none of its states or logits.
_WITHOUT_STATES = ("ood_order", "ood_vocabulary", "ood_meaning")
INDEPENDENT = Score(
    "ood_independent",
    needs=(CLASS_PROFILE,),
    meaning="unlike the fit rows, by all signals but the classifier's",
    compute=compute_independent,
    parts={name: _parts(CLASS_PROFILE)[name] for name in _WITHOUT_STATES},
    made_from="ood",
    ignores_classifier=True,
)
SCORES = (
    replace(
        OF_A_MODEL,
        with_a_classifier=_with_a_classifier(PROFILE),
        of_a_classifier=_with_a_classifier(CLASS_PROFILE),
        of_a_sentence_encoder=_OF_A_SENTENCE_ENCODER,
    ),
    replace(INDEPENDENT, with_a_classifier=replace(INDEPENDENT, parts=_parts(PROFILE))),
)
