"""`p_error` is the probability that an answer is wrong, as learnt from rated rows.

Each feature is mapped to a normal distribution by its rank among the rated rows. A kernel ridge
regression, with a linear and a Gaussian part, predicts their quality from those. A logistic
regression then turns that prediction and the model's own doubt into a probability. It learns from
predictions for rows that the ridge has not seen, and keeps the ridge only if that clearly adds to
the doubt.

The ridge is kept if its weight is two standard errors above zero. The model's doubt is the mean
log-probability, or a classifier's confidence. With no log-probabilities, `ungrounded` or
`disagreement` stands in.

Weighted ratings count by their weights. Those that are far above the others are trimmed, so that
one much repeated answer cannot bend the probabilities of all the rest.
"""

from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raybatch.errors import JobError
from raybatch.passes import FloatArray
from raybatch.scores.error_features import EVIDENCE, Features
from raybatch.scores.score import Fit
from raybatch.scores.statistics import draw_lots

Arrays = Mapping[str, np.ndarray]
Mask = NDArray[np.bool_]
Keys = NDArray[np.uint64]

FEWEST_ROWS = 50
FEWEST_OF_A_KIND = 10
FOLDS = 10
KNOTS = 101
LANDMARKS = 400  # the rated rows on which the Gaussian kernel is approximated
LINEAR_SHARE = 0.3  # against 1 for the Gaussian part
GAMMA = 0.25  # over the number of features
CLEAR_GAIN = 2.0  # in standard errors of the ridge's weight
MOST_WEIGHT = 2.0  # times the 95th percentile of the rated rows' weights
_KNOTS = "knots."
_SAMPLINGS = ("random", "feedback", None)  # a detector holds the place of its own


class Weighting(NamedTuple):
    """Of rated rows that have a `weight`."""

    weight: FloatArray  # [rows]
    answers: Keys  # [rows], their `answer_keys`, by which a report finds them in a dataset


def require_rated_rows(rows: int, commonest_error: str | None = None) -> None:
    if rows < FEWEST_ROWS:
        others = f"Most often, in the others: {commonest_error}. " if commonest_error else ""
        raise JobError(
            f"p_error needs at least {FEWEST_ROWS} rated rows that can be scored, with "
            f"{FEWEST_OF_A_KIND} right and {FEWEST_OF_A_KIND} wrong, and there are {rows}. "
            f"{others}Rate {FEWEST_ROWS - rows} more. A few hundred do much better."
        )


def is_enough(wrong: Mask) -> bool:
    """Whether these rated rows would do for a fit."""
    return len(wrong) >= FEWEST_ROWS and min(wrong.sum(), (~wrong).sum()) >= FEWEST_OF_A_KIND


def fit(
    found: Features,
    grade: FloatArray,
    wrong: Mask,
    keys: Keys,
    seed: int,
    sampling: str | None,
    reported: Mask | None = None,
    weighting: Weighting | None = None,
) -> Fit:
    """`grade` is each row's quality. Rows with one key have one text, and stay in one fold.

    The fit keeps the cross-validated predictions of the `reported` rows, by default of all.
    """
    _require_both_kinds(wrong)
    lots = draw_lots(keys, seed)
    # So that the file's own order changes nothing:
    order = np.lexsort((*(weighting or ()), *found.values(), grade, lots))
    found = {name: found[name][order] for name in sorted(found)}
    grade, wrong, lots = grade[order], wrong[order], lots[order]
    weight = trimmed(weighting.weight[order]) if weighting else np.ones(len(wrong))

    arrays = {_KNOTS + name: _knots(values) for name, values in found.items()}
    points, folds = _points(arrays, found), list(_folds(lots, wrong))
    target = _standardised(wrong) - _standardised(np.interp(grade, *_knots(grade)))
    arrays["landmarks"], arrays["weights"], unseen = _ridge(points, target, weight, folds, seed)
    both = np.column_stack([doubt(found), unseen])
    arrays["logistic"] = _logistic(both, wrong, weight)
    if not (arrays["logistic"][-1] or np.ptp(both[:, 0])):
        raise JobError(
            "p_error would be the same for every row: nothing that it reads tells the wrong rated "
            "answers from the right ones. Name the answers' `logprobs`, give a `model` that can "
            "score them, or rate more rows."
        )

    checked = np.empty(len(wrong))
    for fold in folds:
        logistic = _logistic(both[~fold], wrong[~fold], weight[~fold])
        checked[fold] = _probability(logistic, both[fold])
    text = np.unique(lots, return_inverse=True)[1]
    _, answer, copies = np.unique(
        [text, both[:, 0]], axis=1, return_inverse=True, return_counts=True
    )
    rated = {
        "p_error": checked,
        "wrong": wrong,
        "doubt": both[:, 0],
        "outside": _extremes(found, lots),
        "copies": copies[answer.ravel()],
    }
    if weighting:
        weighted = {"weight": weighting.weight, "answers": weighting.answers, "keys": keys}
        rated |= {name: values[order] for name, values in weighted.items()}
    if reported is not None:
        rated = {name: values[reported[order]] for name, values in rated.items()}
    rated["sampling"] = np.array(_SAMPLINGS.index(sampling))
    note = (
        "The rated rows show no clear gain from the other signals, so it is the model's own "
        "doubt, calibrated."
    )
    notes = () if arrays["logistic"][-1] else (note,)
    return Fit(arrays | {f"rated.{name}": values for name, values in rated.items()}, notes)


def trimmed(weight: FloatArray) -> FloatArray:
    """The weights as the fit takes them, with the mean of 1 that its penalties assume."""
    capped = np.minimum(weight, MOST_WEIGHT * np.quantile(weight, 0.95, method="lower"))
    return capped / capped.mean()


def reporting_both(fitted: Fit, other: Fit) -> Fit:
    """The first fit, with the reported rows of the other after its own."""
    names = [n for n, values in fitted.arrays.items() if n.startswith("rated.") and values.ndim]
    joined = {name: np.concatenate([fitted.arrays[name], other.arrays[name]]) for name in names}
    return Fit({**fitted.arrays, **joined}, fitted.notes)


def predict(arrays: Arrays, found: Features) -> FloatArray:
    points = _points(arrays, found)
    ridge = np.column_stack([points, _kernel(points, arrays["landmarks"])]) @ arrays["weights"][1:]
    both = np.column_stack([doubt(found), ridge + arrays["weights"][0]])
    return _probability(arrays["logistic"], both)


def is_outside(arrays: Arrays, found: Features) -> Mask:
    """Whether a row has a feature beyond all the rated rows'."""
    ranges = ((found[name], knots[0]) for name, knots in _fitted_knots(arrays).items())
    return np.any([(values < own[0]) | (values > own[-1]) for values, own in ranges], axis=0)


def evidence(arrays: Arrays) -> set[str]:
    """The kinds that it was fitted on."""
    return {name.partition(".")[0] for name in _fitted_knots(arrays)} & EVIDENCE.keys()


def sampling(arrays: Arrays) -> str | None:
    """The `rated.sampling` that it was fitted with. Version 0.1.0 took all ratings as random."""
    return _SAMPLINGS[int(arrays.get("rated.sampling", 0))]


def scores_read(arrays: Arrays) -> list[str]:
    return [n.removeprefix("scores.") for n in _fitted_knots(arrays) if n.startswith("scores.")]


def doubt(found: Features) -> FloatArray:
    """The first there is of the mean log-probability, a check's score and a class's confidence."""
    if "logprobs.mean" in found:
        return np.log(0.01 - found["logprobs.mean"])
    if "context.ungrounded" in found:
        return np.log(0.01 + found["context.ungrounded"])
    if "samples.disagreement" in found:
        return found["samples.disagreement"]
    return -found.get("classes.log_odds", np.zeros(len(found["text.characters"])))


def _require_both_kinds(wrong: Mask) -> None:
    require_rated_rows(len(wrong))
    for kind, count in (("wrong", wrong.sum()), ("right", (~wrong).sum())):
        if count < FEWEST_OF_A_KIND:
            raise JobError(
                f"p_error needs at least {FEWEST_OF_A_KIND} right and {FEWEST_OF_A_KIND} wrong "
                f"rated rows, and {count} of the {len(wrong):,} are {kind}. Rate rows until "
                f"{FEWEST_OF_A_KIND - count} more are {kind}, or check the rule under `rated`."
            )


def _knots(values: FloatArray) -> FloatArray:
    """[2, knots]: some of the values, and the normal score of each one's rank."""
    ordered = np.sort(_finite(values))
    knots = np.unique(np.quantile(ordered, np.linspace(0, 1, KNOTS), method="nearest"))
    ranks = (np.searchsorted(ordered, knots) + np.searchsorted(ordered, knots, "right") + 1) / 2
    return np.array([knots, [NormalDist().inv_cdf(rank / (len(ordered) + 1)) for rank in ranks]])


def _fitted_knots(arrays: Arrays) -> dict[str, FloatArray]:
    return {n.removeprefix(_KNOTS): arrays[n] for n in sorted(arrays) if n.startswith(_KNOTS)}


def _points(arrays: Arrays, found: Features) -> FloatArray:
    """[rows, features]. A value beyond the rated rows' counts as their most extreme."""
    columns = [np.interp(_finite(found[n]), *knots) for n, knots in _fitted_knots(arrays).items()]
    return np.column_stack(columns) / np.sqrt(len(columns))


def _kernel(points: FloatArray, landmarks: FloatArray) -> FloatArray:
    squares = np.square(points).sum(axis=1)[:, None] + np.square(landmarks).sum(axis=1)
    return np.exp(-GAMMA * (squares - 2 * points @ landmarks.T))


def _folds(lots: Keys, wrong: Mask) -> Iterator[Mask]:
    """Texts are dealt out in turn, those with a wrong answer first, so each fold has its share."""
    _, first, text = np.unique(lots, return_index=True, return_inverse=True)
    if len(first) < 2 * FOLDS:  # all but one request, answered many times
        first = text = np.arange(len(lots))
    place = np.argsort(np.argsort(~wrong[first], kind="stable"))[text]
    return (place % FOLDS == fold for fold in range(FOLDS))


def _ridge(
    points: FloatArray, target: FloatArray, weight: FloatArray, folds: list[Mask], seed: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Its landmarks, its weights, and each row's prediction by a fit that left its fold out.

    The weights are those of a constant, the features, and the kernel at each landmark.
    """
    from sklearn.kernel_approximation import Nystroem
    from sklearn.linear_model import Ridge, RidgeCV

    count, scale = min(LANDMARKS, len(points)), np.sqrt(LINEAR_SHARE)
    kernel = Nystroem(gamma=GAMMA, n_components=count, random_state=seed).fit(points)
    lifted = np.column_stack([scale * points, kernel.transform(points)])
    whole, unseen = (
        RidgeCV(2.0 ** np.arange(-1, 7)).fit(lifted, target, weight),
        np.empty(len(target)),
    )
    for fold in folds:
        others = Ridge(whole.alpha_).fit(lifted[~fold], target[~fold], weight[~fold])
        unseen[fold] = others.predict(lifted[fold])
    linear, gaussian = np.split(whole.coef_, [points.shape[1]])
    weights = [[whole.intercept_], scale * linear, kernel.normalization_.T @ gaussian]
    return kernel.components_, np.concatenate(weights), unseen


def _logistic(both: FloatArray, wrong: Mask, weight: FloatArray) -> FloatArray:
    """A constant, and the coefficients of the doubt and of the ridge."""
    coefficients = _logistic_on(both, wrong, weight, [0, 1])
    p = _probability(coefficients, both)
    design = np.column_stack([np.ones(len(both)), both])
    variance = np.linalg.pinv(design.T * (weight * p * (1 - p)) @ design)[-1, -1]
    error = np.sqrt(variance * (weight @ weight) / weight.sum())  # unequal weights tell less
    is_clear = coefficients[-1] > CLEAR_GAIN * error
    return coefficients if is_clear else _logistic_on(both, wrong, weight, [0])


def _logistic_on(
    both: FloatArray, wrong: Mask, weight: FloatArray, columns: list[int]
) -> FloatArray:
    from sklearn.linear_model import LogisticRegression

    coefficients, chosen = np.zeros(3), both[:, columns]
    if wrong.all() or not wrong.any():  # one text has all the answers of a kind
        return np.array([np.log((wrong.sum() + 1) / ((~wrong).sum() + 1)), 0, 0])
    mean, scale = chosen.mean(axis=0), np.maximum(chosen.std(axis=0), 1e-6)
    fitted = LogisticRegression(tol=1e-8).fit((chosen - mean) / scale, wrong, weight)
    coefficients[np.add(columns, 1)] = slopes = fitted.coef_[0] / scale
    coefficients[0] = fitted.intercept_[0] - slopes @ mean
    return coefficients


def _probability(coefficients: FloatArray, both: FloatArray) -> FloatArray:
    return np.exp(-np.logaddexp(0, -coefficients[0] - both @ coefficients[1:]))


def _extremes(found: Features, lots: Keys) -> Mask:
    """The rated rows that lie beyond all other texts: as large a share of new rows will."""
    ends = [values == end for values in found.values() for end in (values.min(), values.max())]
    return np.any([is_end & (len(np.unique(lots[is_end])) == 1) for is_end in ends], axis=0)


def _standardised(values: np.ndarray) -> FloatArray:
    return (values - values.mean()) / values.std()


def _finite(values: np.ndarray) -> FloatArray:
    return np.nan_to_num(values.astype(float), posinf=1e300, neginf=-1e300)
