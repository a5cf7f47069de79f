"""C loops that do on a CPU in one pass over memory what takes torch several.

Each has a twin in torch where it is called, for GPUs and for machines with no C compiler.
`benchmarks.kernels` shows what each gains. `torch.compile` is not used: it takes a minute over
these loops, and its attention is no faster than torch's own.
"""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from raybatch.models import compiler
from raybatch.models.compiler import COUNT, FLOATS, Pointer, empty

MOST_WANTED = 64  # the best tokens are sorted by insertion

_DTYPES = torch.float32, torch.bfloat16
_ATTENTION_DTYPES = (*zip(_DTYPES, _DTYPES, strict=True), _DTYPES)  # of the queries and the keys


def can_take(numbers: Tensor) -> bool:
    return numbers.is_cpu and numbers.dtype in _DTYPES and available()


@functools.cache
def available() -> bool:
    """Whether the kernels are wanted and work. The first call compiles all of them."""
    return os.environ.get("RAYBATCH_KERNELS") != "0" and compiler_fault() is None


@functools.cache
def compiler_fault() -> str | None:
    """Why the kernels cannot be compiled, if they are wanted and cannot."""
    if os.environ.get("RAYBATCH_KERNELS") == "0":
        return None
    return compiler.fault_of(_load_all)


def _load_all() -> None:
    for dtypes in _ATTENTION_DTYPES:
        _attention(*dtypes)
    for dtype in _DTYPES:
        _functions(dtype)
        _unpadded_attention(dtype)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    bias: Tensor | None,
    scaling: float,
    *,
    is_step: bool,
) -> Tensor:
    """softmax(scaling * query @ key.mT + mask + bias) @ value, on [inputs, heads, rows, width].

    In a step, which has few queries, each number of `bias` may stand for several keys in a row.
    """
    (inputs, heads, queries, width), keys, dtype = query.shape, key.shape[2], query.dtype
    if lacking := -width % 16:
        query, key, value = (torch.nn.functional.pad(x, (0, lacking)) for x in (query, key, value))
        return attend(query, key, value, mask, bias, scaling, is_step=is_step)[..., :width]
    bias = query.new_zeros(1 if is_step else keys) if bias is None else bias
    slots = keys // bias.shape[-1]
    if mask.shape[-1] != keys or slots * bias.shape[-1] != keys or (slots > 1 and not is_step):
        raise ValueError(f"A mask {mask.shape} and a bias {bias.shape} do not fit {keys} keys.")
    output = query.new_empty(inputs, queries, heads, width).transpose(1, 2)
    mask, bias = (_by_rows(x, dtype).expand(inputs, heads, queries, -1) for x in (mask, bias))
    cached = torch.bfloat16 if key.dtype == value.dtype == torch.bfloat16 else dtype
    tensors = [_by_rows(query, dtype), mask, bias, output]
    cache = [_by_rows(key, cached), _by_rows(value, cached)]
    strides = _counts([stride for x in tensors + cache for stride in x.stride()[:3]])
    sizes = inputs, heads, queries, keys, slots, width
    _attention(dtype, cached)(tensors, cache, strides, *sizes, scaling, is_step)
    return output


def attend_unpadded(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, heads: int, scaling: float
) -> Tensor:
    """`attend` within each text of [tokens, heads * width], where the width is a multiple of 16.

    `starts` has each text's first token, and then the end.
    """
    output = empty(*query.shape, dtype=query.dtype)
    given = query.contiguous(), key.contiguous(), value.contiguous(), starts, len(starts) - 1
    _unpadded_attention(query.dtype)(*given, heads, query.shape[1] // heads, scaling, output)
    return output


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """`logits.log_softmax(-1).topk(count)`, and each row's entropy."""
    logits, (rows, size) = _by_rows(logits, logits.dtype), logits.shape
    results = empty(rows, count), empty(rows, count, dtype=torch.long), empty(rows)
    _functions(logits.dtype)["likeliest"](logits, rows, logits.stride(0), size, count, *results)
    return results


def mix(logits: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `reduction.mix` gives."""
    (rows, size), dtype, members = logits[0].shape, logits[0].dtype, len(logits)
    logits = [_by_rows(member, dtype) for member in logits]
    strides = _counts([member.stride(0) for member in logits])
    results = empty(rows, members), empty(rows, size), empty(rows, 3, 2)
    _functions(dtype)["mix"](logits, strides, rows, members, size, weights.contiguous(), *results)
    return results


def quantise(states: Tensor, balance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """What `int8.quantise` gives."""
    rows, width = states.shape
    results = empty(rows, width, dtype=torch.uint8), empty(rows, 3)
    given = states.contiguous(), balance, mean, rows, width, width
    _functions(torch.float32)["quantise"](*given, *results)
    return results


def _by_rows(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype != dtype:  # as under a caller's autocast
        tensor = tensor.to(dtype)
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _counts(values: list[int]) -> ctypes.Array[ctypes.c_int64]:
    return (COUNT * len(values))(*values)


def _library(*names: str, **macros: bool) -> ctypes.CDLL:
    sources = (Path(__file__).with_name(name) for name in names)
    return compiler.library(*sources, **{name: int(value) for name, value in macros.items()})


@functools.cache
def _attention(dtype: torch.dtype, cached: torch.dtype) -> Callable[..., None]:
    narrow = torch.bfloat16
    library = _library("attention.c", BFLOAT16=dtype == narrow, CACHE_BFLOAT16=cached == narrow)
    types = Pointer(dtype), Pointer(cached), ctypes.POINTER(COUNT), *[COUNT] * 6
    return compiler.declared(library.attend, *types, ctypes.c_float, ctypes.c_int, allocates=True)


@functools.cache
def _unpadded_attention(dtype: torch.dtype) -> Callable[..., None]:
    is_narrow, numbers = dtype == torch.bfloat16, Pointer(dtype)
    library = _library("attention.c", BFLOAT16=is_narrow, CACHE_BFLOAT16=is_narrow)
    types = *[numbers] * 3, Pointer(torch.long), *[COUNT] * 3, ctypes.c_float, numbers
    return compiler.declared(library.attend_unpadded, *types, allocates=True)


@functools.cache
def _functions(dtype: torch.dtype) -> dict[str, Callable[..., None]]:
    library = _library("softmax.c", "levels.c", BFLOAT16=dtype == torch.bfloat16)
    numbers, counts, tokens = Pointer(dtype), ctypes.POINTER(COUNT), Pointer(torch.long)
    types = {
        "likeliest": (numbers, *[COUNT] * 4, FLOATS, tokens, FLOATS),
        "mix": (numbers, counts, *[COUNT] * 3, *[FLOATS] * 4),
        "quantise": (*[FLOATS] * 3, *[COUNT] * 3, Pointer(torch.uint8), FLOATS),
    }
    return {name: compiler.declared(library[name], *given) for name, given in types.items()}
