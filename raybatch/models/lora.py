"""Applying a LoRA adapter through PEFT. What is left is a plain model of transformers'.

A lone adapter is merged in float32, and then runs as fast as its base. Members over one base share
its tensors, and each adds its low-rank product. One that rewrites its base, as PiSSA does, shares
nothing.
"""

import copy
import importlib.util
import logging
import socket
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from raybatch import files
from raybatch.errors import JobError
from raybatch.models import families, hub, sharing
from raybatch.models.adapter import Adapter
from raybatch.models.int8 import is_quantised

# The others, such as PiSSA, rewrite the base's weights when the adapter is loaded.
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")
_SECOND_COPIES = (".modules_to_save.weight", ".modules_to_save.bias")
_known_to_fit: set[str] = set()  # a check takes a second, and members are mostly alike


class LowRank(nn.Module):
    """W x + B A x, for a W that other models use too.

    PEFT's own layer has a dropout, which would draw from the masks of the model's.
    """

    down: Tensor  # A, [rank, inputs], in float32
    up: Tensor  # B times the scaling, [outputs, rank], in float32

    def __init__(self, layer: Any) -> None:
        super().__init__()
        (name,) = layer.active_adapters
        self.base = layer.get_base_layer()
        self.register_buffer("down", layer.lora_A[name].weight.detach())
        self.register_buffer("up", layer.lora_B[name].weight.detach() * layer.scaling[name])

    @property
    def weight(self) -> Tensor:  # T5 reads its type
        return self.base.weight

    def forward(self, states: Tensor) -> Tensor:
        product = self.base(states)
        if is_quantised(self.base):  # the next such layer would enlarge the last bits
            return product + (states.double() @ self.down.T.double() @ self.up.T.double()).float()
        return (product + states.float() @ self.down.T @ self.up.T).to(product.dtype)


def check(adapter: Adapter, config: PreTrainedConfig) -> None:
    """Raises JobError for an adapter that does not fit. It needs none of the base's weights."""
    shapes = {name: tensor.shape for name, tensor in adapter.tensors.items()}
    if (key := files.digest(adapter.settings, shapes, config.to_json_string())) in _known_to_fit:
        return
    config, weights = copy.deepcopy(config), adapter.weights
    with torch.device("meta"):
        if trained := adapter.model_class(config):
            model = trained(config)
        else:
            loader = families.identify(config, weights).loader
            model = loader.from_config(config, trust_remote_code=weights.trust_remote_code)
    _attach(model, adapter)
    _known_to_fit.add(key)


@torch.no_grad()
def apply(model: Any, adapter: Adapter, dtype: torch.dtype) -> None:
    """Merge in float32, then cast. A model that shares its base keeps its linear layers apart."""
    shares = (
        adapter.weights.sharing
        and adapter.settings.get("init_lora_weights", True) in _HARMLESS_INITS
        and model.config.model_type in families.SEQ2SEQ | families.DECODER_ONLY
    )
    if shares:
        sharing.mark(model, adapter.weights.sharing)
    trainable = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    head, apart = model.get_output_embeddings(), {}
    with sharing.unmarking_changes(model):
        wrapped = _attach(model, adapter)
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, layer in list(model.named_modules()):
        if not isinstance(layer, BaseTunerLayer):
            continue
        # A head is merged, as the networks reach into it.
        if shares and _is_plain(layer) and layer.get_base_layer() is not head:
            apart[name] = LowRank(layer)
            model.set_submodule(name, layer.get_base_layer())
        else:
            _merge(layer, dtype)
    with warnings.catch_warnings(action="ignore"):  # that the layers are merged already
        wrapped.merge_and_unload()  # `unload` would drop `modules_to_save`
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trainable.get(name, True))
    _cast(model, dtype)
    for name, low_rank in apart.items():
        model.set_submodule(name, low_rank)


def listed(keys: Iterable[str]) -> str:
    names = sorted(keys)
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def _attach(model: nn.Module, adapter: Adapter) -> Any:
    """PEFT's model. Raises JobError unless the adapter's tensors are just those that it wants."""
    if importlib.util.find_spec("peft") is None:
        raise JobError(
            f"{adapter.weights.location} is a LoRA adapter, and {socket.gethostname()} lacks PEFT. "
            "Install it on every node: pip install 'raybatch[lora]'"
        )
    import peft

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config = peft.LoraConfig.from_peft_type(**adapter.settings)
        for warning in caught:  # such as of the settings of a newer release
            logging.getLogger("raybatch").warning("PEFT: %s", warning.message)
        try:
            wrapped = peft.get_peft_model(adapter.part_of(model), config)
            report: Any = peft.set_peft_model_state_dict(wrapped, dict(adapter.tensors))
        except KeyError as error:  # one of `modules_to_save`
            raise _misfit(adapter, f"it lacks {error.args[0]}") from error
        except (RuntimeError, ValueError, IndexError) as error:
            raise _misfit(adapter, f"{hub.one_line(error):.400}") from error
    # PEFT saves a resized table that is among `modules_to_save` twice, and reads it once.
    if extra := [key for key in report.unexpected_keys if not key.endswith(_SECOND_COPIES)]:
        raise _misfit(adapter, f"the base has no place for {listed(extra)}")
    if lacking := [key for key in report.missing_keys if ".lora_" in key]:
        raise _misfit(adapter, f"it lacks {listed(lacking)}")
    return wrapped


def _is_plain(layer: Any) -> bool:
    """DoRA, for one, needs the merged weight's norm."""
    is_linear = isinstance(layer.get_base_layer(), nn.Linear | Conv1D)
    is_lora = is_linear and bool(getattr(layer, "lora_A", None))
    return is_lora and not layer.lora_variant and not any(layer.lora_bias.values())


def _merge(layer: Any, dtype: torch.dtype) -> None:
    """Into a copy: another layer may be tied to this one's weight, and is not adapted with it."""
    base = layer.get_base_layer()
    for name, parameter in list(base.named_parameters(recurse=False)):
        setattr(base, name, nn.Parameter(parameter.to(torch.float32, copy=True)))
    layer.merge()
    base.to(dtype)


def _cast(model: Any, dtype: torch.dtype) -> None:
    """As loading would: some buffers, such as rotary frequencies, stay in float32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    if dtype != torch.float32:
        with torch.device("meta"):
            built = model._from_config(copy.deepcopy(model.config), dtype=dtype)
        for name, buffer in model.named_buffers():
            buffer.data = buffer.data.to(built.get_buffer(name).dtype)
    model.config.dtype = dtype


def _misfit(adapter: Adapter, cause: str) -> JobError:
    return JobError(
        f"The adapter {adapter.weights.location} does not fit {adapter.weights.whole.location}: "
        f"{cause.rstrip('. ')}. Use the base that it was trained over, and all of its weights."
    )
