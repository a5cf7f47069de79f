"""Reads a checkpoint of any architecture that transformers has a head for."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import logging

from raybatch.errors import JobError
from raybatch.models.checkpoint import _reading
from raybatch.models.spec import CompanionSpec, Weights

_DEFAULT_WINDOW = 512
_NO_LIMIT = 1_000_000  # a tokenizer that knows no limit reports a huge one


def source(weights: Weights) -> dict[str, Any]:
    return {"revision": weights.revision, "trust_remote_code": weights.trust_remote_code}


def read_config(weights: Weights) -> PreTrainedConfig:
    with _reading("configuration", weights):
        return AutoConfig.from_pretrained(weights.location, **source(weights))


def read_model(
    auto_class: Any,
    weights: Weights,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    *,
    new_head: bool = False,
) -> Any:
    """With `new_head`, only the body must be there: a head or pooler that is not starts random."""
    logging.disable_progress_bar()
    with _reading("weights", weights):
        model, report = auto_class.from_pretrained(
            weights.location,
            **source(weights),
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused below
        )
    lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    if new_head:
        body = "" if model.base_model is model else f"{model.base_model_prefix}."
        lacking = {key for key in lacking if key.startswith(body) and "pooler." not in key}
    if absent := sorted(lacking):
        raise JobError(
            f"{weights.location} has {len(absent)} missing or misshapen weights, which would be "
            f"random: {', '.join(absent[:5])}{', ...' if len(absent) > 5 else ''}. "
            "Use a complete checkpoint."
        )
    return model


def find_window(
    spec: CompanionSpec, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> int:
    asked, positions = spec.max_input_tokens, _positions(spec.weights, config)
    if asked is None:
        own = min(tokenizer.model_max_length, positions)
        return own if own < _NO_LIMIT else _DEFAULT_WINDOW
    if asked > positions:
        raise JobError(
            f"{spec.weights.location} reads at most {positions} tokens, not {asked}. "
            "Ask for that many or fewer."
        )
    return asked


def _positions(weights: Weights, config: PreTrainedConfig) -> int:
    """RoBERTa and its kin number their positions from after the padding's: 514 hold 512."""
    with _reading("configuration", weights), torch.device("meta"):
        outline = AutoModel.from_config(config, trust_remote_code=weights.trust_remote_code)
    table = getattr(getattr(outline, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    positions = getattr(config, "max_position_embeddings", _NO_LIMIT)
    return positions if padding is None else positions - padding - 1
