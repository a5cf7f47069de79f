"""What the three models share: rows into batches, and batches into one outcome."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import PreTrainedConfig

from raybatch.decoding import batching
from raybatch.engine.outcome import Outcome, gather, select
from raybatch.models import checkpoint, families, linear
from raybatch.models.inputs import Input, Reader
from raybatch.models.spec import CompanionSpec
from raybatch.passes import RESULT_TYPES, Pass, PassResult

_OUT_OF_MEMORY = "out of memory, even alone; lower max_input_tokens"
_UNSOUND = "the model gave non-finite values"
_FOREIGN_TOKEN = "the tokenizer gave a token that the model does not have"
_NO_TOKEN = "the tokenizer gave no token for the text"
_KNOWN = {*families.ENCODERS, *families.DECODER_ONLY, *families.SEQ2SEQ}
_MOST_ROWS = 256  # fewer than DeBERTa has relative positions, so dropout can tell the two apart


class Companion(ABC):
    """`on_progress` gets the number of rows whenever some finish."""

    auto_class: ClassVar[Any]  # the transformers class that loads it

    def __init__(self, spec: CompanionSpec, device: str, on_progress: Callable[[int], None]):
        self.spec, self.device, self._on_progress = spec, torch.device(device), on_progress
        config, self._reader = self.prepare(spec)
        dtype = getattr(torch, spec.precision)
        model = checkpoint.read_model(spec.weights, dtype, self.auto_class)
        self._vocabulary = config.get_text_config().vocab_size
        self.model: Any = model.to(self.device).eval().requires_grad_(False)
        self.model.config.use_cache = False
        # Another architecture may read its layers' weights itself, or let padding reach a result.
        self._is_known = config.model_type in _KNOWN
        if self._is_known and linear.can_pack(self.device, dtype):
            linear.pack_linear_layers(self.model)

    @classmethod
    @abstractmethod
    def prepare(cls, spec: CompanionSpec) -> tuple[PreTrainedConfig, Reader]:
        """All but the weights. Raises JobError for a checkpoint of another kind."""

    @abstractmethod
    def compute(self, name: Pass, rows: list[Input]) -> dict[str, np.ndarray]:
        """The pass's own fields for one batch, whose longest row is first."""

    def run(
        self,
        texts: Sequence[str],
        pairs: Sequence[str | None],
        passes: Collection[Pass],
        *,
        permute: bool = False,
    ) -> Outcome:
        """`permute` shuffles the subwords of each text, in a way that depends on no other row."""
        start = time.perf_counter()
        rows = self._reader.read(texts, pairs, self.spec.seed if permute else None)
        seconds = dict.fromkeys(passes, time.perf_counter() - start)
        errors = {i: fault for i, row in enumerate(rows) if (fault := self._fault(row))}

        def work(positions: list[int]) -> Outcome:
            return self._run_batch([rows[position] for position in positions], passes)

        groups: dict[bool, dict[int, int]] = {True: {}, False: {}}
        for position, row in enumerate(rows):
            if position not in errors:  # pairs go apart: BART wants as many end tokens in each row
                groups[row.is_pair][position] = len(row.ids)
        most = _MOST_ROWS if self._is_known else 1
        budget = batching.Budget(most, batching.ENCODER_TOKENS[self.device.type])
        batches = (
            b for group in groups.values() for b in batching.run_batches(group, budget, work)
        )
        return gather(Outcome({}, errors, seconds), batches, _OUT_OF_MEMORY, self._on_progress)

    def _fault(self, row: Input) -> str | None:
        if not row.has_text:
            return _NO_TOKEN
        return _FOREIGN_TOKEN if max(row.ids) >= self._vocabulary else None

    @torch.inference_mode()
    def _run_batch(self, rows: list[Input], passes: Collection[Pass]) -> Outcome:
        n_tokens = np.array([len(row.ids) for row in rows], dtype=np.int32)
        truncated = np.array([row.truncated for row in rows])
        results: dict[Pass, PassResult] = {}
        seconds, sound = {}, np.ones(len(rows), dtype=bool)
        for name in passes:
            start = time.perf_counter()
            fields = self.compute(name, rows)
            seconds[name] = time.perf_counter() - start
            results[name] = RESULT_TYPES[name](n_tokens, truncated, **fields)
            for values in fields.values():
                sound &= np.isfinite(values).reshape(len(rows), -1).all(axis=1)
        errors = dict.fromkeys(np.flatnonzero(~sound).tolist(), _UNSOUND)
        return Outcome(select([results], sound), errors, seconds)
