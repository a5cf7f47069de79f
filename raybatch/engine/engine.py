"""The runner of the job's `model` and of its ensemble: how its rows are read and batched."""

from collections.abc import Collection, Sequence

import pyarrow as pa

from raybatch.decoding import batching
from raybatch.decoding.fallback import Fallback
from raybatch.engine.batch import EngineBatch
from raybatch.engine.batched import BatchedRunner
from raybatch.engine.inputs import Inputs
from raybatch.engine.loaded import LoadedModel
from raybatch.engine.prefetch import Text
from raybatch.engine.prompted import Prompted, RowReader
from raybatch.engine.windows import Divided
from raybatch.passes import Pass


class Engine(LoadedModel):
    batch_class = EngineBatch
    out_of_memory = f"{BatchedRunner.out_of_memory}, beams or max_new_tokens"
    unsound = f"{BatchedRunner.unsound}, or the generation settings allow no output"

    def _read_model_info(self) -> None:
        super()._read_model_info()
        self._reader = RowReader(self.spec, self.info)

    def _read(self, rows: pa.Table, permute_seed: int | None) -> Inputs:
        return self._reader.read_plain(rows, permute_seed) or super()._read(rows, permute_seed)

    def _tokenise(self, texts: Sequence[Text], permute_seed: int | None) -> list[Prompted]:
        return self._reader.read(texts, permute_seed)

    def _windows(self, text: Text, head: Prompted, permute_seed: int | None) -> Divided:
        return self._reader.windows(text, head, permute_seed)

    def _reads_chats(self) -> bool:
        return self._reader.reads_chats

    def _fault(self, row: Prompted) -> str | None:
        return row.fault or super()._fault(row)

    def _is_safe_in_threads(self) -> bool:
        """A gang exchanges one batch at a time, and unknown code may not be safe in threads."""
        return self.device.type == "cpu" and not self.spread and not self.info.family.plain

    def _vectors(self, rows: Inputs, passes: Collection[Pass]) -> int:
        return self._sequences(rows[0], passes) or super()._vectors(rows, passes)

    def _budget(self, row: Prompted, passes: Collection[Pass]) -> batching.Budget:
        """The passes run one after another, so the one with the largest cache sets the budget."""
        networks = (
            self.members().values() if p.ensemble else [self.model] for p in passes if p.decodes
        )
        sizes = [[network.cache_bytes_a_token for network in group] for group in networks]
        if not sizes:
            return batching.encoder_budget(self.device, self._cores.count)
        beams = self._sequences(row, passes) or 1
        steps, largest = self.settings.max_new_tokens, max(sizes, key=sum)
        if isinstance(network := self._networks.get(self.spec.model), Fallback):
            return network.budget(beams, steps)
        return batching.decoder_budget(self.device, self._cores.count, beams, steps, largest)

    def _sequences(self, row: Prompted, passes: Collection[Pass]) -> int:
        """The most that a pass generates at a time. Samples are, even beside a logged answer."""
        draws = any("draws" in name.settings for name in passes)
        others = (name for name in passes if name.decodes and "draws" not in name.settings)
        searches = any(row.answer is None or name.dropout for name in others)
        return max(draws * self.spec.draws, self.settings.num_beams if searches else 0)
