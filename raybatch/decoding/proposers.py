"""Where the search gets its next tokens: one model, or an ensemble's members."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raybatch.decoding.active_rows import Kept
from raybatch.decoding.lock_step import LockStep
from raybatch.decoding.network import Decoding
from raybatch.decoding.reduction import MEMBER_LOG_PROBABILITY, MODEL_STATISTICS, Reducer
from raybatch.decoding.search import Candidates, Paths


class ModelProposer:
    """One model. It remembers each step's features and sums, to be read along the winning path."""

    statistics = MODEL_STATISTICS

    def __init__(self, decoding: Decoding, reducer: Reducer) -> None:
        self._decoding, self._reducer = decoding, reducer
        self._live: Tensor  # the place in the batch of each input that is still decoded
        self._features: Tensor  # [batch, steps, beams, width]
        self._sums: Tensor  # [batch, steps, beams, statistics], from before each step

    def propose(self, beams: Paths, step: int) -> Candidates:
        logits, features = self._decoding.step(beams, step)
        inputs, width, steps = beams.slots.shape
        if step == 0:
            self._live = torch.arange(inputs, device=features.device)
            self._features = features.new_empty(inputs, steps, width, features.shape[-1])
            self._sums = beams.statistics.new_zeros(inputs, steps, width, self.statistics)
        self._sums[self._live, step] = beams.statistics
        self._features[self._live, step] = features.unflatten(0, (inputs, width))
        return self._reducer.of_model(logits, beams.prefixes(step))

    def keep(self, kept: Kept) -> None:
        self._decoding.keep(kept)
        self._live = self._live[kept.order]

    def features_along(self, paths: Paths) -> tuple[Tensor, Tensor]:
        """[batch, steps, width] for each input's best path, and the steps that the path has."""
        slots = paths.slots[:, 0]
        is_step = torch.arange(slots.shape[-1], device=slots.device) < paths.steps[:, :1]
        return self._features.take_along_dim(slots[..., None, None], dim=2)[:, :, 0], is_step

    def statistics_along(self, paths: Paths) -> Tensor:
        """[batch, steps, statistics] for each input's best path; 0 at forced steps and after it."""
        slots, total = paths.slots[:, 0], paths.statistics[:, :1]
        is_step = torch.arange(slots.shape[-1], device=slots.device) < paths.steps[:, :1]
        before = self._sums.take_along_dim(slots[..., None, None], dim=2)[:, :, 0]
        return before.where(is_step[..., None], total).diff(dim=1, append=total)


class EnsembleProposer:
    """The mean distribution of the members here and, if there is a gang, on its other ranks."""

    def __init__(
        self, decodings: Sequence[Decoding], reducer: Reducer, gang: LockStep | None
    ) -> None:
        self._decodings, self._reducer, self._gang = decodings, reducer, gang
        members = gang.members if gang else len(decodings)
        self.statistics = MEMBER_LOG_PROBABILITY.start + members

    def propose(self, beams: Paths, step: int) -> Candidates:
        logits = [decoding.step(beams, step)[0] for decoding in self._decodings]
        prefixes, sums = beams.prefixes(step), beams.statistics.flatten(0, 1)
        gang = self._gang
        if gang is None:
            return self._reducer.of_members(logits, prefixes, sums)
        own = self._reducer.of_members(
            gang.exchange(logits), gang.share(prefixes), gang.share(sums)
        )
        return gang.gather(own, rows=len(prefixes))

    def keep(self, kept: Kept) -> None:
        for decoding in self._decodings:
            decoding.keep(kept)
