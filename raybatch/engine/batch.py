"""A batch of rows in the job's `model`: the steps that its passes are put together from."""

import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from raybatch.decoding import reduction
from raybatch.decoding.network import Encoding, Network
from raybatch.decoding.proposers import EnsembleProposer, ModelProposer
from raybatch.decoding.search import Paths, Proposer, beam_search
from raybatch.engine.batched import Batch
from raybatch.models.dropout import row_keys
from raybatch.passes import Fields

if TYPE_CHECKING:
    from raybatch.engine.engine import Engine
    from raybatch.oov import Patched


@dataclass(frozen=True)
class Prompted:
    text: str  # with its pair, before any patching
    patched: "Patched | None"
    ids: list[int]
    truncated: bool
    later: Sequence[list[int]] = ()  # the windows after `ids`, if the job asks for them
    covered: bool = True  # whether they reach the end of the text
    answer = None
    is_pair = False

    @property
    def has_text(self) -> bool:
        return bool(self.ids)


class EngineBatch(Batch["Engine"]):
    def __init__(self, runner: "Engine", rows: list[Prompted]) -> None:
        super().__init__(runner, rows)
        self.ids = [row.ids for row in rows]
        self.pools_all_layers = runner.spec.pool_layers == "all"
        self._encodings: dict[Network, tuple[Encoding, float]] = {}  # each with its seconds

    def encode(self, member: Network | None = None) -> Encoding:
        """By the model, or by a member. Each encodes a batch once, however many passes ask."""
        network = member or self.runner.model
        if network in self._encodings:
            encoding, seconds = self._encodings[network]
            self.spared += seconds
            return encoding
        start = time.perf_counter()
        encoding = network.encode(self.ids, all_layers=self.pools_all_layers)
        torch.get_device_module(network.device).synchronize(network.device)
        self._encodings[network] = encoding, time.perf_counter() - start
        return encoding

    def encode_with_dropout(self, role: str, index: int) -> Encoding:
        """Dropout then stays on for the decoding. `role` and `index` choose its masks."""
        keys = row_keys(self.ids, self.runner.spec.seed, role, index)
        return self.runner.model.encode(self.ids, keys)

    def pool(self, features: Tensor, wanted: Tensor) -> np.ndarray:
        """[rows, width] from the `wanted` positions of [rows, positions, width]."""
        features, wanted = features.float(), wanted[..., None]
        if self.runner.spec.pool_tokens == "max":
            return features.where(wanted, -torch.inf).amax(1).cpu().numpy()
        return (features.where(wanted, 0).sum(1) / wanted.sum(1)).cpu().numpy()

    def proposer(self, encoding: Encoding, *, all_layers: bool = False) -> ModelProposer:
        decoding = self.runner.model.start(encoding, self.runner.settings, all_layers=all_layers)
        return ModelProposer(decoding, self._reducer())

    def ensemble_proposer(self) -> EnsembleProposer:
        engine, decodings = self.runner, []
        for index, network in engine.members().items():
            own = engine.spec.members
            encoding = self.encode(network) if own else self.encode_with_dropout("member", index)
            decodings.append(network.start(encoding, engine.settings))
            engine.on_progress(0)
        return EnsembleProposer(decodings, self._reducer(), engine.lock_step())

    def search(self, proposer: Proposer) -> Paths:
        beat = functools.partial(self.runner.on_progress, 0)
        paths = beam_search(proposer, self._starts(), self.runner.settings, beat)
        self.unsound |= paths.lengths()[:, 0] == 0
        return paths

    def hypotheses(self, paths: Paths) -> Fields:
        length, sums = paths.lengths(), paths.sums()[..., reduction.LOG_PROBABILITY]
        return {
            "output": self.outputs(paths),
            "length": length,
            "log_probability": np.where(length > 0, sums, -np.inf),
        }

    def outputs(self, paths: Paths) -> np.ndarray:
        """The text of each row's best hypothesis, with any patched characters restored."""
        best = zip(paths.tokens[:, 0].tolist(), paths.steps[:, 0].tolist(), strict=True)
        first = paths.start if self.runner.settings.decoder_start_token_id is None else 0
        sequences = [tokens[first : paths.start + steps] for tokens, steps in best]
        texts = self.runner.info.prompt.tokenizer.batch_decode(sequences, skip_special_tokens=True)
        rows = zip(self.rows, texts, strict=True)
        return np.array([row.patched.restore(t) if row.patched else t for row, t in rows], object)

    def _starts(self) -> Tensor:
        """What each row's output follows: a start token, or the prompt, which penalties see."""
        settings, device = self.runner.settings, self.runner.device
        if (token := settings.decoder_start_token_id) is not None:
            return torch.full((len(self.ids), 1), token, device=device)
        longest, padding = len(self.ids[0]), [settings.vocabulary]
        return torch.tensor([padding * (longest - len(x)) + x for x in self.ids], device=device)

    def _reducer(self) -> reduction.Reducer:
        settings = self.runner.settings
        start = len(self.ids[0]) if settings.decoder_start_token_id is None else 1
        return reduction.Reducer(settings, start, self.runner.device)
