"""`ungrounded`: how much an answer says that its `context` does not support.

Each sentence of the answer is a claim. Its evidence is the three sentences of the context, or facts
of its JSON, that together cover most of its words, wherever they stand. The log-odds that a claim
is unsupported are a weighted sum of signs that need no model:

- its words, numbers and names that the context lacks, and the share of its word pairs that the
  context lacks;
- whether it speaks of something that a fact such as `"valet": false` denies or leaves unknown;
- whether it is an aside, which leads into a list or says what the passages do not tell.

`nli_model` then judges the most doubtful claims against their evidence, as in SummaC (Laban et al.,
2022), and moves their log-odds by its own. A sentence that is copied from the context counts as
supported. The weights were fitted once, on the development rows of RAGTruth and BEGIN, so a claim's
probability is only a guide elsewhere. `p_error` learns from your own ratings.
"""

from collections.abc import Iterator

import numpy as np

from raybatch.claims.claims import doubt
from raybatch.claims.facts import readable
from raybatch.passes import FloatArray
from raybatch.runners.grounding import GROUNDING, Grounding, evidence_of
from raybatch.scores.score import formula

MODEL_WEIGHT = 0.3
NEUTRAL_LOG_ODDS = 1.5  # the model's that change nothing; it fails to entail many true sentences
SUREST = 1e-3  # no probability of the model's counts as nearer to 0 or 1
LEAST_LISTED = 0.03  # the probability from which a claim is among the `unsupported`


def model_log_odds(claims: np.ndarray) -> FloatArray:
    """Against entailment, above the neutral ones. 0 for a claim that it did not judge."""
    entailment = np.clip(claims["entailment"].astype(float), SUREST, 1 - SUREST)
    return np.nan_to_num(np.log((1 - entailment) / entailment) - NEUTRAL_LOG_ODDS)


def log_odds(claims: np.ndarray) -> FloatArray:
    """That each of a row's claims is unsupported."""
    return doubt(claims["signs"]) + MODEL_WEIGHT * model_log_odds(claims)


def ungrounded(grounding: Grounding) -> FloatArray:
    """−Σ_i log(1 − p_i), where p_i is the probability that claim i is unsupported."""
    return np.array([np.logaddexp(0, log_odds(claims)).sum() for claims in grounding.by_row()])


def unsupported_spans(claims: np.ndarray) -> list[dict[str, float]]:
    return [
        {"start": int(claim["span"][0]), "end": int(claim["span"][1]), "score": probability}
        for claim, probability in _least_supported(claims)
    ]


def best_evidence(claims: np.ndarray, passages: list[str]) -> list[str]:
    """For each of the `unsupported_spans`."""
    context = readable(passages)
    return [evidence_of(claim, context) for claim, _ in _least_supported(claims)]


def _least_supported(claims: np.ndarray) -> Iterator[tuple[np.void, float]]:
    probabilities = 1 / (1 + np.exp(-log_odds(claims)))
    order = np.argsort(-probabilities, kind="stable")
    return ((claims[n], float(probabilities[n])) for n in order if probabilities[n] >= LEAST_LISTED)


SCORES = (formula("ungrounded", GROUNDING, ungrounded, "answer not supported by its context"),)
