"""A runner whose model is called as transformers loads it, head and all."""

from abc import abstractmethod
from collections.abc import Collection, Hashable, Sequence
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig

from raybatch.decoding import attention, batching
from raybatch.engine.batched import BatchedRunner
from raybatch.engine.prefetch import Text
from raybatch.engine.windows import Divided
from raybatch.models import checkpoint, families, linear
from raybatch.models.architectures import KNOWN, is_like_bert
from raybatch.models.device import check_precision, dtype_of, kind_of
from raybatch.models.inputs import Input
from raybatch.models.memory import room_for
from raybatch.models.spec import EngineSpec
from raybatch.passes import Pass

_MOST_ROWS = 256  # fewer than DeBERTa has relative positions, so dropout can tell the two apart


class PretrainedRunner(BatchedRunner):
    auto_class: Any  # the transformers class that loads it
    model: Any = None

    @classmethod
    @abstractmethod
    def inspect(cls, spec: EngineSpec) -> tuple[PreTrainedConfig, Any]:
        """The configuration and a reader of texts. A checkpoint of another kind is refused."""

    @classmethod
    def check(cls, specs: Sequence[EngineSpec], passes: Collection[Pass]) -> None:
        for spec in specs:
            with checkpoint.reading("settings", spec.model):
                cls.checked(spec)

    @classmethod
    def checked(cls, spec: EngineSpec) -> tuple[PreTrainedConfig, Any]:
        """As `inspect`, and refuses a precision that the model cannot have."""
        config, reader = cls.inspect(spec)
        families.check_precision(spec, config, is_known=config.model_type in KNOWN)
        return config, reader

    def load(self, passes: Collection[Pass]) -> None:
        if self.model is None:
            dtype = dtype_of(self.spec.precision)
            options = {"attn_implementation": attention.IMPLEMENTATION} if self._attends else {}
            model: Any = checkpoint.read_model(self.spec.model, dtype, self.auto_class, **options)
            with room_for(model, self.spec.model.location, self.device):
                self.model = model.to(self.device).eval().requires_grad_(False)
            self.model.config.use_cache = False
            if self.is_known:
                linear.speed_up(self.model, self.device, dtype, int8=self.is_int8)

    def call(self, batch: dict[str, Tensor], **options: Any) -> Any:
        """The model's output for what `collate` gives."""
        if self._attends:
            is_token = batch["attention_mask"].bool()[:, None, None]
            mask = attention.additive_mask(is_token, dtype_of(self.spec.precision))
            batch = batch | {"attention_mask": mask}
        return self.model(**batch, **options)

    def _read_model_info(self) -> None:
        check_precision(self.spec.precision, on_gpu=self.device.type != "cpu")
        config, self._reader = self.checked(self.spec)
        self.vocabulary_size = config.get_text_config().vocab_size
        # Another architecture may read its layers' weights itself, or let padding reach a result.
        self.is_known = config.model_type in KNOWN
        # On a CPU our attention is faster than torch's. A checkpoint's own code may not call it.
        is_stock = is_like_bert(config) and not self.spec.model.trust_remote_code
        self._attends = is_stock and self.device.type == "cpu"

    def _tokenise(self, texts: Sequence[Text], permute_seed: int | None) -> list[Input]:
        pairs = [row.text_pair for row in texts]
        return self._reader.read([row.text for row in texts], pairs, permute_seed)

    def _windows(self, text: Text, head: Input, permute_seed: int | None) -> Divided:
        return self._reader.windows(text.text, text.text_pair, permute_seed)

    def _kind(self, row: Input) -> Hashable:
        """transformers' attention lets padding reach the last bits, which int8 would enlarge."""
        return super()._kind(row), self.is_int8 and len(row.ids)

    def _budget(self, row: Input, passes: Collection[Pass]) -> batching.Budget:
        rows = _MOST_ROWS if self.is_known else 1
        return batching.Budget(rows, batching.ENCODER_TOKENS[kind_of(self.device)])
