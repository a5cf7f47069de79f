"""The loops of kernels.c, which do on a CPU in one pass over memory what takes torch several.

They are compiled for this machine when first needed, which takes a second, and cached. Each has a
twin in torch where it is called, for GPUs and for machines with no C compiler. `torch.compile` is
not used: it takes a minute over these loops, and its attention is no faster than torch's own.
"""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from raybatch.models import copies

MOST_KEYS = 1 << 14  # their weights lie on a thread's stack
MOST_WANTED = 64  # the best tokens are sorted by insertion

_PANEL = 16  # as in kernels.c
_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = "-O3 -march=native -fopenmp -fno-trapping-math -fno-math-errno -shared -fPIC -w"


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
        query, key, value = (pad(x, (0, lacking)) for x in (query, key, value))
        return attend(query, key, value, mask, scaling)[..., :width]
    keys = key.shape[2]
    output = query.new_empty(inputs, queries, heads, width).transpose(1, 2)
    if not query.dtype == key.dtype == value.dtype:  # as under a caller's autocast
        key, value = key.to(query.dtype), value.to(query.dtype)
    mask = mask.to(query.dtype).expand(inputs, heads, queries, keys)
    tensors = [_by_rows(x) for x in (query, key, value, mask, output)]
    strides = [stride for x in tensors for stride in x.stride()[:3]]
    arguments = tensors, strides, inputs, heads, queries, keys, float(scaling)
    _call(_library(query.dtype, width).attend, *arguments)
    return output


def top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)`, in float32."""
    scores, (rows, size) = _by_rows(scores), scores.shape
    best, token = _empty(rows, count), _empty(rows, count, dtype=torch.long)
    _call(_library(scores.dtype).top_k, scores, rows, scores.stride(0), size, count, best, token)
    return best, token


def likeliest(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """`logits.log_softmax(-1).topk(count)`, and each row's entropy."""
    logits, (rows, size) = _by_rows(logits), logits.shape
    found = _empty(rows, count), _empty(rows, count, dtype=torch.long), _empty(rows)
    _call(_library(logits.dtype).likeliest, logits, rows, logits.stride(0), size, count, *found)
    return found


def mix(logits: Sequence[Tensor], weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `reduction.mix` gives."""
    logits, (rows, size), members = list(map(_by_rows, logits)), logits[0].shape, len(logits)
    found = _empty(rows, members), _empty(rows, size), _empty(rows, 3, 2)
    given = logits, [own.stride(0) for own in logits], rows, members, size, weights.contiguous()
    _call(_library(logits[0].dtype).mix, *given, *found)
    return found


def quantise(states: Tensor, balance: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """What `int8.quantise` gives."""
    rows, width = states.shape
    found = _empty(rows, width, dtype=torch.uint8), _empty(rows, 3)
    _call(_library(torch.float32).quantise, states.contiguous(), balance, mean, rows, width, *found)
    return found


def can_multiply() -> bool:
    return available() and hasattr(_library(torch.float32), "multiply")


def panels(weight: Tensor) -> Tensor:
    """An int8 matrix as `multiply` reads it."""
    weight = pad(weight, (0, weight.shape[1] % 2, 0, -len(weight) % _PANEL))
    return weight.reshape(len(weight) // _PANEL, _PANEL, -1, 2).transpose(1, 2).contiguous()


def multiply(levels: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """levels @ matrix.T * scale, where `weight` is the matrix's `panels`."""
    rows, width = levels.shape
    wide = (pad(levels, (0, 1)) if width % 2 else levels).to(torch.int16)
    product = _empty(rows, len(scale))
    given = wide, weight, scale, rows, weight.shape[1], len(scale)
    _call(_library(torch.float32).multiply, *given, product)
    return product


def rescale(product: Tensor, terms: Tensor, sums: Tensor, bias: Tensor) -> Tensor:
    """What `int8.rescale` gives."""
    _call(_library(torch.float32).rescale, product, terms, sums, bias, *product.shape)
    return product


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """What the C writes to, so a caller's default type and device must have no say."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def _by_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _call(function: Any, *arguments: Any) -> None:
    function(torch.get_num_threads(), *map(_in_c, arguments))


def _in_c(value: Tensor | int | float | list[Any]) -> Any:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value[0], Tensor):
        return (ctypes.c_void_p * len(value))(*(tensor.data_ptr() for tensor in value))
    return (ctypes.c_int64 * len(value))(*value)


@functools.cache
def _library(dtype: torch.dtype, width: int = 64) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS.split(), str(_SOURCE)]
    command += [f"-DBFLOAT16={int(dtype == torch.bfloat16)}", f"-DWIDTH={width}"]
    run = functools.partial(subprocess.run, check=True, capture_output=True, text=True)
    # The macros name the compiler and the CPU's instructions, and machines may share the cache.
    macros = sorted(run([*command, "-E", "-dM"]).stdout.splitlines())
    name = _digest(repr((_FLAGS, macros, _SOURCE.read_bytes())).encode())

    def build(path: Path) -> object:
        return run([*command, "-o", str(path), "-lm"])

    try:
        return _built_in(copies.cache() / "kernels" / name, build)
    except (OSError, subprocess.CalledProcessError) as error:  # a read-only or full cache
        logging.getLogger("raybatch").debug("The kernels cannot be cached: %s", error)
        with tempfile.TemporaryDirectory() as folder:
            return _built_in(Path(folder), build)


def _built_in(folder: Path, build: Callable[[Path], object]) -> ctypes.CDLL:
    """A library is named by its content, as loading one that was cut short kills the process."""
    for path in folder.glob("*.so"):
        if path.stem == _digest(path.read_bytes()):
            return ctypes.CDLL(str(path))
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex}.tmp"
    build(draft)
    return ctypes.CDLL(str(draft.replace(folder / f"{_digest(draft.read_bytes())}.so")))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]
