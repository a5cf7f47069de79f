"""raybatch against `generate`, CTranslate2 and the machine's limit. This is `make bench`.

    python -m benchmarks.race --data DIR [--parts short long encoder ensemble start]
    python -m benchmarks.race --random

DIR holds wmt_en_de and cnn_dailymail, and raybatch is timed by the `score_s` of its command.
`--random` times the engine alone, on random weights, with no Ray and no download.
"""

import argparse
import importlib.util
import tempfile
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import limit, rivals, trials
from benchmarks.heat import Entry, hold_heat
from benchmarks.trials import apart
from benchmarks.workloads import LONG, SHORT, Bench, Workload
from raybatch.models.device import default_device, native_precision
from raybatch.runners.encoder import ENCODER

MEMBERS = 5
SCALE = {"cpu": 1, "cuda": 8}  # of the rows, and of the smallest batch that `generate` tries


def short(bench: Bench, turns: int) -> None:
    """Eight scores of sentences, with t5-small"""
    _race(bench, bench.workload(SHORT, 256 * SCALE[bench.device]), turns, smallest_batch=8)


def long(bench: Bench, turns: int) -> None:
    """Eight scores of news articles, with bart-large-cnn"""
    _race(bench, bench.workload(LONG, 4 * SCALE[bench.device]), turns, smallest_batch=2)


def encoder(bench: Bench, turns: int) -> None:
    """`md_enc` alone, with t5-small"""
    work = bench.workload(SHORT, 1024 * SCALE[bench.device])
    _race(bench, replace(work, passes=(ENCODER,)), turns, smallest_batch=8)


def ensemble(bench: Bench, turns: int) -> None:
    """Fourteen scores of five members on one device, against one model's eight"""
    work = bench.workload(SHORT, 128 * SCALE[bench.device])
    one = _ours("one model", bench, work)
    several = _ours(f"{MEMBERS} members", bench, bench.ensemble(work, MEMBERS))
    hold_heat([one, several], len(work.texts), turns)
    print(f"  {MEMBERS} members take {several.seconds / one.seconds:.2f} times one model's time")


def start(bench: Bench, turns: int) -> None:
    """From the command to its first shard of scores, against a script that only encodes it"""
    if not bench.data:
        print("  Skipped: it needs --data.")
        return
    from benchmarks import command

    work = replace(bench.workload(SHORT, 16), passes=(ENCODER,))
    for _ in range(turns):
        first_shard = command.score(work, bench).first_shard_s
        bare = command.bare_shard_s(work)
        print(
            f"  {first_shard:.1f} s, {first_shard / bare:.2f} times a bare script's {bare:.1f} s;"
            f" --help {command.seconds_of('-m', 'raybatch', '--help'):.2f} s",
            flush=True,
        )


PARTS = {part.__name__: part for part in (short, long, encoder, ensemble, start)}


def _race(bench: Bench, work: Workload, turns: int, smallest_batch: int) -> None:
    rows, first = len(work.texts), smallest_batch * SCALE[bench.device]
    sizes = [first << n for n in range(10) if first << n <= rows]
    works = [work]
    if native_precision(bench.device) == "bfloat16":
        works.append(replace(work, precision="bfloat16"))
    else:
        print("  bfloat16 is skipped: this device would emulate it.")
    name = "generate" if work.decodes else "encoder"
    entries = [
        Entry(f"{name}, {w.precision}, batches of {{}}", partial(apart, rivals.plain, w), sizes)
        for w in works
    ]
    ours = [_ours(f"raybatch, {w.precision}", bench, w) for w in works]
    others = _ctranslate2(bench, work, sizes[1:])  # it gains from larger batches
    hold_heat([*entries, *others, *ours], rows, turns)

    operations = limit.operations(work, entries[0].trials[0].outputs)
    for one, entry in zip(works, ours, strict=True):
        rate = apart(limit.best_rate, one)
        least = operations / rate
        print(
            f"  {f'matrix products alone, {one.precision}':42}{rows / least:8.3f}"
            f"{entries[0].seconds / least:7.2f}   at {rate / 1e9:,.0f} GFLOP/s;"
            f" raybatch reaches {least / entry.seconds:.0%} of it"
        )
    for rival in (*entries[1:], *others[-1:]):
        ratio = rival.seconds / ours[-1].seconds
        print(f"  {ours[-1].name} is {ratio:.2f} times {rival.name.format(*rival.settings)}")


def _ours(name: str, bench: Bench, work: Workload) -> Entry:
    if not bench.data:
        return Entry(name, lambda _: apart(trials.engine, work))
    from benchmarks import command  # a bare GPU host may lack what this imports

    return Entry(name, lambda _: command.trial(work, bench))


def _ctranslate2(bench: Bench, work: Workload, sizes: list[int]) -> list[Entry]:
    if not work.decodes:
        return []
    if not importlib.util.find_spec("ctranslate2"):
        print("  CTranslate2 is skipped: install the `bench` extra.")
        return []
    folder = bench.scratch / "ctranslate2"
    apart(rivals.convert, work, folder)
    return [
        Entry(
            f"CTranslate2, {kind}, batches of {{}}",
            partial(apart, rivals.ctranslate2, work, folder, kind),
            sizes,
        )
        for kind in ("float32", "int8")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path)
    source.add_argument("--random", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--turns", type=int, default=2)
    options = parser.parse_args()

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
            PARTS[name](Bench(options.data, Path(scratch), device, threads), options.turns)


if __name__ == "__main__":
    main()
