"""The loops of kernels.c, which do on a CPU in one pass over memory what takes torch several.

Each has a twin in torch where it is called, for GPUs and for machines with no C compiler. They
compile in a second. `torch.compile` is not used: it takes a minute over these loops, and its
attention is no faster than torch's own.
"""

import ctypes
import functools
import logging
import subprocess
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from raybatch.models.compiler import call, empty, library

MOST_KEYS = 1 << 14  # their weights lie on a thread's stack
MOST_WANTED = 64  # the best tokens are sorted by insertion

_SOURCE = Path(__file__).with_suffix(".c")


def can_take(numbers: Tensor) -> bool:
    return numbers.is_cpu and numbers.dtype in (torch.float32, torch.bfloat16) and available()


@functools.cache
def available() -> bool:
    try:
        _library(torch.float32)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", "") or str(error)
        logging.getLogger("raybatch").info(
            "The model would run faster with a C compiler that has OpenMP, such as gcc: %s",
            cause.strip().partition("\n")[0],
        )
        return False
    return True


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scaling: float) -> Tensor:
    """softmax(scaling * query @ key.mT + mask) @ value, on [inputs, heads, rows, width]."""
    inputs, heads, queries, width = query.shape
    if lacking := -width % 16:
        query, key, value = (torch.nn.functional.pad(x, (0, lacking)) for x in (query, key, value))
        return attend(query, key, value, mask, scaling)[..., :width]
    keys = key.shape[2]
    output = query.new_empty(inputs, queries, heads, width).transpose(1, 2)
    if not query.dtype == key.dtype == value.dtype:  # as under a caller's autocast
        key, value = key.to(query.dtype), value.to(query.dtype)
    mask = mask.to(query.dtype).expand(inputs, heads, queries, keys)
    tensors = [_by_rows(x) for x in (query, key, value, mask, output)]
    strides = [stride for x in tensors for stride in x.stride()[:3]]
    arguments = tensors, strides, inputs, heads, queries, keys, float(scaling)
    call(_library(query.dtype, width).attend, *arguments)
    return output


def top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)`, in float32."""
    scores, (rows, size) = _by_rows(scores), scores.shape
    best, token = empty(rows, count), empty(rows, count, dtype=torch.long)
    call(_library(scores.dtype).top_k, scores, rows, scores.stride(0), size, count, best, token)
    return best, token


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """`logits.log_softmax(-1).topk(count)`, and each row's entropy."""
    logits, (rows, size) = _by_rows(logits), logits.shape
    found = empty(rows, count), empty(rows, count, dtype=torch.long), empty(rows)
    call(_library(logits.dtype).likeliest, logits, rows, logits.stride(0), size, count, *found)
    return found


def mix(logits: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `reduction.mix` gives."""
    logits, (rows, size), members = list(map(_by_rows, logits)), logits[0].shape, len(logits)
    found = empty(rows, members), empty(rows, size), empty(rows, 3, 2)
    given = logits, [own.stride(0) for own in logits], rows, members, size, weights.contiguous()
    call(_library(logits[0].dtype).mix, *given, *found)
    return found


def quantise(states: Tensor, balance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """What `int8.quantise` gives."""
    rows, width = states.shape
    found = empty(rows, width, dtype=torch.uint8), empty(rows, 3)
    call(_library(torch.float32).quantise, states.contiguous(), balance, mean, rows, width, *found)
    return found


def rescale(product: Tensor, terms: Tensor, sums: Tensor, bias: Tensor) -> Tensor:
    """What `int8.rescale` gives."""
    call(_library(torch.float32).rescale, product, terms, sums, bias, *product.shape)
    return product


def _by_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _library(dtype: torch.dtype, width: int = 64) -> ctypes.CDLL:
    return library(_SOURCE, BFLOAT16=int(dtype == torch.bfloat16), WIDTH=width)
