"""Linear layers that multiply 8-bit integers.

Each row of the weights has one scale, and each token's state gets its own scale and zero when it
arrives. So no token's result depends on the other tokens in its batch.
"""

import functools
import logging

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.pytorch_utils import Conv1D

from raybatch.models import kernels, sharing

_TYPICAL_ROWS = 128  # a hint for oneDNN's layout; any number of rows works
_TINY = torch.finfo(torch.float32).tiny
POWER = 0.5


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear | Conv1D) -> None:
        super().__init__()
        weight = linear.weight.detach().float()
        weight = weight.T if isinstance(linear, Conv1D) else weight
        # An input that is large has small weights. Both sides are evened out, as in SmoothQuant
        # (Xiao et al., 2023), but from the weights alone, so that no corpus shapes the model.
        sizes = weight.square().mean(0).sqrt()
        self.balance = sizes.clamp(min=_TINY + 1e-3 * float(sizes.max())) ** POWER
        weight = weight / self.balance
        self.scale = (weight.abs().amax(1) / 127).clamp(min=_TINY)
        levels = weight.div_(self.scale[:, None]).round_().contiguous()
        self.sums = levels.sum(1) * self.scale
        self.weight = sharing.once(linear.weight, "int8", lambda _: _laid_out(levels))
        self.bias = torch.zeros_like(self.scale)
        if linear.bias is not None:
            self.bias += linear.bias.detach()
        self._zeros = torch.zeros(len(levels), dtype=torch.long)  # of the weights' levels

    def forward(self, states: Tensor) -> Tensor:
        levels, scale, zero = quantise(states.reshape(-1, states.shape[-1]).float(), self.balance)
        if self.weight.is_mkldnn:
            product = _onednn_product(levels, self.weight, self.scale, self._zeros)
        elif self.weight.dtype == torch.int8:
            product = signed_product(levels, self.weight)[:, : len(self.scale)] * self.scale
            zero = zero - 128
        else:
            product = levels.float() @ self.weight.T * self.scale
        if kernels.can_take(product):
            product = kernels.rescale(product, scale, zero, self.sums, self.bias)
        else:
            product = product.addr_(zero[:, 0], self.sums, alpha=-1).mul_(scale).add_(self.bias)
        return product.view(*states.shape[:-1], len(self.scale))


def is_quantised(module: nn.Module) -> bool:
    return any(isinstance(child, Int8Linear) for child in module.children())


def quantise(states: Tensor, balance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Levels in uint8, and each row's scale and zero: states * balance ≈ scale (levels - zero)."""
    if kernels.can_take(states):
        return kernels.quantise(states, balance)
    states = states * balance
    low, high = states.amin(1, keepdim=True).clamp(max=0), states.amax(1, keepdim=True).clamp(min=0)
    scale = ((high - low) / 254).clamp(min=_TINY)
    zero = (-low / scale).ceil()
    return states.div_(scale).add_(zero + 0.5).to(torch.uint8), scale, zero


def signed_product(levels: Tensor, weight: Tensor) -> Tensor:
    """(levels - 128) @ weight.T by a GPU's kernel, which wants 17 rows and multiples of 8."""
    signed = (levels ^ 128).view(torch.int8)
    signed = pad(signed, (0, weight.shape[1] - levels.shape[1], 0, max(0, 17 - len(levels))))
    return torch._int_mm(signed, weight.T)[: len(levels)]


def _laid_out(levels: Tensor) -> Tensor:
    """The weights as the device's kernel reads them. A CPU without one multiplies floats."""
    if not levels.is_cpu:
        return pad(levels.to(torch.int8), (0, -levels.shape[1] % 8, 0, -len(levels) % 8))
    return _packed(levels) if has_onednn() else levels


def _packed(levels: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), [_TYPICAL_ROWS, levels.shape[1]])


def _onednn_product(levels: Tensor, weight: Tensor, scale: Tensor, zeros: Tensor) -> Tensor:
    return torch.ops.onednn.qlinear_pointwise.default(
        levels, 1.0, 0, weight, scale, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


@functools.cache
def has_onednn() -> bool:
    """Its operators are private to torch, and overflow on a CPU without VNNI, so they are tried."""
    levels, weight = torch.full((2, 64), 255, dtype=torch.uint8), torch.full((64, 64), 127)
    try:
        product = _onednn_product(levels, _packed(weight), torch.ones(64), torch.zeros(64).long())
        torch.testing.assert_close(product, torch.full((2, 64), 64 * 255 * 127.0))
    except (AssertionError, AttributeError, RuntimeError, TypeError) as error:
        logging.getLogger("raybatch").warning(
            "This CPU cannot multiply int8, so that precision is slower than float32 here: %s",
            str(error).partition("\n")[0],
        )
        return False
    return True
