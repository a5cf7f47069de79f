"""The matrix products of products.c, for CPUs on which oneDNN is slow or wrong.

Without AVX-512, oneDNN leaves float32 weights unpacked. Without VNNI, its int8 sums overflow.
"""

import functools
import logging
import subprocess
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad

from raybatch.models import compiler, kernels

MOST_LEVELS = 1 << 16  # in a row: their sum must fit in 32 bits, and their panel on the stack

_SOURCE = Path(__file__).with_suffix(".c")
_PANEL = 16  # as in products.c


def available() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2")) and kernels.available() and _compiles()


@functools.cache
def _compiles() -> bool:
    try:
        compiler.library(_SOURCE, INTEGERS=0)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "") or str(error)
        logging.getLogger("raybatch").info("The model would run faster with AVX2: %s", cause)
        return False
    return True


def panels(matrix: Tensor) -> Tensor:
    """Weights in float32 or int8, [outputs, width], as the products read them."""
    step = 2 if matrix.dtype == torch.int8 else 1
    if any(lacking := (0, matrix.shape[1] % step, 0, -len(matrix) % _PANEL)):
        matrix = pad(matrix, lacking)
    return (
        matrix.reshape(len(matrix) // _PANEL, _PANEL, -1, step)
        .transpose(1, 2)
        .clone(memory_format=torch.contiguous_format)
    )


def of_floats(states: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """states @ matrix.T + bias, where `weight` is the matrix's `panels`."""
    return _multiply(states.float(), weight, bias)


def of_levels(levels: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """levels @ matrix.T * scale, for levels in uint8."""
    even = pad(levels, (0, 1)) if levels.shape[1] % 2 else levels
    return _multiply(even.to(torch.int16), weight, scale)


def _multiply(rows: Tensor, weight: Tensor, last: Tensor) -> Tensor:
    _panels, steps, _outputs, step = weight.shape
    if rows.shape[1] != steps * step or not rows.is_cpu:
        got = f"{rows.shape[1]} on {rows.device}"
        raise ValueError(f"A CPU's layer of width {steps * step} got states of width {got}.")
    product = compiler.empty(len(rows), len(last))
    given = rows.contiguous(), weight, last, len(rows), steps, len(last)
    compiler.call(compiler.library(_SOURCE, INTEGERS=step - 1).multiply, *given, product)
    return product
