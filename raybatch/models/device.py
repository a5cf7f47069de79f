"""The device that a process computes on."""

import torch


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def use_threads(count: int) -> None:
    torch.set_num_threads(count)
