"""The device that a process computes on."""

from contextlib import AbstractContextManager, nullcontext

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


def use_threads(count: int) -> None:
    torch.set_num_threads(count)


def attention_kernels(device: torch.device) -> AbstractContextManager[object]:
    """All but cuDNN's, which builds a plan for each new shape, and so for every decoding step."""
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(kernels) if device.type == "cuda" else nullcontext()
