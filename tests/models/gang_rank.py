"""One rank of a test gang: `python -m tests.models.gang_rank FOLDER RANK SIZE`.

It runs the jobs in FOLDER/jobs.pickle and writes their outcomes to FOLDER/RANK.pickle.
"""

import contextlib
import datetime
import pickle
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import distributed

from raybatch.models.engine import Engine, Spread
from raybatch.passes import Pass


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


def main(folder, rank, size):
    distributed.init_process_group(
        "gloo",
        store=distributed.FileStore(str(folder / "store"), size),
        rank=rank,
        world_size=size,
        timeout=datetime.timedelta(seconds=180),
    )
    outcomes = {}
    for name, (spec, texts, faults) in pickle.loads((folder / "jobs.pickle").read_bytes()).items():
        progress = []
        engine = Engine(spec, spread=Spread(rank, size), on_progress=progress.append)
        with contextlib.ExitStack() as stack:
            if rank in faults:
                stack.callback(out_of_memory(*faults[rank]).stop)
            outcome = engine.run(texts, {Pass.ENSEMBLE})
        outcomes[name] = outcome, [rows for rows in progress if rows]
        if rank == 0:  # the other passes need no other rank
            assert engine.run(texts, {Pass.DECODER}).errors == {}
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcomes))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
