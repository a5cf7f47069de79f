"""Reads a checkpoint's files, and refuses by name what the engine cannot run."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import GENERATION_CONFIG_NAME, cached_file, logging

from raybatch.errors import JobError
from raybatch.models.attention import IMPLEMENTATION
from raybatch.models.spec import Weights

FAMILIES = ("t5", "mt5", "bart", "mbart", "marian", "pegasus", "m2m_100")
_DROPOUT_RATES = ("dropout_rate", "dropout", "attention_dropout", "activation_dropout")


def read_config(weights: Weights) -> PreTrainedConfig:
    with _reading("configuration", weights):
        # Looked at as plain data first: a foreign architecture may ask to run its own code.
        fields, _ = PreTrainedConfig.get_config_dict(weights.location, revision=weights.revision)
        if not fields:
            raise JobError(f"{weights.location} has no config.json. Name a model's own folder.")
        if (family := fields.get("model_type")) not in FAMILIES:
            raise JobError(
                f"{weights.location} has the architecture {family!r}, which is not supported. "
                f"Use one of: {', '.join(FAMILIES)}."
            )
        return AutoConfig.from_pretrained(weights.location, revision=weights.revision)


def has_dropout(config: PreTrainedConfig) -> bool:
    return any(getattr(config, rate, 0) for rate in _DROPOUT_RATES)


def read_tokenizer(weights: Weights) -> PreTrainedTokenizerBase:
    with _reading("tokenizer", weights):
        tokenizer = AutoTokenizer.from_pretrained(
            weights.location, revision=weights.revision, trust_remote_code=False
        )
    # Where the files are absent, transformers makes up a tokenizer of special tokens and a space.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise JobError(
            f"{weights.location} has no tokenizer. Save one there with `tokenizer.save_pretrained`."
        )
    return tokenizer


def read_generation(weights: Weights) -> dict[str, Any]:
    """The checkpoint's own generation settings. Older checkpoints keep them in config.json."""
    location, revision = weights.location, weights.revision or "main"
    with _reading("generation settings", weights):
        if cached_file(
            location,
            GENERATION_CONFIG_NAME,
            revision=revision,
            _raise_exceptions_for_missing_entries=False,
        ):
            config = GenerationConfig.from_pretrained(location, revision=revision)
        else:
            fields, _ = PreTrainedConfig.get_config_dict(location, revision=revision)
            config = GenerationConfig.from_model_config(fields)
    return {name: value for name, value in config.to_dict().items() if value is not None}


def read_model(weights: Weights, dtype: torch.dtype) -> PreTrainedModel:
    logging.disable_progress_bar()
    with _reading("weights", weights):
        model, report = AutoModelForSeq2SeqLM.from_pretrained(
            weights.location,
            revision=weights.revision,
            dtype=dtype,
            attn_implementation=IMPLEMENTATION,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused below
        )
    if absent := sorted({*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}):
        raise JobError(
            f"{weights.location} has {len(absent)} missing or misshapen weights, which would be "
            f"random: {', '.join(absent[:5])}{', ...' if len(absent) > 5 else ''}. "
            "Use a complete sequence-to-sequence checkpoint."
        )
    return model


@contextlib.contextmanager
def _reading(part: str, weights: Weights) -> Iterator[None]:
    try:
        yield
    except (JobError, MemoryError):
        raise
    except Exception as error:  # the loaders raise every kind of exception for a damaged file
        raise JobError(f"Cannot read the {part} of {weights.location}: {error}") from error
