"""Reads a checkpoint's files. Its own code runs only if trusted, and nothing is ever asked."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils import GENERATION_CONFIG_NAME, cached_file, logging

from raybatch.errors import JobError
from raybatch.models.spec import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def read_config(weights: Weights) -> PreTrainedConfig:
    with reading("configuration", weights):
        fields, _ = PreTrainedConfig.get_config_dict(weights.location, revision=weights.revision)
        if not fields:
            raise JobError(f"{weights.location} has no config.json. Name a model's own folder.")
        name, has_code = fields.get("model_type"), "AutoConfig" in fields.get("auto_map", {})
        if name not in CONFIG_MAPPING and not (has_code and weights.trust_remote_code):
            raise JobError(
                f"{weights.location} has the architecture {name!r}, which transformers does not "
                "know. "
                + (
                    "It brings its own code: if you trust that, set `trust_remote_code: true`."
                    if has_code
                    else "Upgrade transformers, or use another model."
                )
            )
        return AutoConfig.from_pretrained(weights.location, **_source(weights))


def read_tokenizer(weights: Weights) -> PreTrainedTokenizerBase:
    with reading("tokenizer", weights):
        tokenizer = AutoTokenizer.from_pretrained(weights.location, **_source(weights))
    # Where the files are absent, transformers makes up a tokenizer of special tokens and a space.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise JobError(
            f"{weights.location} has no tokenizer. Save one there with `tokenizer.save_pretrained`."
        )
    return tokenizer


def read_generation(weights: Weights) -> dict[str, Any]:
    """The checkpoint's own generation settings. Older checkpoints keep them in config.json."""
    location, revision = weights.location, weights.revision or "main"
    with reading("generation settings", weights):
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


def read_model(
    weights: Weights, dtype: torch.dtype, loader: Any, **options: Any
) -> "PreTrainedModel":
    """The model as `loader`, one of transformers' auto classes, gives it."""
    with reading("weights", weights), _quiet():
        model, report = loader.from_pretrained(
            weights.location,
            **_source(weights),
            **options,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused below
        )
    lacking = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    # A bare encoder's pooler comes after the states that we read.
    if absent := sorted(key for key in lacking if not key.startswith("pooler.")):
        raise JobError(
            f"{weights.location} has {len(absent)} missing or misshapen weights, which would be "
            f"random: {', '.join(absent[:5])}{', ...' if len(absent) > 5 else ''}. "
            "Use a complete checkpoint."
        )
    return model


@contextlib.contextmanager
def reading(part: str, weights: Weights) -> Iterator[None]:
    try:
        yield
    except (JobError, MemoryError):
        raise
    except Exception as error:  # the loaders raise every kind of exception for a damaged file
        raise JobError(f"Cannot read the {part} of {weights.location}: {error}") from error


def _source(weights: Weights) -> dict[str, Any]:
    """Unless it is told whether to trust a checkpoint's code, transformers asks on the terminal."""
    return {"revision": weights.revision, "trust_remote_code": weights.trust_remote_code}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Without transformers' table of the task head that we leave out, and the pooler."""
    logging.disable_progress_bar()
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
