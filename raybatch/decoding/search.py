"""The beam search. It makes `generate`'s choices, and carries statistics along each hypothesis.

It never sees a model or a vocabulary. A `Proposer` proposes a few next tokens for each beam, be it
from one model, from members in this process or from a gang.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from raybatch.decoding.active_rows import ActiveRows, Kept
from raybatch.decoding.settings import Settings


@dataclass(frozen=True)
class Candidates:
    """The best next tokens of each beam."""

    score: Tensor  # [inputs * beams, candidates], log-probabilities after penalties
    token: Tensor  # [inputs * beams, candidates]
    statistics: Tensor  # [inputs * beams, candidates, statistics], to be summed along a hypothesis


@dataclass(frozen=True)
class Paths:
    """A few hypotheses for each input. An empty place has the score -inf."""

    score: Tensor  # [inputs, paths]
    tokens: Tensor  # [inputs, paths, start + max_new_tokens]
    slots: Tensor  # [inputs, paths, max_new_tokens], the beam that held the path at each step
    steps: Tensor  # [inputs, paths], tokens generated
    length: Tensor  # [inputs, paths], those of them that were not forced
    statistics: Tensor  # [inputs, paths, statistics], float64, summed over those

    @property
    def start(self) -> int:
        """How many of `tokens` were given: a start token, or a prompt padded on the left."""
        return self.tokens.shape[-1] - self.slots.shape[-1]

    def prefixes(self, step: int) -> Tensor:
        """The tokens that precede this step, [inputs * paths, start + step]."""
        return self.tokens[..., : self.start + step].flatten(0, 1)

    def __getitem__(self, index: Tensor | slice | tuple[Tensor | slice, ...]) -> Self:
        return type(self)(*(field[index] for field in vars(self).values()))

    def __setitem__(self, index: Tensor, paths: Self) -> None:
        for field, new in zip(vars(self).values(), vars(paths).values(), strict=True):
            field[index] = new

    def lengths(self) -> np.ndarray:
        return self.length.where(self.score.isfinite(), 0).int().cpu().numpy()

    def sums(self) -> np.ndarray:
        """Of the statistics, on the host; 0 in an empty place."""
        return self.statistics.where(self.score.isfinite()[..., None], 0).cpu().numpy()

    def join(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(torch.cat(pair, dim=1) for pair in pairs))

    def best(self, count: int) -> Self:
        return self[_top(self.score, count)]


class Proposer(Protocol):
    statistics: int  # how many it reports for each candidate

    def propose(self, beams: Paths, step: int) -> Candidates: ...

    def keep(self, kept: Kept) -> None: ...


def beam_search(
    proposer: Proposer,
    starts: Tensor,  # [inputs, start], the tokens that every hypothesis follows
    settings: Settings,
    beat: Callable[[], None],
) -> Paths:
    """Each input's finished hypotheses, best first. Non-finite statistics leave an input none."""
    width, device = settings.num_beams, starts.device
    ends = torch.tensor(settings.eos_token_id, dtype=torch.long, device=device)
    finished, beams = (_empty(starts, proposer.statistics, settings) for _ in range(2))
    beams.score[:, 0] = 0
    live = torch.arange(len(starts), device=device)
    going_on, active = torch.ones_like(live, dtype=torch.bool), ActiveRows(len(live), device)

    for step in range(settings.max_new_tokens):
        beams.slots[..., step] = torch.arange(width, device=device)
        candidates = proposer.propose(beams, step)
        paths = _extend(beams, candidates, step, settings)
        ended = torch.isin(paths.tokens[..., paths.start + step], ends) | (
            step + 1 == settings.max_new_tokens
        )
        beams = _only(paths, ~ended).best(width)

        # An ending counts only if it ranks within the beam, and its input was not done already.
        endings = _only(paths, ended & going_on[:, None])[:, :width]
        endings = replace(endings, score=endings.score / (step + 1) ** settings.length_penalty)
        sound = candidates.statistics.view(len(live), -1).isfinite().all(-1) | ~going_on
        best = _only(finished[live].join(endings).best(width), sound[:, None])
        finished[live] = best

        going_on = going_on & sound & _can_improve(beams, best, step, settings)
        beat()
        if (kept := active.update(going_on)) is not None:
            if not kept:
                break
            live, beams, going_on = live[kept.order], beams[kept.order], going_on[kept.order]
            proposer.keep(kept)
    return finished


def _empty(starts: Tensor, statistics: int, settings: Settings) -> Paths:
    def filled(value: float, *shape: int, dtype: torch.dtype = torch.long) -> Tensor:
        return starts.new_full((len(starts), settings.num_beams, *shape), value, dtype=dtype)

    given = starts[:, None].expand(-1, settings.num_beams, -1)
    return Paths(
        score=filled(-torch.inf, dtype=torch.float32),
        tokens=torch.cat([given, filled(0, settings.max_new_tokens)], dim=-1),
        slots=filled(0, settings.max_new_tokens),
        steps=filled(0),
        length=filled(0),
        statistics=filled(0, statistics, dtype=torch.float64),
    )


def _extend(beams: Paths, candidates: Candidates, step: int, settings: Settings) -> Paths:
    """The best continuations of each input's beams, best first."""
    inputs, each = len(beams.score), candidates.score.shape[1]
    scores = (beams.score.view(-1, 1) + candidates.score).view(inputs, -1)
    rows, chosen = _top(scores, settings.candidates)
    paths = replace(beams[rows, chosen // each], score=scores[rows, chosen])
    paths.tokens[..., paths.start + step] = candidates.token.view(inputs, -1)[rows, chosen]
    paths.steps.add_(1)
    if not settings.is_forced(step):
        paths.length.add_(1)
        paths.statistics.add_(candidates.statistics.view(*scores.shape, -1)[rows, chosen])
    return paths


def _can_improve(beams: Paths, finished: Paths, step: int, settings: Settings) -> Tensor:
    """`generate`'s rule for going on, [inputs]. With one beam it is greedy, and stops at once."""
    best, worst = beams.score[:, 0], finished.score[:, -1]
    if settings.early_stopping is True or settings.num_beams == 1:
        return best.isfinite() & worst.isneginf()
    patient = settings.early_stopping == "never" and settings.length_penalty > 0
    length = settings.max_new_tokens if patient else step + 1
    return best / length**settings.length_penalty > worst


def _only(paths: Paths, wanted: Tensor) -> Paths:
    return replace(paths, score=paths.score.where(wanted, -torch.inf))


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Indices of each row's highest scores. Ties keep their order, so a gang's ranks agree."""
    order = scores.argsort(dim=-1, descending=True, stable=True)[:, :count]
    return torch.arange(len(scores), device=scores.device)[:, None], order
