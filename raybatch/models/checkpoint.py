"""Reads a checkpoint's files. Its own code runs only if trusted, and nothing is ever asked."""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)
from transformers.models.auto import tokenization_auto
from transformers.utils import GENERATION_CONFIG_NAME, logging

from raybatch.errors import JobError, RaybatchError, RunError
from raybatch.models import hub
from raybatch.models.spec import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENIZER_FILES = ("added_tokens.json", "special_tokens_map.json", "chat_template.jinja")
# In the order in which transformers looks for them.
_WEIGHTS_FILES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)


def read_json(weights: Weights, name: str, kind: type = dict) -> Any:
    """Empty if the checkpoint has no such file."""
    with reading(name, weights):
        path = hub.find(weights, name)
        content = json.loads(path.read_bytes()) if path else kind()
        if not isinstance(content, kind):
            raise TypeError(f"it holds a {type(content).__name__}, not a {kind.__name__}")
        return content


def read_config(weights: Weights) -> PreTrainedConfig:
    with reading("configuration", weights):
        if not (fields := read_json(weights, "config.json")):
            raise JobError(f"{weights.location} has no config.json. Name a model's own folder.")
        if not all(isinstance(head, str) for head in fields.get("architectures") or ()):
            raise TypeError("`architectures` is not a list of names")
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
        source = _source(weights, is_fetched=_fetch_tokenizer(weights))
        tokenizer = AutoTokenizer.from_pretrained(weights.location, **source)
        if not isinstance(tokenizer.model_max_length, int | float):
            raise TypeError("`model_max_length` is not a number")
    # Where the files are absent, transformers makes up a tokenizer of special tokens and a space.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise JobError(
            f"{weights.location} has no tokenizer. Save one there with `tokenizer.save_pretrained`."
        )
    return tokenizer


def read_generation(weights: Weights) -> dict[str, Any]:
    """The checkpoint's own generation settings. Older checkpoints keep them in config.json."""
    with reading("generation settings", weights):
        if hub.find(weights, GENERATION_CONFIG_NAME):
            config = GenerationConfig.from_dict(read_json(weights, GENERATION_CONFIG_NAME))
        else:
            config = GenerationConfig.from_model_config(read_json(weights, "config.json"))
    return {name: value for name, value in config.to_dict().items() if value is not None}


def read_model(
    weights: Weights, dtype: torch.dtype, loader: Any, **options: Any
) -> "PreTrainedModel":
    """The model as `loader`, one of transformers' auto classes, gives it."""
    with reading("weights", weights), _quiet():
        _fetch_weights(weights)
        if loader in (AutoModelForCausalLM, AutoModelForSeq2SeqLM):
            read_json(weights, GENERATION_CONFIG_NAME)  # they would pass over a damaged one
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
    except (RaybatchError, MemoryError):
        raise
    except Exception as error:  # the loaders raise every kind of exception for a damaged file
        cause = f"{type(error).__name__}: {hub.one_line(error)}"
        kind = RunError if hub.is_outage(error) else JobError
        raise kind(f"Cannot read the {part} of {weights.location}: {cause}") from error


def _fetch_tokenizer(weights: Weights) -> bool:
    """Whether transformers needs nothing more. Without a vocabulary it asks the hub for one."""
    own, config = read_json(weights, "tokenizer_config.json"), read_json(weights, "config.json")
    usual = tokenization_auto.TOKENIZER_MAPPING_NAMES.get(config.get("model_type"))
    name = own.get("tokenizer_class") or config.get("tokenizer_class") or usual
    kind = (name and tokenization_auto.tokenizer_class_from_name(name)) or TokenizersBackend
    is_whole = bool(hub.find(weights, "tokenizer.json")) and issubclass(kind, TokenizersBackend)
    for file in (*_TOKENIZER_FILES, *own.get("fast_tokenizer_files", ())):
        hub.find(weights, file)
    found = [] if is_whole else [hub.find(weights, f) for f in kind.vocab_files_names.values()]
    return is_whole or any(found)


def _fetch_weights(weights: Weights) -> None:
    named = read_json(weights, "config.json").get("transformers_weights")
    first = next((n for n in ([named] if named else _WEIGHTS_FILES) if hub.find(weights, n)), "")
    if first.endswith(".json"):
        for shard in sorted(set(read_json(weights, first)["weight_map"].values())):
            if not hub.find(weights, shard):
                raise FileNotFoundError(f"the shard {shard} is missing")


def _source(weights: Weights, *, is_fetched: bool = True) -> dict[str, Any]:
    """Unless it is told whether to trust a checkpoint's code, transformers asks on the terminal."""
    return {
        "revision": weights.revision,
        "trust_remote_code": weights.trust_remote_code,
        "local_files_only": is_fetched and not weights.trust_remote_code,  # it fetches the code
    }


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
