"""Texts in, the results of model passes out. The way into this package."""

import functools
import time
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch

from raybatch.decoding import batching
from raybatch.decoding.loading import NETWORKS, load_model
from raybatch.decoding.lock_step import LockStep, Spread
from raybatch.decoding.network import Network
from raybatch.engine.batch import Batch, Searcher
from raybatch.engine.checks import ENCODER_PASSES, ModelInfo
from raybatch.engine.cores import Cores
from raybatch.engine.outcome import Outcome, gather, select
from raybatch.engine.prefetch import Prefetcher
from raybatch.errors import JobError
from raybatch.models.device import attention_kernels
from raybatch.models.prompt import Row
from raybatch.models.spec import EngineSpec, Weights
from raybatch.passes import Pass, PassResult

_OUT_OF_MEMORY = "out of memory, even alone; lower max_input_tokens, beams or max_new_tokens"
_UNSOUND = "the model gave non-finite values, or the generation settings allow no output"
_FOREIGN_TOKEN = "the tokenizer gave a token that the model does not have"
_NO_TOKENS = "the tokenizer gave no token for this text"


class Engine:
    """`on_progress` gets the number of rows whenever some finish, and 0 at every decoding step.

    With `spread`, every rank must run `Pass.ENSEMBLE` on the same texts, and gets the same outcome.
    With `cores`, a CPU runs that many parts of a batch at a time.
    """

    def __init__(
        self,
        spec: EngineSpec,
        device: str = "cpu",
        *,
        spread: Spread | None = None,
        cores: int = 1,
        on_progress: Callable[[int], None] = lambda rows: None,
    ) -> None:
        self._spec, self.device = spec, torch.device(device)
        self._spread, self._on_progress = spread, on_progress
        self._core_count = cores
        self._networks: dict[Weights, Network] = {}
        self._loaded: set[Pass] = set()

    def load(self, passes: Collection[Pass]) -> None:
        """Load the weights that these passes need and that are not here yet."""
        new = set(passes) - self._loaded
        if not new:
            return
        self._info.check(new)
        if Pass.ENSEMBLE in new:
            for weights in self._members.values():
                self._load(weights, decodes=True)
        if own := new - {Pass.ENSEMBLE}:
            self._load(self._spec.model, decodes=bool(own - ENCODER_PASSES))
        self._loaded |= new

    def prepare(self, texts: Sequence[str], *, permute: bool = False) -> None:
        """Tokenise the texts of the next `run`. Another thread may call this during a `run`."""
        self._prompt.prepare(texts, self._spec.seed if permute else None)

    def run(
        self, texts: Sequence[str], passes: Collection[Pass], *, permute: bool = False
    ) -> Outcome:
        """`permute` shuffles the subwords of each text, in a way that depends on no other row."""
        self.load(passes)
        start = time.perf_counter()
        rows = self._prompt.fill(texts, self._spec.seed if permute else None)
        seconds = dict.fromkeys(passes, time.perf_counter() - start)
        vocabulary = self._info.config.vocab_size
        errors = {
            index: _FOREIGN_TOKEN if row.ids else _NO_TOKENS
            for index, row in enumerate(rows)
            if not row.ids or max(row.ids) >= vocabulary
        }
        lengths = {i: len(row.ids) for i, row in enumerate(rows) if i not in errors}

        def work(positions: list[int]) -> Outcome:
            batch = [rows[position] for position in positions]
            decodes = set(passes) - ENCODER_PASSES
            vectors = self._searcher.settings.num_beams if decodes else len(batch[-1].ids)
            with attention_kernels(self.device):
                return self._cores.run(lambda part: self._run_batch(part, passes), batch, vectors)

        gang = self._gang if Pass.ENSEMBLE in passes else None
        batches = batching.run_batches(lengths, self._budget(passes), work, gang)
        return gather(Outcome({}, errors, seconds), batches, _OUT_OF_MEMORY, self._on_progress)

    @torch.inference_mode()
    def _run_batch(self, rows: list[Row], passes: Collection[Pass]) -> Outcome:
        batch = Batch(rows, self._spec)
        results: dict[Pass, PassResult] = {}
        seconds: dict[Pass, float] = {}
        for name in sorted(passes):  # in one order on every rank
            start = batch.clock()
            results[name] = self._run_pass(batch, name)
            seconds[name] = batch.clock() - start
        errors = dict.fromkeys(np.flatnonzero(batch.unsound).tolist(), _UNSOUND)
        return Outcome(select([results], ~batch.unsound), errors, seconds)

    def _run_pass(self, batch: Batch, name: Pass) -> PassResult:
        match name:
            case Pass.ENCODER:
                return batch.encoder(self._model)
            case Pass.PROFILE:
                return batch.profile(self._model)
            case Pass.DECODER:
                return batch.decoder(self._model, self._searcher)
            case Pass.SAMPLES:
                return batch.samples(self._model, self._searcher)
            case Pass.ENSEMBLE:
                members = {i: self._networks[weights] for i, weights in self._members.items()}
                return batch.ensemble(members, self._searcher, self._gang)
        raise ValueError(f"The {name} pass is not the engine's.")

    def _budget(self, passes: Collection[Pass]) -> batching.Budget:
        """The passes run one after another, so the one with the largest cache sets the budget."""
        sizes = []
        if Pass.DECODER in passes or Pass.SAMPLES in passes:
            sizes.append([self._model.cache_bytes_a_token])
        if Pass.ENSEMBLE in passes:
            sizes.append([self._networks[w].cache_bytes_a_token for w in self._members.values()])
        if not sizes:
            return batching.encoder_budget(self.device, self._cores.count)
        settings = self._searcher.settings
        return batching.decoder_budget(
            self.device,
            self._cores.count,
            settings.num_beams,
            settings.max_new_tokens,
            max(sizes, key=sum),
        )

    def _load(self, weights: Weights, *, decodes: bool) -> None:
        held = self._networks.get(weights)
        if held is None or (decodes and not held.decodes):
            model = load_model(weights, getattr(torch, self._spec.precision))
            family = self._info.family  # members are of the model's kind
            network = NETWORKS[family.kind](model, self.device, decodes=decodes, plain=family.plain)
            if family.plain:
                self._try_out(network)
            self._networks[weights] = network

    @torch.inference_mode()
    def _try_out(self, network: Network) -> None:
        """An architecture that we do not know may want more than token ids."""
        (row,) = self._info.prompt.fill(["Where is my parcel?"])
        try:
            network.encode([row.ids], all_layers=self._spec.pool_layers == "all")
        except Exception as error:
            raise JobError(
                f"{self._spec.model.location} has the architecture "
                f"{network.config.model_type!r}, which does not give one state for each token "
                f"of a text ({error}). Use another model."
            ) from error

    @property
    def _model(self) -> Network:
        return self._networks[self._spec.model]

    @functools.cached_property
    def _info(self) -> ModelInfo:
        return ModelInfo(self._spec)

    @functools.cached_property
    def _prompt(self) -> Prefetcher:
        return Prefetcher(self._info.prompt)

    @functools.cached_property
    def _cores(self) -> Cores:
        """A gang exchanges one batch at a time, and unknown code may not be safe in threads."""
        whole = self.device.type != "cpu" or self._spread or self._info.family.plain
        return Cores(1 if whole else self._core_count)

    @functools.cached_property
    def _members(self) -> dict[int, Weights]:
        """The members that this process holds, by their place in the ensemble."""
        spec, spread = self._spec, self._spread or Spread(rank=0, size=1)
        everyone = spec.members or (spec.model,) * spec.dropout_members
        return {index: everyone[index] for index in spread.held(len(everyone))[spread.rank]}

    @functools.cached_property
    def _gang(self) -> LockStep | None:
        if self._spread is None or self._spread.size == 1:
            return None
        return LockStep(self._spread, self._spec.ensemble_size, self.device)

    @functools.cached_property
    def _searcher(self) -> Searcher:
        info, beat = self._info, functools.partial(self._on_progress, 0)
        return Searcher(info.settings(), info.prompt.tokenizer, self.device, beat)
