"""The time that a workload's matrix products would take alone, at the machine's best rate."""

import re
import time

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks.workloads import Workload
from raybatch.models import linear

_SIDE = {"cpu": 1024, "cuda": 8192}
_TRYING_S = 3
_ONCE_AN_INPUT_TOKEN = re.compile(r"\bencoder\.|(EncDecAttention|encoder_attn)\.[kv]")


def operations(work: Workload, outputs: list[str]) -> float:
    """Of the linear layers, with no padding, and with no step beyond the best output's end."""
    with torch.device("meta"):
        model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(work.model))
    layers = (model if work.decodes else model.get_encoder()).named_modules()
    sizes = {name: layer.weight.numel() for name, layer in layers if isinstance(layer, nn.Linear)}
    tokenizer = AutoTokenizer.from_pretrained(work.model)

    def tokens(texts: list[str], most: int) -> int:
        return sum(map(len, tokenizer(texts, truncation=True, max_length=most).input_ids))

    read = tokens(work.prompted, work.task.window)
    if not work.decodes:
        return 2 * read * sum(sizes.values())
    written = work.generation["num_beams"] * tokens(outputs, work.generation["max_new_tokens"])
    return 2 * sum(
        size * (read if _ONCE_AN_INPUT_TOKEN.search(name) else written)
        for name, size in sizes.items()
    )


@torch.inference_mode()
def best_rate(work: Workload) -> float:
    """Operations a second, in the fastest of many square products."""
    torch.set_num_threads(work.threads)
    device, dtype = torch.device(work.device), getattr(torch, work.precision)
    side = _SIDE[work.device]
    layer = nn.Linear(side, side, bias=False, device=device, dtype=dtype)
    kernels = [layer, *([linear.PackedLinear(layer)] if linear.can_pack(device, dtype) else [])]
    kernels += [linear.panel_layer(layer)] if linear.prefers_panels(device, dtype) else []
    states, seconds = torch.randn_like(layer.weight), []
    while sum(seconds) < _TRYING_S:
        start = time.perf_counter()
        kernels[len(seconds) % len(kernels)](states)
        torch.get_device_module(device).synchronize()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)
