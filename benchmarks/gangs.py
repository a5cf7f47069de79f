"""What an ensemble pays for its gang, and whether its memory grows with the output. No Ray.

    python -m benchmarks.gangs [--data DIR] [--rows N]

DIR holds wmt_en_de. Without it, the weights and the texts are random.
"""

import argparse
import os
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import distributed

from benchmarks import trials
from benchmarks.trials import Trial, apart
from benchmarks.workloads import SHORT, Bench, Workload
from raybatch.cluster import SPIN_LESS
from raybatch.models.device import default_device
from raybatch.models.spec import Spread

MEMBERS = 2


def spread(bench: Bench, rows: int) -> None:
    """One member a device, against the same members packed on one such device"""
    devices = torch.cuda.device_count() if bench.device == "cuda" else bench.threads
    if devices < MEMBERS:
        print(f"  Skipped: it needs {MEMBERS} devices.")
        return
    work = bench.ensemble(replace(bench.workload(SHORT, rows), threads=1), MEMBERS)
    packed = apart(trials.engine, work)
    with trials.processes(MEMBERS) as pool:
        ranks = [pool.submit(_rank, work, rank, bench.scratch) for rank in range(MEMBERS)]
        gang = max((rank.result() for rank in ranks), key=lambda trial: trial.seconds)
    step, ideal = (1000 * s / gang.steps for s in (gang.seconds, packed.seconds / MEMBERS))
    print(
        f"  {packed.seconds / gang.seconds:.2f} times as fast: {step:.0f} ms a step,"
        f" {step - ideal:.0f} ms more than an even split"
    )


def memory(bench: Bench, rows: int) -> None:
    """Peak memory against the output's length"""
    work = bench.ensemble(bench.workload(SHORT, max(1, rows // 4)), MEMBERS)
    for tokens in (16, 64, 256):
        generation = work.generation | {"min_new_tokens": tokens, "max_new_tokens": tokens}
        trial = apart(trials.engine, replace(work, generation=generation))
        beams = len(work.texts) * generation["num_beams"]
        kept = MEMBERS * beams * tokens * SHORT.shape.vocab_size * 4 / 1e9
        print(f"  {tokens:3} tokens: {trial.peak_gb:.2f} GB; the distributions are {kept:.2f} GB")


def _rank(work: Workload, rank: int, scratch: Path) -> Trial:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if work.device == "cuda":
        torch.cuda.set_device(rank)
    distributed.init_process_group(
        "nccl" if work.device == "cuda" else "gloo",
        store=distributed.FileStore(str(scratch / "gang"), MEMBERS),
        rank=rank,
        world_size=MEMBERS,
    )
    try:
        return trials.engine(work, Spread(rank, MEMBERS))
    finally:
        distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path)
    parser.add_argument("--rows", type=int, default=32, help="Memory is measured on a quarter.")
    given = parser.parse_args()
    os.environ.setdefault(*SPIN_LESS)  # for the trials' processes, as for an actor
    with tempfile.TemporaryDirectory() as scratch:
        for part in (spread, memory):
            print(part.__doc__, flush=True)
            part(
                Bench(given.data, Path(scratch), default_device(), torch.get_num_threads()),
                given.rows,
            )


if __name__ == "__main__":
    main()
