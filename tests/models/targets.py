"""The C kernels as other CPUs would compile them, with each warning an error."""

import contextlib
import os
from unittest import mock

import pytest
import torch

from raybatch.models import kernels, products

_TARGETS = {  # the instructions that each needs, and its flags
    "native": (None, ""),
    "AVX-512 without VNNI": ("avx512_bw", "-mno-avx512vnni"),
    "AVX-VNNI": ("avx_vnni", "-mno-avx512f"),
    "AVX2": ("avx2", "-mno-avx512f -mno-avxvnni"),
    "128 bits": ("avx2", "-mno-avx"),
}
_CACHED = (
    *(kernels.available, kernels.compiler_fault, kernels._attention, kernels._functions),
    *(kernels._unpadded_attention, products.compiler_fault, products._kernel),
)


@contextlib.contextmanager
def compiled_for(target):
    needs, flags = _TARGETS[target]
    if needs and not torch.cpu.get_capabilities().get(needs):
        pytest.skip(f"needs {needs}")
    _forget_libraries()
    try:
        with mock.patch.dict(os.environ, CC=f"{os.environ.get('CC') or 'cc'} -Werror {flags}"):
            yield
    finally:
        _forget_libraries()


def _forget_libraries():
    for function in _CACHED:
        function.cache_clear()
