"""The runner of the job's `model` and of its ensemble."""

import functools
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch

from raybatch.decoding import batching
from raybatch.decoding.loading import NETWORKS, load_model
from raybatch.decoding.lock_step import LockStep
from raybatch.decoding.network import Network
from raybatch.decoding.settings import Settings
from raybatch.engine.batch import EngineBatch
from raybatch.engine.batched import BatchedRunner
from raybatch.engine.model_info import ModelInfo
from raybatch.engine.prefetch import Text
from raybatch.engine.prompted import Prompted, RowReader
from raybatch.errors import JobError
from raybatch.models import checkpoint
from raybatch.models.device import dtype_of
from raybatch.models.spec import EngineSpec, Spread, Weights
from raybatch.passes import Pass

if TYPE_CHECKING:
    from raybatch.oov.lost import LostCharacters


class Engine(BatchedRunner):
    batch_class = EngineBatch
    out_of_memory = f"{BatchedRunner.out_of_memory}, beams or max_new_tokens"
    unsound = f"{BatchedRunner.unsound}, or the generation settings allow no output"

    @classmethod
    def check(cls, specs: Sequence[EngineSpec], passes: Collection[Pass]) -> None:
        for spec in specs:
            ModelInfo(spec).check(passes)

    def load(self, passes: Collection[Pass]) -> None:
        new = {name for name in passes if name.weights} - self._loaded
        self.info.check(new)
        if any(name.ensemble for name in new):
            for weights in self._held_members().values():
                self._load(weights, decodes=True)
        if own := [name for name in new if not name.ensemble]:
            self._load(self.spec.model, decodes=any(name.decodes for name in own))
        self._loaded |= new

    @property
    def model(self) -> Network:
        return self._networks[self.spec.model]

    def members(self) -> dict[int, Network]:
        """Those that this process holds, by their place in the ensemble."""
        return {index: self._networks[weights] for index, weights in self._held_members().items()}

    def lock_step(self) -> LockStep | None:
        if self.spread is None or self.spread.size == 1:
            return None
        return LockStep(self.spread, self.spec.ensemble_size, self.device)

    @functools.cached_property
    def settings(self) -> Settings:
        return self.info.settings()

    @functools.cached_property
    def lost_characters(self) -> "LostCharacters":
        from raybatch.oov.lost import LostCharacters

        if self.spec.vocabulary:
            return LostCharacters.by_vocabulary(self.spec.vocabulary)
        # A tokenizer of its own, as another thread may be using the prompt's.
        return LostCharacters.by_tokenizer(checkpoint.read_tokenizer(self.spec.model))

    def _read_model_info(self) -> None:
        self.info = ModelInfo(self.spec)
        self._reader = RowReader(self.spec, self.info)
        self.vocabulary_size = self.info.config.vocab_size
        self._networks: dict[Weights, Network] = {}
        self._loaded: set[Pass] = set()

    def _tokenise(self, texts: Sequence[Text], permute_seed: int | None) -> list[Prompted]:
        return self._reader.read(texts, permute_seed)

    def _fault(self, row: Prompted) -> str | None:
        return row.fault or super()._fault(row)

    def _is_safe_in_threads(self) -> bool:
        """A gang exchanges one batch at a time, and unknown code may not be safe in threads."""
        return self.device.type == "cpu" and not self.spread and not self.info.family.plain

    def _vectors(self, rows: list[Prompted], passes: Collection[Pass]) -> int:
        searches = _searches(rows[0], passes)
        return self.settings.num_beams if searches else super()._vectors(rows, passes)

    def _budget(self, row: Prompted, passes: Collection[Pass]) -> batching.Budget:
        """The passes run one after another, so the one with the largest cache sets the budget."""
        networks = (
            self.members().values() if p.ensemble else [self.model] for p in passes if p.decodes
        )
        sizes = [[network.cache_bytes_a_token for network in group] for group in networks]
        if not sizes:
            return batching.encoder_budget(self.device, self._cores.count)
        beams = self.settings.num_beams if _searches(row, passes) else 1
        steps, largest = self.settings.max_new_tokens, max(sizes, key=sum)
        return batching.decoder_budget(
            self.device, self._cores.count, beams, steps, largest, self.spec.precision
        )

    def _held_members(self) -> dict[int, Weights]:
        everyone = self.spec.members or (self.spec.model,) * self.spec.dropout_members
        return {index: everyone[index] for index in (self.spread or Spread()).own(len(everyone))}

    def _load(self, weights: Weights, *, decodes: bool) -> None:
        held = self._networks.get(weights)
        if held is None or (decodes and not held.decodes):
            model = load_model(weights, dtype_of(self.spec.precision))
            family = self.info.family  # members are of the model's kind
            network = NETWORKS[family.kind](
                model, self.device, decodes=decodes, plain=family.plain, int8=self.is_int8
            )
            if family.plain:
                self._try_out(network)
            self._networks[weights] = network

    @torch.inference_mode()
    def _try_out(self, network: Network) -> None:
        """An architecture that we do not know may want more than token ids."""
        (row,) = self.info.prompt.fill(["Where is my parcel?"])
        try:
            network.encode([row.ids], all_layers=self.spec.pool_layers == "all")
        except Exception as error:
            raise JobError(
                f"{self.spec.model.location} has the architecture "
                f"{network.config.model_type!r}, which does not give one state for each token "
                f"of a text ({error}). Use another model."
            ) from error


def _searches(row: Prompted, passes: Collection[Pass]) -> bool:
    """Dropout samples are generated even for a row with a logged answer."""
    return any(name.decodes and (row.answer is None or name.dropout) for name in passes)
