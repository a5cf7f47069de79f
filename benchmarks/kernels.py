"""What each C kernel gains: the engine's time without it, as a multiple of its time with it.

    python -m benchmarks.kernels --data DIR [--avx2] [--only NAME ...]

Each kernel is tried on work that calls it, against the library code that runs in its absence. The
times are one thread's CPU time, and the best of several turns. A kernel must gain 5% to stay.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pyarrow as pa
import torch

from benchmarks.workloads import LONG, SENTENCES, SHORT, Bench, Workload
from raybatch.decoding import attention, reduction, unpadded
from raybatch.engine.engine import Engine
from raybatch.models import int8, kernels, products
from raybatch.models.spec import EngineSpec, Weights
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.runners.profile import PROFILE

# These imitate a CPU that has only AVX2. Its caches and its clock stay those of this one.
AVX2 = {
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "CT2_FORCE_CPU_ISA": "AVX2",
    "CC": "cc -mno-avx512f -mno-avxvnni",
}
Context = Callable[[], AbstractContextManager[Any]]


def limit_to_avx2() -> None:
    """Start this command again with those settings, because libraries read them on import."""
    if not AVX2.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2)


@dataclass(frozen=True)
class Case:
    work: Workload
    without: Context  # within which the engine loads and runs without the kernel
    always: Context = nullcontext  # within which both sides do


def in_torch(module: Any, name: str, when: Callable[..., bool] = lambda **_: True) -> Any:
    """A context in which this function takes the way that it has for machines with no compiler."""
    function, available = getattr(module, name), kernels.available

    def twin(*arguments: Any, **options: Any) -> Any:
        kernels.available = (lambda: False) if when(**options) else available
        try:
            return function(*arguments, **options)
        finally:
            kernels.available = available

    return mock.patch.object(module, name, twin)


@contextmanager
def without_likeliest() -> Iterator[None]:
    with (
        mock.patch.object(reduction.Reducer, "_takes_the_likeliest", lambda _: False),
        in_torch(reduction, "_distribution"),
    ):
        yield


def cases(bench: Bench, rows: int) -> dict[str, Case]:
    floats = bench.workload(SHORT, rows)
    levels = replace(floats, precision="int8")
    articles = replace(floats, texts=bench.workload(LONG, rows // 4).texts, passes=(ENCODER,))
    members = replace(levels, texts=levels.texts[: rows // 4], passes=(ENSEMBLE,))
    sentences = replace(bench.workload(SENTENCES, 8 * rows), precision="int8", passes=(PROFILE,))
    padded = partial(mock.patch.object, unpadded, "can_run", lambda _: False)
    attend = partial(in_torch, attention, "weighted_values")
    no_products = partial(mock.patch.object, products, "available", lambda: False)
    return {
        "float_products": Case(floats, no_products),
        "int8_products": Case(levels, no_products),
        "step_attention": Case(floats, partial(attend, lambda is_step: is_step)),
        "text_attention": Case(articles, partial(attend, lambda is_step: not is_step)),
        "unpadded": Case(sentences, padded),
        "likeliest": Case(levels, without_likeliest),
        "mix": Case(members, partial(in_torch, reduction, "mix")),
        # This precedes oneDNN's product, which serves CPUs with AMX.
        "quantise": Case(levels, partial(in_torch, int8, "quantise"), no_products),
    }


def seconds_with_and_without(case: Case, turns: int) -> list[float]:
    work, sides = case.work, (nullcontext, case.without)
    spec = EngineSpec(
        Weights(work.model),
        work.task.prompt,
        max_input_tokens=work.task.window,
        generation=work.generation,
        dropout_members=3 if ENSEMBLE in work.passes else 0,
        precision=work.precision,
    )
    engines, best, rows = [Engine(spec), Engine(spec)], [torch.inf] * 2, {"text": work.texts}
    for _ in range(turns):
        for n, side in enumerate(sides):
            with case.always(), side():
                engines[n].load(work.passes)
                start = time.process_time()
                if errors := engines[n].run(pa.table(rows), work.passes).errors:
                    raise RuntimeError(f"Rows failed: {errors}")
                best[n] = min(best[n], time.process_time() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--avx2", action="store_true", help="Limit every library to AVX2.")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    if options.avx2:
        limit_to_avx2()
    if not kernels.available():
        sys.exit(f"There are no kernels to time: {kernels.compiler_fault() or 'they are off'}.")

    torch.set_num_threads(1)
    print(torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability())
    print(f"{'kernel':16}{'precision':10}{'with, s':>9}{'without':>9}{'ratio':>7}")
    every_case = cases(Bench(options.data, Path(), "cpu", 1), options.rows)
    for name in options.only or every_case:
        case = every_case[name]
        ours, theirs = seconds_with_and_without(case, options.turns)
        times = f"{ours:9.2f}{theirs:9.2f}{theirs / ours:7.2f}"
        print(f"{name:16}{case.work.precision:10}{times}", flush=True)


if __name__ == "__main__":
    main()
