"""Six of Meta-Crafting's features (Koo et al., 2024) need no fit. Each is a score too.

ŷ is the seeds' mean prediction at the last epoch, and H is the entropy. `class_msp` and the five
dropout samples use the first seed's last epoch. The other class features need the folder of
`raybatch train --kind classifier`.
"""

import numpy as np

from raybatch.passes import FloatArray, IntArray
from raybatch.runners.class_dropout import CLASS_DROPOUT, ClassSamples
from raybatch.runners.classes import CLASSES, Classes
from raybatch.runners.epochs import EPOCHS, Epochs
from raybatch.runners.language import LANGUAGE, Predicted
from raybatch.scores.score import formula


def predicted_class(epochs: Epochs) -> IntArray:
    """ŷ, the seeds' mean prediction at the last epoch."""
    return np.exp(epochs.log_probability[:, :, -1], dtype=np.float64).mean(axis=1).argmax(axis=-1)


def meta_confidence(epochs: Epochs) -> FloatArray:
    """1 − the mean over epochs of p(ŷ), p being the seeds' mean."""
    return doubt(epochs).mean(axis=-1)


def meta_variability(epochs: Epochs) -> FloatArray:
    """The standard deviation over epochs of p(ŷ)."""
    return doubt(epochs).std(axis=-1)


def meta_bald(epochs: Epochs) -> FloatArray:
    """H(mean p) − mean H(p) over the seeds, at the last epoch."""
    return _bald(epochs.log_probability[:, :, -1])


def meta_mc_bald(samples: ClassSamples) -> FloatArray:
    """H(mean p) − mean H(p) over the dropout samples."""
    return _bald(samples.log_probability)


def class_msp(classes: Classes) -> FloatArray:
    """1 − the largest class probability."""
    return -np.expm1(classes.log_probability.max(axis=-1), dtype=np.float64)


def ppl(predicted: Predicted) -> FloatArray:
    """Perplexity, exp(−log P(x) / L)."""
    return np.exp(-predicted.log_probability / predicted.length, dtype=np.float64)


def doubt(epochs: Epochs, classes: IntArray | None = None) -> FloatArray:
    """1 − p(class) or 1 − p(ŷ), [rows, epochs]. expm1 keeps confident rows from being tied."""
    chosen = (predicted_class(epochs) if classes is None else classes)[:, None, None, None]
    log_probability = np.take_along_axis(epochs.log_probability, chosen, axis=-1)[..., 0]
    return -np.expm1(log_probability, dtype=np.float64).mean(axis=1)


def _bald(log_probability: FloatArray) -> FloatArray:
    """From [rows, members, classes], as the mean of KL(p ‖ mean p), which is the same."""
    log_p = log_probability.astype(np.float64)
    log_mean = np.logaddexp.reduce(log_p, axis=1, keepdims=True) - np.log(log_p.shape[1])
    divergence = (np.exp(log_p) * (log_p - log_mean)).sum(axis=-1).mean(axis=-1)
    return np.maximum(divergence, 0)  # where the members agree, rounding can take it below 0


SCORES = (
    formula("meta_confidence", EPOCHS, meta_confidence, "class in doubt throughout training"),
    formula("meta_variability", EPOCHS, meta_variability, "class wavered during training"),
    formula("meta_bald", EPOCHS, meta_bald, "seeds disagree on the class"),
    formula("meta_mc_bald", CLASS_DROPOUT, meta_mc_bald, "class changes under dropout"),
    formula("class_msp", CLASSES, class_msp, "classifier unsure"),
    formula("ppl", LANGUAGE, ppl, "surprising to the language model"),
)
