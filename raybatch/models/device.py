"""The device that a process computes on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from raybatch.models.spec import Precision


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def native_precision(device: str) -> Precision:
    """bfloat16 where the hardware multiplies it natively. Elsewhere it gains no speed."""
    if torch.device(device).type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bfloat16" if native else "float32"


def thread_count() -> int:
    return torch.get_num_threads()


def use_threads(count: int) -> None:
    torch.set_num_threads(count)


@contextmanager
def threads(count: int | None = None) -> Iterator[int]:
    """So many threads for a while, by default as many as torch has. It is its caller's torch."""
    own = thread_count()
    use_threads(count or own)
    try:
        yield count or own
    finally:
        use_threads(own)


def attention_kernels(device: torch.device) -> AbstractContextManager[object]:
    """All but cuDNN's, which builds a plan for each new shape, and so for every decoding step."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(kernels) if device.type == "cuda" else nullcontext()
