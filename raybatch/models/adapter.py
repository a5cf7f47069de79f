"""A LoRA adapter's tensors, and what they say of the model that it was trained on."""

import re
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from raybatch.errors import JobError
from raybatch.models import adapter_config, hub
from raybatch.models.spec import Weights

_HEADS = {
    "CAUSAL_LM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_2_SEQ_LM": auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "SEQ_CLS": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "TOKEN_CLS": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "QUESTION_ANS": auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
}
# The modules that have a row for each class, and for each token.
_CLASSES = r"(classifier|score|logits_proj|(classifier|classification_head)\.out_proj)"
_TOKENS = r"(.*\.)?(embed_tokens|embed_in|embed_out|wte|(word|tok)_embeddings|shared|lm_head)"
# What a trainer sets on the base's configuration, and may have saved beside the adapter.
_OWN_SETTINGS = ("id2label", "problem_type", "bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class Adapter:
    weights: Weights
    settings: dict[str, Any]  # its adapter_config.json
    tensors: dict[str, Tensor]

    @classmethod
    def read(cls, weights: Weights, settings: dict[str, Any]) -> "Adapter":
        paths = (hub.find(weights, name) for name in adapter_config.WEIGHTS)
        if (path := next(filter(None, paths), None)) is None:
            raise JobError(f"The adapter {weights.location} has no {adapter_config.WEIGHTS[0]}.")
        if path.suffix == ".bin":
            return cls(weights, settings, torch.load(path, map_location="cpu", weights_only=True))
        return cls(weights, settings, safetensors.torch.load_file(path))

    def adapt_config(self, config: PreTrainedConfig, own: dict[str, Any]) -> None:
        """Make the base's configuration that of the model which was trained."""
        if head := self._named_class(config):
            config.architectures = [head]
        config.update({key: own[key] for key in _OWN_SETTINGS if key in own})
        labels = {int(number): label for number, label in (config.id2label or {}).items()}
        if (classes := self._rows(_CLASSES)) and classes != len(labels):
            labels = {number: f"LABEL_{number}" for number in range(classes)}
        config.id2label, config.label2id = labels, {label: n for n, label in labels.items()}
        if tokens := self._rows(_TOKENS):
            config.vocab_size = tokens

    def model_class(self, config: PreTrainedConfig) -> Any:
        """The class with the head that it was trained with; None if it was trained with none."""
        saved = getattr(transformers, (config.architectures or [""])[0], None)
        if not (isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel)):
            return None
        has_head = self._named_class(config) or saved.base_model_prefix in self._roots
        return saved if has_head else None

    def part_of(self, model: Any) -> nn.Module:
        """The whole model, or its stack if the adapter was trained without a head."""
        return model if self._roots <= dict(model.named_children()).keys() else model.base_model

    @property
    def _paths(self) -> dict[str, Tensor]:
        return {key.removeprefix("base_model.model."): value for key, value in self.tensors.items()}

    @property
    def _roots(self) -> set[str]:
        return {path.partition(".")[0] for path in self._paths}

    def _named_class(self, config: PreTrainedConfig) -> str | None:
        """PEFT records the task, or else the class. A bare stack leaves the base's head on."""
        task, recorded = self.settings.get("task_type"), self.settings.get("auto_mapping") or {}
        if task in _HEADS:
            return _HEADS[task].get(config.model_type)
        name = recorded.get("base_model_class") or ""
        is_ours = getattr(getattr(transformers, name, None), "config_class", None) is type(config)
        return name if is_ours and name != auto.MODEL_MAPPING_NAMES[config.model_type] else None

    def _rows(self, module: str) -> int | None:
        pattern = re.compile(rf"{module}(\.base_layer)?\.weight")
        return next((len(t) for path, t in self._paths.items() if pattern.fullmatch(path)), None)
