"""A classifier's class probabilities, with dropout off or on."""

import contextlib
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel

from raybatch.engine.batched import Batch
from raybatch.engine.pretrained import PretrainedRunner
from raybatch.errors import JobError
from raybatch.models import checkpoint, families
from raybatch.models.dropout import DropoutMasks, row_keys
from raybatch.models.inputs import Frame, Input, Reader, collate
from raybatch.models.spec import EngineSpec
from raybatch.passes import Pass


class ClassifierBatch(Batch["Classifier"]):
    """Goes through the model once, however many passes ask."""

    _found: tuple[Tensor, float] | None = None  # the logits, and the seconds that they took

    def states(self) -> tuple[Tensor, Tensor]:
        """The last layer's, and which of them are not padding."""
        start = time.perf_counter()
        states, is_token, logits = self.runner.states_and_logits(self.rows)
        self._found = logits.cpu(), time.perf_counter() - start
        return states, is_token

    def logits(self) -> Tensor:
        return self._found[0] if self._found else self.runner.logits(self.rows)

    def log_probabilities(self) -> np.ndarray:
        self.spared += self._found[1] if self._found else 0
        return _log_softmax(self.logits())


class Classifier(PretrainedRunner):
    batch_class = ClassifierBatch
    auto_class = AutoModelForSequenceClassification

    @classmethod
    def inspect(cls, spec: EngineSpec) -> tuple[PreTrainedConfig, Reader]:
        config, location = checkpoint.read_config(spec.model), spec.model.location
        heads = config.architectures or ()
        if heads and not any("SequenceClassification" in head for head in heads):
            raise JobError(
                f"{location} is a {heads[0]}, not a text classifier. Name a sequence "
                "classification checkpoint, or train one with `raybatch train --kind classifier`."
            )
        kind = getattr(config, "problem_type", None)
        if len(config.id2label or ()) < 2 or kind not in (None, "single_label_classification"):
            raise JobError(
                f"{location} is made for {kind or 'regression'}, so it gives no distribution over "
                "classes. Use a classifier that picks one of two or more."
            )
        return config, reader(spec, config)

    @classmethod
    def check(cls, specs: Sequence[EngineSpec], passes: Collection[Pass]) -> None:
        configs = {spec.model.location: cls.checked(spec)[0] for spec in specs}
        _check_same_labels(configs)
        for location, config in configs.items():
            if any(name.dropout for name in passes) and not has_dropout(config):
                raise JobError(
                    f"{location} has a dropout rate of 0, so its dropout samples would all be the "
                    "same. Leave `meta` and `meta_mc_bald` out, or use a classifier with dropout."
                )

    def classify_with_dropout(self, rows: Sequence[Input], sample: int) -> np.ndarray:
        keys = row_keys([row.ids for row in rows], self.spec.seed, sample).to(self.device)
        with _dropout_on(self.model), _Dropping(keys):
            return self.classify(rows)

    def classify(self, rows: Sequence[Input]) -> np.ndarray:
        """Log probabilities, [rows, classes]."""
        return _log_softmax(self.logits(rows))

    def logits(self, rows: Sequence[Input]) -> Tensor:
        with _padding(self.model.config, rows) as padding:
            return self.call(collate(rows, padding, self.device)).logits

    def states_and_logits(self, rows: Sequence[Input]) -> tuple[Tensor, Tensor, Tensor]:
        """The last layer's states, which of them are not padding, and the logits."""
        with _padding(self.model.config, rows) as padding:
            batch = collate(rows, padding, self.device)
            output = self.call(batch, output_hidden_states=True)
        layers = output.get("decoder_hidden_states") or output.hidden_states
        return layers[-1], batch["attention_mask"].bool(), output.logits


def _log_softmax(logits: Tensor) -> np.ndarray:
    # In float32 the softmax would round the probability of every confident class to 1.
    return logits.cpu().double().log_softmax(-1).float().numpy()


def reader(spec: EngineSpec, config: PreTrainedConfig) -> Reader:
    tokenizer = checkpoint.read_tokenizer(spec.model)
    window = families.window(config, tokenizer, spec.max_input_tokens)
    return Reader(tokenizer, window, Frame.of(tokenizer, 1), Frame.of(tokenizer, 2))


def has_dropout(config: PreTrainedConfig) -> bool:
    rates = (v for key, v in config.to_dict().items() if "dropout" in key or key.endswith("pdrop"))
    return any(rates)


def _check_same_labels(configs: Mapping[str, PreTrainedConfig]) -> None:
    labels = {
        name: [label for _, label in sorted((config.id2label or {}).items())]
        for name, config in configs.items()
    }
    for (one, ours), (other, theirs) in itertools.pairwise(labels.items()):
        if ours != theirs:
            raise JobError(
                f"The checkpoints have different labels: {one} has {ours!s:.200} and {other} has "
                f"{theirs!s:.200}. Train all the seeds on the same data."
            )


@contextlib.contextmanager
def _padding(config: PreTrainedConfig, rows: Sequence[Input]) -> Iterator[int]:
    """GPT-2 has no padding token, and classifies at the last token that is none.

    So any token serves, for one batch, if no row ends in it.
    """
    own = config.pad_token_id
    if own is None:
        ends = {row.ids[-1] for row in rows}
        config.pad_token_id = next(token for token in itertools.count() if token not in ends)
    try:
        yield config.pad_token_id
    finally:
        config.pad_token_id = own


@contextlib.contextmanager
def _dropout_on(model: nn.Module) -> Iterator[None]:
    """Training mode without LayerDrop, and attention whose dropout `_Dropping` can reach."""
    stacks = {
        m: m.config._attn_implementation for m in model.modules() if isinstance(m, PreTrainedModel)
    }
    model.train()
    for stack in stacks:
        stack.training = False  # it is a stack that skips layers
        stack.config._attn_implementation = "eager"
    try:
        yield
    finally:
        model.eval()
        for stack, implementation in stacks.items():
            stack.config._attn_implementation = implementation


class _Dropping(TorchFunctionMode):
    """Gives every dropout of one forward pass its masks from `DropoutMasks`."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__()
        self._rows, self._masks = len(keys), DropoutMasks(keys, decoder=False)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not nn.functional.dropout:
            return function(*args, **(kwargs or {}))
        states, rate = args[0], kwargs["p"]
        if rate == 0 or len(states) != self._rows:  # DeBERTa's position table belongs to no row
            return states
        # [rows, units] and [rows, positions, units] are as attention with one head.
        heads, positions, units = (1, 1, *states.shape[1:])[-3:]
        kept = self._masks.for_attention(rate, heads, positions, units)
        return states * kept.reshape(states.shape).to(states.dtype)
