"""The engine against length-sorted float32 `generate`, with no Ray.

    python -m benchmarks.engine --data DIR [--parts model ensemble]
    python -m benchmarks.engine --random

DIR holds wmt_en_de/test.parquet. `--random` downloads nothing: it makes up a model of t5-small's
shape and inputs of that corpus's lengths. Such a model never ends an output early.
"""

import argparse
import os
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from benchmarks import engine_trials as trials
from benchmarks.engine_trials import Trial, Workload, apart, side_by_side
from raybatch.models.device import native_precision
from raybatch.passes import Pass

MEMBERS = 5
GANG = 2
SINGLE = (Pass.ENCODER, Pass.DECODER)


def model(work: Workload) -> None:
    """One model, with all that its eight scores need"""
    _against(apart(trials.generate, work), "generate", work, SINGLE)


def encoder(work: Workload) -> None:
    """The encoder alone"""
    _against(apart(trials.encode, work), "plain encoder", work, (Pass.ENCODER,))


def ensemble(work: Workload) -> None:
    """Packed members, each with its own copy of the weights, on half of the rows"""
    work = replace(work, texts=work.texts[: len(work.texts) // 2])
    one = apart(trials.engine, work, SINGLE)
    packed = apart(trials.engine, _with_members(work, MEMBERS), (Pass.ENSEMBLE,))
    _show("one model", work, one, one)
    _show(f"{MEMBERS} members", work, packed, one)
    print(f"  {MEMBERS} members take {packed.seconds / one.seconds:.2f} times one model's time")


def spread(work: Workload) -> None:
    """A gang of one member a device, against the same members packed on one such device"""
    devices = torch.cuda.device_count() if work.device == "cuda" else os.cpu_count() or 1
    if devices < GANG:
        print(f"  skipped: it needs {GANG} devices")
        return
    work = _with_members(replace(work, texts=work.texts[:32], threads=1), GANG)
    packed = apart(trials.engine, work, (Pass.ENSEMBLE,))
    gang = side_by_side(trials.gang_rank, work, GANG)
    ideal, actual = (
        1000 * seconds / gang.steps for seconds in (packed.seconds / GANG, gang.seconds)
    )
    _show(f"{GANG} packed", work, packed, packed)
    _show(f"{GANG} spread", work, gang, packed)
    print(f"  {actual:.1f} ms a step, {actual - ideal:.1f} ms more than an even split of packed")


def memory(work: Workload) -> None:
    """Peak memory of two members against the output's length"""
    work = _with_members(replace(work, texts=work.texts[:8]), 2)
    for tokens in (16, 64, 256):
        generation = work.generation | {"min_new_tokens": tokens, "max_new_tokens": tokens}
        trial = apart(trials.engine, replace(work, generation=generation), (Pass.ENSEMBLE,))
        beams = len(work.texts) * generation["num_beams"]
        kept = 2 * beams * tokens * trials.VOCABULARY * 4 / 1e9
        print(
            f"  {tokens:3} tokens: {trial.peak_gb:.2f} GB "
            f"(keeping the distributions would add {kept:.2f} GB)"
        )


PARTS = {part.__name__: part for part in (model, encoder, ensemble, spread, memory)}


def _against(baseline: Trial, name: str, work: Workload, passes: tuple[Pass, ...]) -> None:
    _show(f"{name}, float32", work, baseline, baseline)
    _show("engine, float32", work, apart(trials.engine, work, passes), baseline)
    if native_precision(work.device) == "bfloat16":
        halved = apart(trials.engine, replace(work, precision="bfloat16"), passes)
        _show("engine, bfloat16", work, halved, baseline)
    else:
        print("  engine, bfloat16: skipped, as this device has no native bfloat16")


def _show(name: str, work: Workload, trial: Trial, baseline: Trial) -> None:
    line = (
        f"  {name:24}{len(work.texts) / trial.seconds:8.2f} rows/s"
        f"{baseline.seconds / trial.seconds:7.2f}x   peak {trial.peak_gb:.2f} GB"
    )
    if trial.outputs and trial is not baseline:
        equal = sum(a == b for a, b in zip(trial.outputs, baseline.outputs, strict=True))
        line += f"   {equal} of {len(trial.outputs)} outputs equal"
    print(line, flush=True)


def _with_members(work: Workload, count: int) -> Workload:
    """Equal members write the model's own outputs, so both take the same steps."""
    folders = [f"{work.model}-{index}" for index in range(count)]
    for folder in folders:
        shutil.copytree(work.model, folder, dirs_exist_ok=True)
    return replace(work, members=tuple(folders))


def _texts(data: Path | None, rows: int) -> list[str]:
    if data:
        return pq.read_table(data / "wmt_en_de/test.parquet")["text"][:rows].to_pylist()
    random = np.random.default_rng(0)
    lengths = 1 + random.gamma(4, 7, rows).astype(int)
    return [" ".join(map(str, random.integers(3, trials.VOCABULARY, size))) for size in lengths]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path)
    source.add_argument("--random", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--baseline-batch", type=int, default=16, help="rows a `generate` call")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    print(f"{options.rows} rows on {options.device}, {options.threads} threads")
    with tempfile.TemporaryDirectory() as scratch:
        folder = str(Path(scratch, "model"))
        apart(trials.save_random if options.random else trials.save_pretrained, folder)
        texts = _texts(options.data, options.rows)
        work = Workload(folder, texts, options.device, options.threads, options.baseline_batch)
        for name in options.parts:
            print(PARTS[name].__doc__, flush=True)
            PARTS[name](work)


if __name__ == "__main__":
    main()
