"""A strict stand-in for a GPU. It computes on the CPU, refuses what CUDA refuses, and counts.

    with stand_in() as gpu:  # or the `gpu` fixture
        Engine(spec, gpu.name).run(rows, passes)
        assert gpu.counts.waits.total() == 1

It is a backend on torch's `PrivateUse1` device, so its tensors are ordinary ones, and torch's own
dispatcher sends it what it would send to CUDA. It says nothing of a GPU's speed or rounding.
"""

import contextlib
import functools
from unittest import mock

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from raybatch.models import device
from tests.stand_in import kernels, runtime
from tests.stand_in.card import CARD, NAME, Counts

__all__ = ["NAME", "Counts", "stand_in"]


@contextlib.contextmanager
def stand_in(memory=80 << 30, *, taken=0, bfloat16=True):
    """The device, with its counts at zero. Within this context, a job's `gpu` means it.

    Other programs hold `taken` bytes of its `memory`.
    """
    _register()
    CARD.reset(memory, taken, bfloat16)
    with (
        # Autograd starts its devices' threads once, perhaps before this device was registered.
        torch.autograd.set_multithreading_enabled(False),
        mock.patch.object(torch.Tensor, "pin_memory", torch.Tensor.clone),
        mock.patch.object(torch.Tensor, "__setitem__", _set_item),
        mock.patch.object(device, "GPU", NAME),
        mock.patch.object(CARD, "is_available", True),
    ):
        yield CARD


@functools.cache
def _register():
    """torch cannot forget a backend. The libraries are returned, so that they stay alive."""
    _setup_privateuseone_for_python_backend(backend_module=runtime)
    # Autograd serves only the process's one accelerator. A real one keeps that place.
    if torch.accelerator.current_accelerator(check_available=True) is None:
        torch.utils.rename_privateuse1_backend(NAME)
    return kernels.register()


def _set_item(tensor, index, value):
    """For CUDA alone, torch makes a number a CPU tensor, which some indices then have to copy."""
    if tensor.device.type == NAME and isinstance(value, int | float):
        value = torch.tensor(value, dtype=tensor.dtype, device="cpu")
    torch._C.TensorBase.__setitem__(tensor, index, value)
