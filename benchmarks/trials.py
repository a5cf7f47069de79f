"""Timing the engine, with no Ray. Each trial has a process of its own, for its peak memory."""

import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from benchmarks.workloads import Workload
from raybatch.engine.engine import Engine
from raybatch.models.spec import EngineSpec, Spread, Weights
from raybatch.runners.decoder import Hypotheses


@dataclass(frozen=True)
class Trial:
    seconds: float  # tokenising included, loading not
    peak_gb: float  # of the process, or on a GPU of torch's tensors; NaN if that is not known
    outputs: list[str]
    steps: int = 0


def processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with processes(1) as pool:
        return pool.submit(function, *arguments).result()


def engine(work: Workload, spread: Spread | None = None) -> Trial:
    spec = EngineSpec(
        Weights(work.model),
        work.task.prompt,
        max_input_tokens=work.task.window,
        generation=work.generation,
        members=tuple(map(Weights, work.members)),
        precision=work.precision,
    )
    progress: list[int] = []
    runner = Engine(
        spec, work.device, spread=spread, cores=work.threads, on_progress=progress.append
    )

    def run(rows: int) -> list[str]:
        progress.clear()
        outcome = runner.run(pa.table({"text": work.texts[:rows]}), work.passes)
        if outcome.errors:
            raise RuntimeError(f"Rows failed: {outcome.errors}")
        last = outcome.results[work.passes[-1]]
        return list(last.output) if isinstance(last, Hypotheses) else []

    return replace(measure(work, run), steps=progress.count(0))


def measure(work: Workload, run: Callable[[int], list[str]]) -> Trial:
    """`run` takes a number of rows, and returns their outputs."""
    torch.set_num_threads(work.threads)
    run(1)  # loads the weights and warms the kernels
    start = time.perf_counter()
    outputs = run(len(work.texts))
    seconds = time.perf_counter() - start
    on_gpu = work.device == "cuda"
    return Trial(seconds, torch.cuda.max_memory_allocated() / 1e9 if on_gpu else peak_gb(), outputs)


def peak_gb(process: int | str = "self") -> float:
    """Linux keeps the high-water mark, so a peak between two looks is not missed."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 / 1e9 if found else 0
