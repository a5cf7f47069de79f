"""Linear layers that multiply 8-bit integers, on a CPU.

Each row of the weights has one scale, and each token's state gets its own scale and zero when it
arrives. So no token's result depends on the other tokens in its batch.

A few large numbers in a state would leave the others few levels. Three changes that leave the exact
product as it is make them smaller. They read only the weights, so no corpus shapes the model.

- What all rows of the weights have in common is multiplied apart, in float32.
- A large input tends to have small weights, so it is scaled down and they are scaled up
  (SmoothQuant; Xiao et al., 2023).
- A Hadamard matrix spreads each number over 16 (QuaRot; Ashkboos et al., 2024).
"""

import functools
import logging

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from raybatch.models import kernels, products, sharing

_TYPICAL_ROWS = 128  # a hint for oneDNN's layout; any number of rows works
_TINY = torch.finfo(torch.float32).tiny
_MIXED = 16  # the size of the Hadamard matrix, as in levels.c


def int8_layer(linear: nn.Linear | Conv1D) -> nn.Module:
    """The fastest layer that this CPU has. All give the same sums, up to rounding."""
    weight = linear.weight.detach().float()
    weight = weight.T if isinstance(linear, Conv1D) else weight
    width, mean = weight.shape[1], weight.mean(0)
    weight = weight - mean
    sizes = torch.linalg.vector_norm(weight, dim=0)
    balance = (sizes / sizes.max().clamp(min=_TINY)).clamp(min=1e-3) ** 0.75
    weight = _mixed(weight.div_(balance))
    scale = (weight.abs().amax(1) / 127).clamp(min=_TINY)
    levels = weight.div_(scale[:, None]).round_()
    scale /= 1 if width % _MIXED else _MIXED
    bias = torch.zeros_like(scale) if linear.bias is None else linear.bias.detach().float()
    by_output = torch.stack([bias, scale, levels.sum(1) * scale])

    # Of the instructions that multiply int8, only oneDNN has Intel's AMX, which is the fastest.
    has_amx = torch.cpu.get_capabilities().get("amx_int8") and has_onednn()
    if not has_amx and width <= products.MOST_LEVELS and products.available():
        panels = sharing.once(
            linear.weight, "int8 panels", lambda _: products.panels(levels.to(torch.int8))
        )
        return products.PanelLinear(panels, width, by_output, balance, mean, dtype=torch.float32)
    if not has_onednn():
        _warn_of_floats()
    packed = sharing.once(
        linear.weight, "int8", lambda _: _packed(levels) if has_onednn() else levels
    )
    return Int8Linear(packed, by_output, balance, mean)


class Int8Linear(nn.Module):
    """The product is oneDNN's, or else one of floats."""

    def __init__(self, weight: Tensor, by_output: Tensor, balance: Tensor, mean: Tensor) -> None:
        super().__init__()
        self.weight, self.balance, self.mean = weight, balance, mean
        self.bias, self.scale, self.sums = by_output
        self._zeros = torch.zeros_like(self.scale, dtype=torch.long)  # of the weights' levels

    def forward(self, states: Tensor) -> Tensor:
        rows = states.reshape(-1, states.shape[-1]).float()
        levels, terms = quantise(rows, self.balance, self.mean)
        if self.weight.is_mkldnn:
            # oneDNN spends milliseconds on each number of rows that is new to it.
            count = len(rows) + -len(rows) % (16 if len(rows) > 32 else 1)
            levels = pad(levels, (0, 0, 0, count - len(rows))) if count > len(rows) else levels
            product = _onednn_product(levels, self.weight, self.scale, self._zeros)[: len(rows)]
        else:
            product = levels.float() @ self.weight.T * self.scale
        scale, zero, common = terms.split(1, dim=1)
        product.addcmul_(zero, self.sums, value=-1).mul_(scale).add_(common).add_(self.bias)
        return product.view(*states.shape[:-1], -1)


def is_quantised(module: nn.Module) -> bool:
    return any(
        isinstance(layer, Int8Linear)
        or (isinstance(layer, products.PanelLinear) and layer.weight.dtype == torch.int8)
        for layer in module.modules()
    )


def quantise(states: Tensor, balance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Levels in uint8, and each row's scale, zero and product with `mean`, [rows, 3].

    A row, balanced and mixed, is about scale * (levels - zero).
    """
    if kernels.can_take(states):
        return kernels.quantise(states, balance, mean)
    mixed = _mixed(states * balance)
    low, high = mixed.amin(1, keepdim=True).clamp(max=0), mixed.amax(1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 254).clamp(min=_TINY)
    zero, common = (-low / scale).ceil(), (states * mean).sum(1, keepdim=True)
    return mixed.div_(scale).add_(zero + 0.5).to(torch.uint8), torch.cat([scale, zero, common], 1)


def _mixed(rows: Tensor) -> Tensor:
    """By the fast Walsh-Hadamard transform, which multiplies products by `_MIXED`."""
    rows, blocks = rows.contiguous(), 1
    while blocks < _MIXED and rows.shape[1] % _MIXED == 0:
        first, second = rows.view(len(rows), blocks, 2, -1).unbind(2)
        first[:], second[:] = first + second, first - second
        blocks *= 2
    return rows


@functools.cache
def _warn_of_floats() -> None:
    logging.getLogger("raybatch").warning(
        "This CPU cannot multiply int8, so that precision is slower than float32 here."
        " It needs VNNI instructions, or AVX2 and a C compiler."
    )


def _packed(levels: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), [_TYPICAL_ROWS, levels.shape[1]])


def _onednn_product(levels: Tensor, weight: Tensor, scale: Tensor, zeros: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise.default(
        levels, 1.0, 0, weight, scale, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@functools.cache
def has_onednn() -> bool:
    """Its operators are private to torch, and overflow on a CPU without VNNI, so they are tried."""
    ones = torch.ones(64, 64, dtype=torch.float32, device="cpu")
    levels, zeros = (255 * ones[:2]).to(torch.uint8), 0 * ones[0].long()
    try:
        product = _onednn_product(levels, _packed(127 * ones), ones[0], zeros)
    except (AttributeError, RuntimeError, TypeError) as error:
        logging.getLogger("raybatch").debug("oneDNN cannot multiply int8 here: %s", error)
        return False
    return torch.equal(product, 64 * 255 * 127 * ones[:2])
