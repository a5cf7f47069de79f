"""C files that are compiled for this machine when first needed, cached, and called on tensors."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raybatch.models import copies

_FLAGS = "-O3 -march=native -fopenmp -fno-trapping-math -fno-math-errno -shared -fPIC -w"


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """What the C writes to, so a caller's default type and device must have no say."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def call(function: Any, *arguments: Any) -> None:
    """Each of our C functions takes the number of threads first."""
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
def library(source: Path, **macros: int) -> ctypes.CDLL:
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS.split(), str(source)]
    command += [f"-D{name}={value}" for name, value in macros.items()]
    run = functools.partial(subprocess.run, check=True, capture_output=True, text=True)
    # The macros name the compiler and the CPU's instructions, and machines may share the cache.
    defined = sorted(run([*command, "-E", "-dM"]).stdout.splitlines())
    name = _digest(repr((_FLAGS, defined, source.read_bytes())).encode())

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
