"""Nights of seeded random edits, in each of which a run is killed and then finished."""

import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import tempfile
import threading
from pathlib import Path

import psutil
import pyarrow.parquet as pq

import raybatch
from raybatch import files
from tests.jobs import assert_same, scores, sentences, small_job, write

SETTINGS = [
    {"scores": ["md_enc"]},
    {"scores": ["md_enc", "msp"]},
    {"flag": {"rate": 0.2}},
    {"flag": {"rate": 0.1}},
    {"shard_rows": 7},
    {"shard_rows": 32},
    {"pooling": {"tokens": "max"}},
    {"pooling": {"tokens": "mean"}},
]
# A kill comes up to so many seconds after a change that the driver makes to a file. On Ray it
# makes few, and the wait lets the workers get on with theirs.
MOST_CHANGES = {"local": 90, "ray": 40}
MOST_DELAY_S = {"local": 0.002, "ray": 0.3}

_processes = multiprocessing.get_context("forkserver")  # so that torch is imported once
_processes.set_forkserver_preload(["tests.faults", "transformers.models.t5.modeling_t5"])


def nights(folder, model, executors, seed):
    """Yields each executor once a run under it was killed, and the night's result is right.

    Either executor may finish that run. The result is compared with a fresh run's.
    """
    draw, logs = random.Random(seed), folder / "logs"
    job = small_job(folder, model) | {"datasets": {"new": str(logs), "mixed": {"permute": "new"}}}
    corpus = {"first": sentences(20, 3)}
    write(logs / "first.parquet", corpus["first"])
    for executor in executors:
        was_killed = False
        while not was_killed:  # a run may end before its kill is due
            _edit(draw, job, corpus, logs)
            reclaim = draw.random() < 0.2
            point = draw.randrange(MOST_CHANGES[executor]), draw.uniform(0, MOST_DELAY_S[executor])
            was_killed, left = _run_and_kill(_under(executor, job), reclaim, *point)
            _assert_no_row_twice(job)
            raybatch.run(_under(draw.choice([executor, "local"]), job), reclaim=reclaim)
            alive = psutil.wait_procs(left, timeout=150)[1]
            living = [p.cmdline() for p in alive if p.status() != psutil.STATUS_ZOMBIE]
            assert not living, living
            with tempfile.TemporaryDirectory() as fresh:
                raybatch.run(_under("local", job), fresh)
                for dataset in job["datasets"]:
                    assert_same(scores(job["output"], dataset), scores(fresh, dataset))
        yield executor


def _under(executor, job):
    return job | {"resources": {"executor": executor, "actors": 1, "cpus_per_actor": 1}}


def _edit(draw, job, corpus, logs):
    name = draw.choice(["a", "first", "m", "z"])
    old = [text for texts in corpus.values() for text in texts]
    texts = draw.sample(old, min(len(old), draw.randrange(15))) + [None] * draw.randrange(2)
    corpus[name] = texts + sentences(draw.randint(1, 25), draw.random())
    draw.shuffle(corpus[name])
    first_id = 1000 * ord(name[0])
    write(logs / f"{name}.parquet", corpus[name], range(first_id, first_id + len(corpus[name])))
    if (gone := draw.choice(list(corpus))) != name and draw.random() < 0.3:
        del corpus[gone]
        (logs / f"{gone}.parquet").unlink()
    if draw.random() < 0.3:
        job |= draw.choice(SETTINGS)
    if draw.random() < 0.15:
        write(Path(job["fit"]["path"]), sentences(draw.randint(100, 140), 1))


def _run_and_kill(job, reclaim, changes, delay_s):
    """Whether the run was killed, and the processes that it had started."""
    process = _processes.Process(target=_run_until, args=(job, reclaim, changes, delay_s))
    process.start()
    family = set()
    while process.is_alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            family.update(psutil.Process(process.pid).children(recursive=True))
        process.join(0.1)
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode), list(family)


def _run_until(job, reclaim, changes, delay_s):
    count, kill = itertools.count(), (os.getpid(), signal.SIGKILL)

    def counted(change):
        def wrapper(*arguments, **options):
            if next(count) == changes:
                threading.Timer(delay_s, os.kill, kill).start()
            return change(*arguments, **options)

        return wrapper

    for name in ("publish", "move", "remove"):
        setattr(files, name, counted(getattr(files, name)))
    raybatch.run(job, reclaim=reclaim)
    os._exit(0)


def _assert_no_row_twice(job):
    parts = Path(job["output"]).glob("scores/new/*.parquet")
    ids = [row for part in parts for row in pq.read_table(part)["id"].to_pylist()]
    assert len(ids) == len(set(ids))
