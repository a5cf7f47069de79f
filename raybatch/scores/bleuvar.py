"""`bleuvar`: how much the output changes under dropout (Xiao et al., 2020).

BLEU's tokeniser splits at spaces and punctuation, so the score is coarse for Chinese or Japanese.
It compares generated answers, and is refused for logged ones.
"""

from collections import Counter
from itertools import permutations

import numpy as np

from raybatch.passes import FloatArray, TextArray
from raybatch.runners.samples import SAMPLES, Samples
from raybatch.scores.score import formula


def bleuvar(samples: Samples) -> FloatArray:
    """Σ over ordered pairs of outputs of (1 − BLEU(y_i, y_j))², with sentence BLEU in 0..1."""
    from sacrebleu import BLEU

    bleu = BLEU(effective_order=True)  # or an output of under four words would match nothing

    def variance(outputs: TextArray) -> float:
        # Equal outputs add nothing, even empty ones, to which BLEU gives 0.
        times = Counter(output.strip() for output in outputs)
        return sum(
            times[one] * times[other] * (1 - bleu.sentence_score(one, [other]).score / 100) ** 2
            for one, other in permutations(times, 2)
        )

    return np.array([variance(outputs) for outputs in samples.outputs], dtype=np.float64)


SCORES = (formula("bleuvar", SAMPLES, bleuvar, "output changes under dropout"),)
