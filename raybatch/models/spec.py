"""What an engine is asked to load and how it is to run, as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True)
class Weights:
    """A checkpoint as transformers loads it."""

    location: str  # a hub id or a local folder
    revision: str | None = None


@dataclass(frozen=True)
class EngineSpec:
    model: Weights
    prompt: str = "{text}"
    max_input_tokens: int | None = None  # None: the model's own window
    pool_tokens: Literal["mean", "max"] = "mean"
    pool_layers: Literal["last", "all"] = "last"
    generation: Mapping[str, Any] = field(default_factory=dict)  # by `GenerationConfig`'s names
    members: tuple[Weights, ...] = ()
    dropout_members: int = 0
    samples: int = 10  # dropout decodings a row, for `Pass.SAMPLES`
    precision: Precision = "float32"
    seed: int = 0

    @property
    def ensemble_size(self) -> int:
        return len(self.members) or self.dropout_members
