"""The machine's NVIDIA cards, counted without torch, which a rerun may never import."""

import os
from pathlib import Path

DEVICE_FILES = Path("/dev")


def visible_gpus() -> int:
    present = len(list(DEVICE_FILES.glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return present
    return min(present, sum(name not in ("", "-1") for name in visible.split(",")))
