"""The ranks of a test gang: `python -m tests.models.gang_ranks FOLDER SIZE`.

Each runs the jobs in FOLDER/jobs.pickle and writes their outcomes to FOLDER/RANK.pickle.
"""

import contextlib
import datetime
import pickle
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import distributed, multiprocessing

from raybatch.decoding.loading import load_model
from raybatch.engine.engine import Engine
from raybatch.models.spec import Spread
from raybatch.runners.decoder import DECODER
from raybatch.runners.ensemble import ENSEMBLE


def out_of_memory(target, call):
    """Makes the `call`-th call of the function at `target` run out of memory."""
    patch = mock.patch(target, autospec=True)
    original = patch.get_original()[0]

    def fail_once(*arguments, **options):
        if spy.call_count == call:
            raise torch.OutOfMemoryError
        return original(*arguments, **options)

    spy = patch.start()
    spy.side_effect = fail_once
    return patch


def one_rank(rank, folder, size, jobs):
    distributed.init_process_group(
        "gloo",
        store=distributed.FileStore(str(folder / "store"), size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=180),
    )
    outcomes, progress, engines = {}, [], {}
    for name, (spec, rows, faults) in jobs.items():
        progress.clear()
        fresh = Engine(spec, spread=Spread(rank, size), on_progress=progress.append)
        engine = engines.setdefault(repr(spec), fresh)
        with contextlib.ExitStack() as stack:
            if rank in faults:
                stack.callback(out_of_memory(*faults[rank]).stop)
            outcome = engine.run(rows, {ENSEMBLE})
        outcomes[name] = outcome, [count for count in progress if count]
    if rank == 0:  # the other passes need no other rank
        assert engine.run(rows, {DECODER}).errors == {}
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcomes))
    distributed.destroy_process_group()


def main(folder, size):
    """Forks the ranks, so that torch and transformers are imported once for all of them."""
    jobs = pickle.loads((folder / "jobs.pickle").read_bytes())
    for weights in {spec.model for spec, _, _ in jobs.values()}:
        load_model(weights, torch.float32)  # which imports its architecture
    multiprocessing.start_processes(one_rank, (folder, size, jobs), size, start_method="fork")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
