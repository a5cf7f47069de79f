"""From logits to a few candidates and their statistics.

This is all the work that is as wide as the vocabulary. It goes a few rows at a time, so that on a
CPU its temporaries stay in the cache, and nothing that wide outlives the step.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from raybatch.decoding.penalties import Penalties
from raybatch.decoding.search import Candidates
from raybatch.decoding.settings import Settings
from raybatch.models import kernels
from raybatch.models.device import kind_of

# The columns of `Candidates.statistics`. Each of the ensemble's pairs has one column for each
# weighting of the members: equal, and by the probability that each gave the prefix.
LOG_PROBABILITY = 0
ENTROPY = 1
MODEL_STATISTICS = 2
TOTAL_UNCERTAINTY, DATA_UNCERTAINTY, PAIRWISE_DIVERGENCE = slice(1, 3), slice(3, 5), slice(5, 7)
MEMBER_LOG_PROBABILITY = slice(7, None)

_CHUNK_VALUES = {"cpu": 1 << 18, "gpu": 1 << 26}


class Reducer:
    def __init__(self, settings: Settings, start: int, device: torch.device) -> None:
        """`start` is how many tokens of a prefix were given, as in `Paths`."""
        self._settings = settings
        self._penalties = Penalties(settings, start, device)
        self._chunk_values = _CHUNK_VALUES[kind_of(device)]

    def of_model(self, logits: Tensor, prefixes: Tensor) -> Candidates:
        """`logits` [rows, vocabulary] follow the tokens `prefixes` [rows, steps]."""
        count = min(self._settings.candidates, logits.shape[1])
        if (
            self._takes_the_likeliest()
            and count <= kernels.MOST_WANTED
            and kernels.can_take(logits)
        ):
            log_p, token, entropy = kernels.likeliest(logits, count)
            return Candidates(log_p, token, _with_entropy(log_p, entropy))
        chunks = self._chunks(*logits.shape)
        return _concatenate(self._of_model(logits[rows], prefixes[rows]) for rows in chunks)

    def of_members(self, logits: Sequence[Tensor], prefixes: Tensor, sums: Tensor) -> Candidates:
        """The same for several members; `sums` are the statistics of the prefixes."""
        by_prefix = sums[:, MEMBER_LOG_PROBABILITY].softmax(-1).float()
        weights = torch.stack([torch.full_like(by_prefix, 1 / len(logits)), by_prefix], dim=1)
        held = 1 if kernels.can_take(logits[0]) else len(logits)  # distributions, for each row
        return _concatenate(
            self._of_members([own[rows] for own in logits], prefixes[rows], weights[rows])
            for rows in self._chunks(len(prefixes), held * logits[0].shape[1])
        )

    def _of_model(self, logits: Tensor, prefixes: Tensor) -> Candidates:
        log_p, entropy = _distribution(logits)
        # Greedy `generate` penalises the logits, and its beam search the log-probabilities.
        greedy = self._settings.num_beams == 1
        score, token = self._choose(logits.float() if greedy else log_p, prefixes)
        return Candidates(score, token, _with_entropy(log_p.gather(1, token), entropy))

    def _of_members(self, logits: list[Tensor], prefixes: Tensor, weights: Tensor) -> Candidates:
        normalisers, log_mean, entropies = mix(logits, weights)
        score, token = self._choose(log_mean, prefixes)
        members = torch.stack([own.gather(1, token) for own in logits], -1) - normalisers[:, None]
        together = members.logsumexp(-1, keepdim=True) - math.log(len(logits))
        total, data, cross = entropies.unbind(1)
        # Σ_ij w_i w_j KL(p_i ‖ p_j) = -(Σ_i w_i p_i) · (Σ_j w_j log p_j) - Σ_i w_i H(p_i)
        of_step = torch.cat([total, data, cross - data], -1)[:, None].expand(*token.shape, -1)
        return Candidates(score, token, torch.cat([together, of_step, members], -1))

    def _takes_the_likeliest(self) -> bool:
        return not self._penalties

    def _choose(self, scores: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._penalties.apply(prefixes, scores)
        return scores.topk(min(self._settings.candidates, scores.shape[1]))

    def _chunks(self, rows: int, values_a_row: int) -> Iterator[slice]:
        size = math.ceil(self._chunk_values / values_a_row)
        return (slice(start, start + size) for start in range(0, rows, size))


class GivenTokens(Reducer):
    """For teacher forcing. In the place of a row's prefix it takes its next token, [rows, 1]."""

    def _choose(self, scores: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        return scores.gather(1, prefixes), prefixes

    def _takes_the_likeliest(self) -> bool:
        return False


def mix(logits: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The members' distributions p_i, mixed by `weights` [rows, 2 weightings, members].

    Returns what each member's logits exceed its log-probabilities by, [rows, members]; the
    logarithm of the first mixture, [rows, vocabulary]; and three entropies of each mixture,
    [rows, 3, 2]: H(Σ w_i p_i), Σ w_i H(p_i) and -(Σ w_i p_i) · (Σ w_j log p_j).
    """
    if kernels.can_take(logits[0]):
        return kernels.mix(logits, weights)
    stacked = torch.stack(list(logits), 1)
    log_p = stacked.log_softmax(-1, dtype=torch.float32)
    p = log_p.exp()
    mean = weights @ p
    log_mean = mean.clamp(min=torch.finfo(mean.dtype).tiny).log_()
    pairs = (mean, log_mean), (weights, p.mul_(log_p).sum(-1)[:, None]), (mean, weights @ log_p)
    entropies = -torch.stack([torch.linalg.vecdot(*pair) for pair in pairs], 1)
    return stacked.amax(-1) - log_p.amax(-1), log_mean[:, 0], entropies


def _distribution(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Log-probabilities in float32, and each row's entropy."""
    if kernels.can_take(logits):
        best, token, entropy = kernels.likeliest(logits, 1)
        return (logits.float() - logits.gather(1, token)).add_(best), entropy
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    return log_p, -log_p.exp().mul_(log_p).sum(-1)


def _with_entropy(log_p: Tensor, entropy: Tensor) -> Tensor:
    return torch.stack([log_p, entropy[:, None].expand_as(log_p)], -1)


def _concatenate(chunks: Iterable[Candidates]) -> Candidates:
    fields = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
    return Candidates(*(torch.cat(field) for field in fields))
