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

# The columns of `Candidates.statistics`. Each of the ensemble's pairs has one column for each
# weighting of the members: equal, and by the probability that each gave the prefix.
LOG_PROBABILITY = 0
ENTROPY = 1
MODEL_STATISTICS = 2
TOTAL_UNCERTAINTY, DATA_UNCERTAINTY, PAIRWISE_DIVERGENCE = slice(1, 3), slice(3, 5), slice(5, 7)
MEMBER_LOG_PROBABILITY = slice(7, None)

_CHUNK_VALUES = {"cpu": 1 << 18, "cuda": 1 << 26}
_BLOCK = 64


class Reducer:
    def __init__(self, settings: Settings, start: int, device: torch.device) -> None:
        """`start` is how many tokens of a prefix were given, as in `Paths`."""
        self._settings = settings
        self._penalties = Penalties(settings, start, device)
        self._chunk_values = _CHUNK_VALUES[device.type]

    def of_model(self, logits: Tensor, prefixes: Tensor) -> Candidates:
        """`logits` [rows, vocabulary] follow the tokens `prefixes` [rows, steps]."""
        chunks = self._chunks(*logits.shape)
        return _concatenate(self._of_model(logits[rows], prefixes[rows]) for rows in chunks)

    def of_members(self, logits: Sequence[Tensor], prefixes: Tensor, sums: Tensor) -> Candidates:
        """The same for several members; `sums` are the statistics of the prefixes."""
        by_prefix = sums[:, MEMBER_LOG_PROBABILITY].softmax(-1).float()
        weights = torch.stack([torch.full_like(by_prefix, 1 / len(logits)), by_prefix], dim=1)
        return _concatenate(
            self._of_members(
                torch.stack([x[rows] for x in logits], 1), prefixes[rows], weights[rows]
            )
            for rows in self._chunks(len(prefixes), len(logits) * logits[0].shape[1])
        )

    def _of_model(self, logits: Tensor, prefixes: Tensor) -> Candidates:
        p, log_p = _softmax(logits)
        entropy = -p.mul_(log_p).sum(-1)
        # Greedy `generate` penalises the logits, and its beam search the log-probabilities.
        greedy = self._settings.num_beams == 1
        score, token = self._choose(logits.float() if greedy else log_p, prefixes)
        statistics = torch.stack([log_p.gather(1, token), entropy[:, None].expand_as(score)], -1)
        return Candidates(score, token, statistics)

    def _of_members(self, logits: Tensor, prefixes: Tensor, weights: Tensor) -> Candidates:
        """`logits` are [rows, members, vocabulary], and `weights` [rows, weightings, members]."""
        p, log_p = _softmax(logits)
        mean = weights @ p
        log_mean = mean.clamp(min=torch.finfo(mean.dtype).tiny).log_()
        total = -torch.linalg.vecdot(mean, log_mean)
        data = -torch.linalg.vecdot(weights, p.mul_(log_p).sum(-1)[:, None])
        # Σ_ij w_i w_j KL(p_i ‖ p_j) = -Σ_i w_i H(p_i) - (Σ_i w_i p_i) · (Σ_j w_j log p_j)
        pairwise = -data - torch.linalg.vecdot(mean, weights @ log_p)

        score, token = self._choose(log_mean[:, 0], prefixes)
        members = log_p.take_along_dim(token[:, None], dim=-1).mT
        together = members.logsumexp(-1, keepdim=True) - math.log(members.shape[-1])
        of_step = torch.cat([total, data, pairwise], -1)[:, None].expand(*token.shape, -1)
        return Candidates(score, token, torch.cat([together, of_step, members], -1))

    def _choose(self, scores: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        scores = self._penalties.apply(prefixes, scores)
        return top_k(scores, min(self._settings.candidates, scores.shape[1]))

    def _chunks(self, rows: int, values_a_row: int) -> Iterator[slice]:
        size = math.ceil(self._chunk_values / values_a_row)
        return (slice(start, start + size) for start in range(0, rows, size))


class GivenTokens(Reducer):
    """For teacher forcing. In the place of a row's prefix it takes its next token, [rows, 1]."""

    def _choose(self, scores: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        return scores.gather(1, prefixes), prefixes


def top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)`, looking only into the blocks that have the highest maxima.

    A CPU finds maxima with vector instructions, and the top k one value at a time.
    """
    rows, vocabulary = scores.shape
    blocks = vocabulary // _BLOCK
    if not scores.is_cpu or blocks <= count:
        return scores.topk(count)
    maxima = scores[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(-1)
    within = maxima.topk(count, sorted=False).indices[..., None] * _BLOCK + torch.arange(_BLOCK)
    rest = torch.arange(blocks * _BLOCK, vocabulary).expand(rows, -1)
    tokens = torch.cat([within.flatten(1), rest], dim=1)
    best = scores.gather(1, tokens).topk(count)
    return best.values, tokens.gather(1, best.indices)


def _softmax(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities and their logarithms, in float32."""
    log_p = logits.log_softmax(-1, dtype=torch.float32)
    return log_p.exp(), log_p


def _concatenate(chunks: Iterable[Candidates]) -> Candidates:
    fields = zip(*(vars(chunk).values() for chunk in chunks), strict=True)
    return Candidates(*(torch.cat(field) for field in fields))
