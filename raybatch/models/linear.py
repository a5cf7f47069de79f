"""Linear layers whose weights are packed once, into the layout that a CPU's kernel reads."""

import ctypes
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation
from transformers.pytorch_utils import Conv1D

from raybatch.models import products, sharing
from raybatch.models.device import native_precision
from raybatch.models.int8 import int8_layer
from raybatch.models.products import Activation, PanelLinear

_TYPICAL_ROWS = 128  # a hint for the layout; any number of rows works
_LAYERS_A_TRIM = 32
_ACTIVATIONS = {nn.ReLU: Activation.RELU, GELUActivation: Activation.GELU}
# transformers' names for a linear layer, and for the activation that is applied to it and no other.
_ACTIVATED = {
    "wi": "act",
    "fc1": "activation_fn",
    "dense": "intermediate_act_fn",
    "lin1": "activation",
}


class PackedLinear(nn.Module):
    """oneDNN's. A CPU without bfloat16 multiplies the same numbers in float32, and rounds.

    That is the arithmetic of a CPU that has it, and faster than oneDNN's own emulation.
    """

    def __init__(self, linear: nn.Linear | Conv1D) -> None:
        super().__init__()
        self._dtype = linear.weight.dtype
        working = self._dtype if native_precision("cpu") == "bfloat16" else torch.float32

        def pack(weight: Tensor) -> Tensor:
            if isinstance(linear, Conv1D):  # GPT-2's linear layer, with its weight transposed
                weight = weight.T.contiguous()
            return torch.ops.mkldnn._reorder_linear_weight(
                weight.detach().to(working), _TYPICAL_ROWS
            )

        self.weight = sharing.once(linear.weight, "packed", pack)
        self.bias = None if linear.bias is None else linear.bias.detach().to(working, copy=True)

    def forward(self, states: Tensor) -> Tensor:
        states = states.to(self.weight.dtype)
        product = torch.ops.mkldnn._linear_pointwise(states, self.weight, self.bias, "none", [], "")
        return product.to(self._dtype)


def panel_layer(linear: nn.Linear | Conv1D) -> PanelLinear:
    """It multiplies in float32, and rounds the result to the layer's type."""
    matrix = linear.weight.detach().T if isinstance(linear, Conv1D) else linear.weight.detach()
    weight = sharing.once(linear.weight, "panels", lambda _: products.panels(matrix.float()))
    bias = matrix.new_zeros(len(matrix)) if linear.bias is None else linear.bias.detach()
    return PanelLinear(weight, matrix.shape[1], bias.float(), dtype=matrix.dtype)


def prefers_panels(device: torch.device, dtype: torch.dtype) -> bool:
    """Only oneDNN has the instructions that multiply bfloat16."""
    if device.type != "cpu":
        return False
    return (dtype == torch.float32 or native_precision("cpu") == "float32") and products.available()


@functools.cache
def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    """The operators are private to torch, so they are tried before they are relied on."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    layer = nn.utils.skip_init(nn.Linear, 8, 8, dtype=dtype)
    for parameter in layer.parameters():
        nn.init.ones_(parameter)
    try:
        product = PackedLinear(layer)(torch.ones(2, 8, dtype=dtype))
        torch.testing.assert_close(product, torch.full((2, 8), 9, dtype=dtype))
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        logging.getLogger("raybatch").warning("Linear layers run without oneDNN: %s", cause)
        return False
    return True


def speed_up(
    network: nn.Module, device: torch.device, dtype: torch.dtype, *, int8: bool = False
) -> None:
    """Put the fastest linear layers of this precision in the place of the network's own."""
    if int8:
        _replace_layers(network, int8_layer)
    elif prefers_panels(device, dtype):
        _replace_layers(network, panel_layer)
    elif can_pack(device, dtype):
        _replace_layers(network, PackedLinear)
    _fuse_activations(network)


def _fuse_activations(network: nn.Module) -> None:
    """The layer applies its activation to sums that are still in the nearest cache."""
    for module in list(network.modules()):
        for name, follower in _ACTIVATED.items():
            layer, kind = getattr(module, name, None), type(getattr(module, follower, None))
            if isinstance(layer, PanelLinear) and kind in _ACTIVATIONS:
                layer.activation = _ACTIVATIONS[kind]
                setattr(module, follower, nn.Identity())


def _replace_layers(network: nn.Module, replacement: Callable[[Any], nn.Module]) -> None:
    places = [
        (module, name)
        for module in network.modules()
        for name, child in module.named_children()
        if isinstance(child, nn.Linear | Conv1D)
    ]
    for number, (module, name) in enumerate(places):
        setattr(module, name, replacement(getattr(module, name)))
        if (len(places) - number) % _LAYERS_A_TRIM == 1:
            _trim_heap()
    # While any tensor points into the checkpoint's mapped file, all that was read stays in memory.
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data = tensor.data.clone()


def _trim_heap() -> None:
    """glibc keeps the gaps that temporaries leave among the new weights, which can be gigabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
