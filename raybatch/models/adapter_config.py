"""What PEFT's adapter_config.json says, read without PEFT."""

import json
from dataclasses import dataclass
from typing import Any

from raybatch.errors import JobError

NAME = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_BASE_KEYS = ("base_model_name_or_path", "revision")
# None of these can be merged into the base's layers. The last imports any module that it names.
_REFUSED = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")


@dataclass(frozen=True)
class Base:
    """The model that an adapter was trained over, as the trainer named it."""

    name: str
    revision: str | None


def base_of(content: bytes, adapter: str) -> Base:
    """Raises JobError for an adapter that cannot be loaded over any base."""
    fields = _fields(content, adapter)
    if (kind := fields.get("peft_type")) != "LORA":
        raise JobError(
            f"{adapter} is a PEFT adapter of the kind {kind}, and only LoRA is supported. If PEFT "
            "can merge it, save the result of `merge_and_unload()` and name that."
        )
    if refused := [key for key in _REFUSED if fields.get(key)]:
        raise JobError(
            f"The adapter {adapter} sets `{refused[0]}`, which is not supported. Use a LoRA "
            "adapter that can be merged into its base."
        )
    name, revision = (str(fields.get(key) or "") for key in _BASE_KEYS)
    return Base(name, revision or None)


def without_base(content: bytes, adapter: str) -> dict[str, Any]:
    """For a fingerprint, which must not change when the base moves."""
    return {key: value for key, value in _fields(content, adapter).items() if key not in _BASE_KEYS}


def _fields(content: bytes, adapter: str) -> dict[str, Any]:
    try:
        return {**json.loads(content)}
    except (ValueError, TypeError) as error:
        raise JobError(f"Cannot read the {NAME} of {adapter}: {error}") from error
