"""The model passes over one batch of rows."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from raybatch.decoding import reduction
from raybatch.decoding.lock_step import LockStep
from raybatch.decoding.network import Encoding, Network
from raybatch.decoding.proposers import EnsembleProposer, ModelProposer
from raybatch.decoding.search import Paths, Proposer, beam_search
from raybatch.decoding.settings import Settings
from raybatch.engine.profile import profile
from raybatch.models.dropout import row_keys
from raybatch.models.prompt import Row
from raybatch.models.spec import EngineSpec
from raybatch.passes import Beam, Encoded, EnsembleBeam, Profile, Samples


@dataclass(frozen=True)
class Searcher:
    """What every search of an engine has in common."""

    settings: Settings
    tokenizer: PreTrainedTokenizerBase
    device: torch.device
    beat: Callable[[], None]

    def starts(self, rows: Sequence[list[int]]) -> Tensor:
        """What each row's output follows: a start token, or the prompt, which penalties see."""
        if (token := self.settings.decoder_start_token_id) is not None:
            return torch.full((len(rows), 1), token, device=self.device)
        longest, padding = len(rows[0]), [self.settings.vocabulary]
        padded = [padding * (longest - len(row)) + row for row in rows]
        return torch.tensor(padded, device=self.device)

    def reducer(self, rows: Sequence[list[int]]) -> reduction.Reducer:
        start = len(rows[0]) if self.settings.decoder_start_token_id is None else 1
        return reduction.Reducer(self.settings, start, self.device)


class Batch:
    """One method for each pass. `unsound` marks the rows for which any of them went wrong."""

    def __init__(self, rows: Sequence[Row], spec: EngineSpec) -> None:
        self._ids, self._spec = [row.ids for row in rows], spec
        self._all_layers = spec.pool_layers == "all"
        self._inputs = {
            "n_tokens": np.array([len(row.ids) for row in rows], dtype=np.int32),
            "truncated": np.array([row.truncated for row in rows]),
        }
        self._encodings: dict[Network, tuple[Encoding, float]] = {}  # each with its seconds
        self._spared = 0.0  # seconds, by encodings that were used again
        self.unsound = np.zeros(len(rows), dtype=bool)

    def clock(self) -> float:
        """Seconds, as they would have gone by if no pass shared an encoding with another."""
        return time.perf_counter() + self._spared

    def encoder(self, model: Network) -> Encoded:
        encoding = self._encode(model)
        return Encoded(**self._inputs, embedding=self._pool(encoding.features, encoding.is_token))

    def profile(self, model: Network) -> Profile:
        found = Profile(**self._inputs, **profile(self._ids, self._encode(model).states))
        self.unsound |= ~np.isfinite(found.mean).all(axis=1)
        return found

    def decoder(self, model: Network, searcher: Searcher) -> Beam:
        encoding = self._encode(model)
        decoding = model.start(encoding, searcher.settings, all_layers=self._all_layers)
        proposer = ModelProposer(decoding, searcher.reducer(self._ids))
        paths = self._search(proposer, searcher)
        best = paths[:, :1]
        is_step = torch.arange(best.slots.shape[-1], device=model.device) < best.steps
        return Beam(
            **self._hypotheses(paths, searcher),
            entropy=_means(paths)[..., reduction.ENTROPY],
            embedding=self._pool(proposer.features_along(best.slots[:, 0]), is_step),
        )

    def ensemble(
        self, members: dict[int, Network], searcher: Searcher, gang: LockStep | None
    ) -> EnsembleBeam:
        """`members` are those held here, by their place in the ensemble."""
        decodings = []
        for index, network in members.items():
            own = self._spec.members
            encoding = self._encode(network) if own else self._drop(network, "member", index)
            decodings.append(network.start(encoding, searcher.settings))
            searcher.beat()
        paths = self._search(
            EnsembleProposer(decodings, searcher.reducer(self._ids), gang), searcher
        )
        means = _means(paths)
        return EnsembleBeam(
            **self._hypotheses(paths, searcher),
            member_log_probability=_sums(paths)[..., reduction.MEMBER_LOG_PROBABILITY],
            total_uncertainty=means[..., reduction.TOTAL_UNCERTAINTY],
            data_uncertainty=means[..., reduction.DATA_UNCERTAINTY],
            pairwise_divergence=means[..., reduction.PAIRWISE_DIVERGENCE],
        )

    def samples(self, model: Network, searcher: Searcher) -> Samples:
        def sample(index: int) -> np.ndarray:
            decoding = model.start(self._drop(model, "sample", index), searcher.settings)
            proposer = ModelProposer(decoding, searcher.reducer(self._ids))
            return _outputs(self._search(proposer, searcher), searcher)

        outputs = [sample(index) for index in range(self._spec.samples)]
        return Samples(**self._inputs, outputs=np.stack(outputs, axis=1))

    def _encode(self, model: Network) -> Encoding:
        if model in self._encodings:
            encoding, seconds = self._encodings[model]
            self._spared += seconds
            return encoding
        start = time.perf_counter()
        encoding = model.encode(self._ids, all_layers=self._all_layers)
        torch.get_device_module(model.device).synchronize(model.device)
        self._encodings[model] = encoding, time.perf_counter() - start
        return encoding

    def _drop(self, model: Network, role: str, index: int) -> Encoding:
        """The rows encoded with dropout on, which then stays on for their decoding."""
        return model.encode(self._ids, row_keys(self._ids, self._spec.seed, role, index))

    def _search(self, proposer: Proposer, searcher: Searcher) -> Paths:
        paths = beam_search(proposer, searcher.starts(self._ids), searcher.settings, searcher.beat)
        self.unsound |= _lengths(paths)[:, 0] == 0
        return paths

    def _hypotheses(self, paths: Paths, searcher: Searcher) -> dict[str, Any]:
        length = _lengths(paths)
        log_probability = _sums(paths)[..., reduction.LOG_PROBABILITY]
        return self._inputs | {
            "output": _outputs(paths, searcher),
            "length": length,
            "log_probability": np.where(length > 0, log_probability, -np.inf),
        }

    def _pool(self, features: Tensor, wanted: Tensor) -> np.ndarray:
        """[rows, width] from the `wanted` positions of [rows, positions, width]."""
        features, wanted = features.float(), wanted[..., None]
        if self._spec.pool_tokens == "max":
            pooled = features.where(wanted, -torch.inf).amax(1)
        else:
            pooled = features.where(wanted, 0).sum(1) / wanted.sum(1)
        embedding = pooled.cpu().numpy()
        self.unsound |= ~np.isfinite(embedding).all(axis=1)
        return embedding


def _lengths(paths: Paths) -> np.ndarray:
    return paths.length.where(paths.score.isfinite(), 0).int().cpu().numpy()


def _sums(paths: Paths) -> np.ndarray:
    return paths.statistics.where(paths.score.isfinite()[..., None], 0).cpu().numpy()


def _means(paths: Paths) -> np.ndarray:
    return _sums(paths) / _lengths(paths).clip(min=1)[..., None]


def _outputs(paths: Paths, searcher: Searcher) -> np.ndarray:
    best = zip(paths.tokens[:, 0].tolist(), paths.steps[:, 0].tolist(), strict=True)
    first = paths.start if searcher.settings.decoder_start_token_id is None else 0
    sequences = [tokens[first : paths.start + steps] for tokens, steps in best]
    return np.array(searcher.tokenizer.batch_decode(sequences, skip_special_tokens=True), object)
