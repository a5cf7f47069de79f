"""raybatch against other ways to run its models, and the machine's limit. This is `make bench`.

    python -m benchmarks.race --data DIR [--parts short long encoder default passages ...]
    python -m benchmarks.race --data DIR --parts short --only raybatch ctranslate2 --precisions int8
    python -m benchmarks.race --random

DIR holds wmt_en_de and cnn_dailymail, and raybatch is timed by the `score_s` of its command.
`--random` times the engine alone, on random weights, with no Ray and no download. ONNX Runtime and
OpenVINO run in the environment that `make bench` installs from peers.txt.
"""

import argparse
import importlib.util
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import torch

from benchmarks import kernels, limit, rivals, trials
from benchmarks.heat import Entry, Heats, compared, hold_heat
from benchmarks.trials import apart
from benchmarks.workloads import LONG, PASSAGES, SENTENCES, SHORT, Bench, Task, Workload
from raybatch.models.device import default_device, native_precision
from raybatch.models.spec import Precision
from raybatch.runners.encoder import ENCODER
from raybatch.runners.profile import PROFILE

MEMBERS = 5
CONTENDERS = ("raybatch", "transformers", "ctranslate2", "torch", "onnx", "openvino")
EXTRAS = ("limit", "groups")  # lines that `--only` leaves out too, unless it names them
SCALE = {"cpu": 1, "cuda": 8}  # of the rows, and of the smallest batch that a rival tries
# Enough to keep a GPU busy for some seconds, and to let a rival find its best batch size.
DECODED_ROWS, ENCODED_ROWS = {"cpu": 256, "cuda": 8192}, {"cpu": 3000, "cuda": 300_000}


def short(bench: Bench, heats: Heats) -> None:
    """Eight scores of sentences, with t5-small"""
    work = bench.workload(SHORT, heats.rows or DECODED_ROWS[bench.device])
    _race(bench, work, heats, smallest_batch=16)


def long(bench: Bench, heats: Heats) -> None:
    """Eight scores of news articles, with bart-large-cnn"""
    work = bench.workload(LONG, heats.rows or 4 * SCALE[bench.device])
    _race(bench, work, heats, smallest_batch=2)


def encoder(bench: Bench, heats: Heats) -> None:
    """`md_enc` alone, with t5-small"""
    work = bench.workload(SHORT, heats.rows or 1024 * SCALE[bench.device])
    _race(bench, replace(work, passes=(ENCODER,)), heats, smallest_batch=16)


def default(bench: Bench, heats: Heats) -> None:
    """`ood` of sentences with all-MiniLM-L6-v2, against sentence-transformers' vectors alone"""
    _race_encoders(bench, SENTENCES, heats.rows or ENCODED_ROWS[bench.device], heats, 8)


def passages(bench: Bench, heats: Heats) -> None:
    """The same for the first 1,000 characters of news articles"""
    _race_encoders(bench, PASSAGES, heats.rows or ENCODED_ROWS[bench.device] // 8, heats, 2)


def ensemble(bench: Bench, heats: Heats) -> None:
    """Fourteen scores of five members on one device, against one model's eight"""
    work = bench.workload(SHORT, heats.rows or 128 * SCALE[bench.device])
    one = _ours("one model", bench, work)
    several = _ours(f"{MEMBERS} members", bench, bench.ensemble(work, MEMBERS))
    hold_heat([one, several], len(work.texts), heats.turns)
    print(f"  {MEMBERS} members take {several.seconds / one.seconds:.2f} times one model's time")


def start(bench: Bench, heats: Heats) -> None:
    """From the command to its first shard of scores, against a script that only encodes it"""
    if not bench.data:
        print("  Skipped: it needs --data.")
        return
    from benchmarks import command

    work = replace(bench.workload(SHORT, 16), passes=(ENCODER,))
    for _ in range(heats.turns):
        first_shard = command.score(work, bench).first_shard_s
        bare = command.bare_shard_s(work)
        print(
            f"  {first_shard:.1f} s, {first_shard / bare:.2f} times a bare script's {bare:.1f} s;"
            f" --help {command.seconds_of('-m', 'raybatch', '--help'):.2f} s",
            flush=True,
        )


PARTS = {part.__name__: part for part in (short, long, encoder, default, passages, ensemble, start)}


def _race(bench: Bench, work: Workload, heats: Heats, smallest_batch: int) -> None:
    rows, first = len(work.texts), smallest_batch * SCALE[bench.device]
    sizes = [first << n for n in range(10) if first << n <= rows]
    works = {precision: replace(work, precision=precision) for precision in _precisions(bench)}
    sizes, larger = heats.batch_sizes or sizes, heats.batch_sizes or sizes[1:] or sizes
    name = "generate" if work.decodes else "encoder"
    plain = {
        p: Entry(f"{name}, {p}, batches of {{}}", partial(apart, rivals.plain, works[p]), sizes)
        for p in _rivals_precisions(bench)
        if heats.has("transformers", p)
    }
    ours = _our_entries(bench, work, heats)
    others = _ctranslate2(bench, work, heats, larger)  # it gains from larger batches
    # Each of ours runs next to its rival, as a shared machine's speed drifts.
    entries = [side[p] for p in works for side in (plain, ours, others) if p in side]
    hold_heat(entries, rows, heats.turns)

    for precision in (p for p in ours if p != "int8" and heats.has("limit", p)):
        operations = limit.operations(work, entries[0].trials[0].outputs)
        rate = apart(limit.best_rate, works[precision])
        least = operations / rate
        print(
            f"  {f'matrix products alone, {precision}':42}{rows / least:8.3f}"
            f"{entries[0].seconds / least:7.2f}   at {rate / 1e9:,.0f} GFLOP/s;"
            f" raybatch reaches {least / ours[precision].seconds:.0%} of it"
        )
    for precision, rival in (*plain.items(), *others.items()):
        if precision in ours:
            print(f"  {compared(ours[precision], rival)}")


def _race_encoders(bench: Bench, task: Task, rows: int, heats: Heats, smallest_batch: int) -> None:
    """The search for groups follows the scores, and its cost is bounded, so it has its own line."""
    if not (bench.data and importlib.util.find_spec("sentence_transformers")):
        print("  Skipped: it needs --data, and the `bench` extra.")
        return
    from benchmarks import command

    work = replace(bench.workload(task, rows), passes=(PROFILE,), fit_rows=3000, groups=False)
    sizes = heats.batch_sizes or [smallest_batch * SCALE[bench.device] << n for n in range(5)]
    precisions = [p for p in _precisions(bench) if heats.has("raybatch", p)]
    works = {p: command.fitted(replace(work, precision=p), bench) for p in precisions}
    ours = {p: _ours(f"raybatch, {p}", bench, works[p]) for p in precisions}
    theirs = {p: [] for p in get_args(Precision)}
    for precision in (p for p in _rivals_precisions(bench) if heats.has("torch", p)):
        encode = partial(apart, rivals.sentence_transformers, replace(work, precision=precision))
        theirs[precision].append(Entry(f"torch, {precision}, batches of {{}}", encode, sizes))
    with ExitStack() as processes:
        for precision, entry in _runtimes(bench, work, heats, sizes, processes):
            theirs[precision].append(entry)
        entries = [e for p in theirs for e in (*theirs[p], ours.get(p)) if e]
        if "int8" in ours and heats.has("groups", "int8"):
            grouped = replace(works["int8"], groups=True)
            entries.append(_ours("raybatch, int8, with groups", bench, grouped))
        hold_heat(entries, len(work.texts), heats.turns)
    for precision in (p for p in ours if theirs[p]):
        fastest = min(theirs[precision], key=lambda entry: entry.seconds)
        print(f"  {compared(ours[precision], fastest)}")


def _runtimes(
    bench: Bench, work: Workload, heats: Heats, sizes: Sequence[int], processes: ExitStack
) -> Iterator[tuple[Precision, Entry]]:
    if bench.device != "cpu" or not rivals.PEERS_PYTHON.exists():
        print("  ONNX Runtime and OpenVINO are skipped: they need a CPU, and `make bench`.")
        return
    for backend, export, precision in rivals.EXPORTS:
        if precision in _precisions(bench) and heats.has(backend, precision):
            peer = rivals.peer(replace(work, precision=precision), backend, export, bench.scratch)
            name = f"{backend} {export}, {precision}, batches of {{}}"
            yield precision, Entry(name, processes.enter_context(peer), sizes)


def _precisions(bench: Bench) -> list[Precision]:
    """Without bfloat16 on a device that would emulate it, nor int8 on a GPU."""
    floats = dict.fromkeys(["float32", native_precision(bench.device)])
    return [*floats, "int8"] if bench.device == "cpu" else [*floats]


def _rivals_precisions(bench: Bench) -> list[Precision]:
    return ["float32"] if bench.device == "cpu" else _precisions(bench)


def _our_entries(bench: Bench, work: Workload, heats: Heats) -> dict[str, Entry]:
    return {
        precision: _ours(f"raybatch, {precision}", bench, replace(work, precision=precision))
        for precision in _precisions(bench)
        if heats.has("raybatch", precision)
    }


def _ours(name: str, bench: Bench, work: Workload) -> Entry:
    if not bench.data:
        return Entry(name, lambda _: apart(trials.engine, work))
    from benchmarks import command  # a bare GPU host may lack what this imports

    return Entry(name, lambda _: command.trial(work, bench))


def _ctranslate2(
    bench: Bench, work: Workload, heats: Heats, sizes: Sequence[int]
) -> dict[str, Entry]:
    kinds = ("float32", "int8") if bench.device == "cpu" else _precisions(bench)
    kinds = [kind for kind in kinds if heats.has("ctranslate2", kind)]
    if not (work.decodes and kinds):
        return {}
    if not importlib.util.find_spec("ctranslate2"):
        print("  CTranslate2 is skipped: install the `bench` extra.")
        return {}
    folder = bench.scratch / "ctranslate2"
    apart(rivals.convert, work, folder)
    return {
        kind: Entry(
            f"CTranslate2, {kind}, batches of {{}}",
            partial(apart, rivals.ctranslate2, work, folder, kind),
            sizes,
        )
        for kind in kinds
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path)
    source.add_argument("--random", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS + EXTRAS, default=())
    parser.add_argument("--precisions", nargs="+", choices=get_args(Precision), default=())
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=(), help="The rivals'.")
    parser.add_argument("--rows", type=int, help="In the place of each part's own number.")
    parser.add_argument("--avx2", action="store_true", help="Limit the decoders to AVX2.")
    options = parser.parse_args()
    if options.avx2:
        kernels.limit_to_avx2()
    heats = Heats(
        options.turns, options.only, options.precisions, options.batch_sizes, options.rows
    )

    device, threads = default_device(), torch.get_num_threads()
    name = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else torch.cpu.get_capabilities()["cpu_name"]
    )
    libraries = (f"{library} {version(library)}" for library in ("torch", "transformers"))
    print(name, f"{threads} threads", *libraries, sep=", ")
    print("Peak memory is a GPU's tensors, or else one process's: for raybatch, its worker's.")
    for name in options.parts:
        print(PARTS[name].__doc__, flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Bench(options.data, Path(scratch), device, threads), heats)


if __name__ == "__main__":
    main()
