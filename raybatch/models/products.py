"""The linear layers of products.c, for x86 CPUs with AVX2 or more.

A layer is one call, whatever its number of rows, where oneDNN prepares a kernel for each. In int8
that call also quantises and rescales. Without VNNI, oneDNN's int8 sums overflow.
"""

import ctypes
import functools
from collections.abc import Callable
from enum import IntEnum
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from raybatch.models import compiler, kernels
from raybatch.models.compiler import COUNT, FLOATS, Pointer

MOST_LEVELS = 1 << 15  # in a row, so that their sum fits in 32 bits

_SOURCE = Path(__file__).with_suffix(".c")


class Activation(IntEnum):
    NONE, RELU, GELU = range(3)  # as in products.c


def available() -> bool:
    return _is_wanted() and compiler_fault() is None


@functools.cache
def compiler_fault() -> str | None:
    """Why these cannot be compiled where the other kernels can, as with an old compiler."""
    if not _is_wanted():
        return None
    return compiler.fault_of(lambda: (_kernel(torch.float32), _kernel(torch.int8)))


def _is_wanted() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2")) and kernels.available()


class PanelLinear(nn.Module):
    """A layer in float32 or int8, which may also apply the activation that follows it."""

    def __init__(
        self, weight: Tensor, width: int, by_output: Tensor, *by_input: Tensor, dtype: torch.dtype
    ) -> None:
        """`weight` is the matrix's `panels`, and the result is rounded to `dtype`.

        `by_output` is the bias, or in int8 the stack of the bias, the scales and the sums. In int8,
        `by_input` are the balance and the mean.
        """
        super().__init__()
        self.weight, self.activation = weight, Activation.NONE
        self._width, self._outputs, self._dtype = width, by_output.shape[-1], dtype
        self._numbers = weight, pad(by_output, (0, -self._outputs % weight.shape[2])), *by_input

    def forward(self, states: Tensor) -> Tensor:
        (*shape, width), outputs = states.shape, self._outputs
        if width != self._width or not states.is_cpu:
            got = f"{width} on {states.device}"
            raise ValueError(f"A CPU's layer of width {self._width} got states of width {got}.")
        if states.dtype != torch.float32 or not states.is_contiguous():
            states = states.float().contiguous()
        product, rows = compiler.empty(*shape, outputs), states.numel() // width
        multiply = _kernel(self.weight.dtype)[0]
        multiply(states, *self._numbers, rows, width, outputs, self.activation, product)
        return product if self._dtype == torch.float32 else product.to(self._dtype)


def panels(matrix: Tensor) -> Tensor:
    """Weights in float32 or int8, [outputs, width], as the products read them."""
    _function, panel, depth = _kernel(matrix.dtype)
    if any(lacking := (0, -matrix.shape[1] % depth, 0, -len(matrix) % panel)):
        matrix = pad(matrix, lacking)
    return (
        matrix.reshape(len(matrix) // panel, panel, -1, depth)
        .transpose(1, 2)
        .clone(memory_format=torch.contiguous_format)
    )


@functools.cache
def _kernel(dtype: torch.dtype) -> tuple[Callable[..., None], int, int]:
    """The function, the outputs in a panel, and the weights of one output in a step."""
    is_int8 = dtype == torch.int8
    library = compiler.library(_SOURCE, INTEGERS=int(is_int8))
    types = (
        FLOATS,
        Pointer(dtype),
        *[FLOATS] * (3 if is_int8 else 1),
        *[COUNT] * 3,
        ctypes.c_int,
        FLOATS,
    )
    panel, depth = (ctypes.c_int.in_dll(library, n).value for n in ("panel_outputs", "step_depth"))
    return compiler.declared(library.linear, *types, allocates=True), panel, depth
