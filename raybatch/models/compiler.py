"""C files that are compiled for this machine when a model loads, cached, and called on tensors."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from raybatch.models import copies

_FLAGS = "-O3 -march=native -fopenmp -fno-trapping-math -fno-math-errno -shared -fPIC -Wall -Wextra"
_X86_FLAGS = " -mprefer-vector-width=512"


@dataclass(frozen=True)
class Pointer:
    """The type of an argument that is a tensor of `dtype` on the CPU, or a list of such tensors."""

    dtype: torch.dtype

    def from_param(self, value: Tensor | list[Tensor]) -> Any:
        if isinstance(value, list):
            return (ctypes.c_void_p * len(value))(*map(self.from_param, value))
        if value.dtype != self.dtype or not value.is_cpu:
            got = f"{value.dtype} on {value.device}"
            raise TypeError(f"A kernel takes a pointer to {self.dtype} on the CPU, not to {got}.")
        return ctypes.c_void_p(value.data_ptr())


FLOATS, COUNT = Pointer(torch.float32), ctypes.c_int64


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """What the C writes to, so a caller's default type and device must have no say."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def declared(function: Any, *types: Any, allocates: bool = False) -> Callable[..., None]:
    """A C function that takes the number of threads, and then arguments of these types.

    One that `allocates` returns whether memory ran out.
    """
    function.argtypes, function.restype = (
        (ctypes.c_int, *types),
        ctypes.c_int if allocates else None,
    )

    def call(*arguments: Any) -> None:
        if function(torch.get_num_threads(), *arguments):
            raise torch.OutOfMemoryError(f"The kernel `{function.__name__}` ran out of memory.")

    return call


def fault_of(load: Callable[[], object]) -> str | None:
    """Call a function that loads libraries. Returns the cause in one line, if it cannot."""
    try:
        load()
    except (OSError, subprocess.CalledProcessError) as error:
        lines = (getattr(error, "stderr", "") or str(error)).strip().split("\n")
        cause = next((line for line in lines if "error" in line), lines[0])
        logging.getLogger("raybatch").info(
            "The model would run faster with a C compiler that has OpenMP, such as gcc: %s", cause
        )
        return cause
    return None


def library(*sources: Path, **macros: int) -> ctypes.CDLL:
    """Compile the sources, unless the cache has them. Raises OSError or CalledProcessError."""
    flags = _FLAGS + _X86_FLAGS * (platform.machine() == "x86_64")
    command = [*shlex.split(os.environ.get("CC") or "cc"), *flags.split(), *map(str, sources)]
    command += [f"-D{name}={value}" for name, value in macros.items()]
    run = functools.partial(subprocess.run, check=True, capture_output=True, text=True)
    # The macros name the compiler and the CPU's instructions, and machines may share the cache.
    name = _digest((flags + run([*command, "-E", "-dD", "-P"]).stdout).encode())

    def build(path: Path) -> None:
        if warnings := run([*command, "-o", str(path), "-lm"]).stderr:
            logging.getLogger("raybatch").info("The C compiler warns: %s", warnings)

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
