"""The search for neighbours in a large fit: its time against the model's, and what a sample costs.

    python -m benchmarks.neighbours --data DIR [--rows 1000000]

However many fit rows a job has, `ood` searches a sample of 32,768 and `meta_density` one of 10,000.
This times both in CPU seconds against MiniLM in int8, on short rows and one thread. It then
compares the flags of `ood` from a sample with those from all the real rows. No corpus here has
`--rows`, so that many vectors are also made up, each between a real row and one of its neighbours.
Those have no rarer topics than the real rows, so they understate what a sample can lose.

The in-domain rows are those of CLINC150, ROSTD and Stack Overflow together. The others are the
out-of-scope requests of the first two, and Stack Overflow's every fourth class.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from threadpoolctl import threadpool_limits

from benchmarks.topics import MINILM, figures
from raybatch.engine.engine import Engine
from raybatch.models.spec import EngineSpec, Weights
from raybatch.runners.encoder import Encoded
from raybatch.runners.profile import PROFILE
from raybatch.runners.sentence import SENTENCE
from raybatch.scores import meta_density, ood
from raybatch.scores.density import FitOptions
from raybatch.scores.neighbours import NEIGHBOURS, nearest_rows, unit
from raybatch.scores.ood_signals import stored, topic_states
from raybatch.scores.rows import Rows
from raybatch.scores.score import Fit
from raybatch.scores.topic import Neighbours

CALIBRATION_ROWS, INSIDE_ROWS, OUTSIDE_ROWS, SHARD_ROWS = 2000, 2000, 1500, 1024
RATE = 0.01
OPTIONS = FitOptions(0, 0, "int8")


def read_texts(data: Path) -> tuple[list[str], list[str]]:
    """The fit rows; and the calibration rows, the other in-domain rows and the rest, in turn."""

    def read(*names: str) -> pa.Table:
        paths = [path for name in names for path in sorted((data / name).glob("*.parquet"))]
        return pa.concat_tables(pq.read_table(p, columns=["text", "label_name"]) for p in paths)

    def shuffled(*tables: pa.Table) -> list[str]:
        texts = sorted({text for table in tables for text in table["text"].to_pylist()})
        return np.random.default_rng(0).permutation(np.array(texts, object)).tolist()

    stack = read("stackoverflow")
    is_new = pc.field("label_name").isin(sorted(stack["label_name"].unique().to_pylist())[3::4])
    inside = shuffled(read("clinc150", "rostd"), stack.filter(~is_new))
    outside = shuffled(read("clinc150_oos", "rostd_ood"), stack.filter(is_new))
    held = CALIBRATION_ROWS + INSIDE_ROWS
    return inside[held:], inside[:held] + outside[:OUTSIDE_ROWS]


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def by_shard(work: Callable[[Rows], np.ndarray], rows: Rows) -> np.ndarray:
    places = np.arange(len(rows.keys))
    shards = np.split(places, places[SHARD_ROWS::SHARD_ROWS])
    return np.concatenate([work(rows.take(shard)) for shard in shards])


def show(name: str, scores: np.ndarray, exact: np.ndarray) -> None:
    def flags(values: np.ndarray) -> np.ndarray:
        return values[CALIBRATION_ROWS:] > np.quantile(values[:CALIBRATION_ROWS], 1 - RATE)

    auroc, caught = figures(scores[:-OUTSIDE_ROWS], scores[-OUTSIDE_ROWS:])
    ours, theirs = flags(scores), flags(exact)
    print(
        f"  {name:34}{auroc:.4f} / {caught:.3f}, {ours[:INSIDE_ROWS].mean():.1%} in-domain "
        f"flagged. Of {theirs.sum()} flags {sum(theirs & ~ours)} go, {sum(ours & ~theirs)} come",
        flush=True,
    )


def compare_times(known: Rows, asked: Rows, fit: Fit, model_seconds: float) -> None:
    def as_sentences(rows: Rows) -> Rows:
        profile = rows.results[PROFILE]
        encoded = Encoded(profile.n_tokens, profile.truncated, unit(profile.mean))
        return Rows(rows.keys, {SENTENCE: encoded})

    space = stored(Neighbours, "ood_topic", fit.arrays)
    density = meta_density.fit(as_sentences(known.sample(meta_density.MOST_ROWS, 0)), OPTIONS)
    print("As shares of the model's time:")
    for name, work in {
        "the search of ood": lambda rows: space.remoteness(topic_states(rows)),
        "all of ood": lambda rows: ood.compute(fit, rows)["ood"],
        "meta_density": lambda r: meta_density.compute(density, as_sentences(r))["meta_density"],
    }.items():
        print(f"  {name:34}{timed(by_shard, work, asked)[1] / model_seconds:.2f}", flush=True)


def compare_samples(known: Rows, asked: Rows, of_sample: Fit) -> None:
    def scores(fit: Fit) -> np.ndarray:
        return by_shard(lambda rows: ood.compute(fit, rows)["ood"], asked)

    exact = scores(ood.fit(known, OPTIONS))
    show(f"ood, all {len(known.keys):,} real rows", exact, exact)
    show(f"{ood.MOST_ROWS:,} of them", scores(of_sample), exact)
    show("4,096 of them", scores(ood.fit(known.sample(4096, 0), OPTIONS)), exact)


def compare_made_up(known: np.ndarray, asked: np.ndarray, count: int) -> None:
    def remoteness(vectors: np.ndarray) -> np.ndarray:
        products = (torch.from_numpy(asked) @ c.T for c in torch.from_numpy(vectors).split(2048))
        best = torch.cat([product.topk(NEIGHBOURS).values for product in products], dim=1)
        return -best.topk(NEIGHBOURS).values.mean(1).numpy()

    random, grown = np.random.default_rng(0), np.empty((count, known.shape[1]), np.float32)
    neighbours = nearest_rows(known, known, 1 + 2 * NEIGHBOURS)
    for part in np.array_split(grown, 100):
        rows = random.integers(len(known), size=len(part))
        others = neighbours[rows, random.integers(neighbours.shape[1], size=len(part))]
        part[:] = unit(known[rows] + random.random((len(part), 1), np.float32) * known[others])
    exact = remoteness(grown)
    show(f"neighbours, {count:,} made-up rows", exact, exact)
    show(f"{ood.MOST_ROWS:,} of them", remoteness(grown[: ood.MOST_ROWS]), exact)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    texts = read_texts(options.data)
    torch.set_num_threads(1)
    threadpool_limits(1)
    engine = Engine(EngineSpec(Weights(MINILM), precision="int8"))

    def encode(texts: list[str]) -> Rows:
        results = engine.run(pa.table({"text": texts}), {PROFILE}).results
        return Rows(np.arange(len(texts), dtype=np.uint64), results)

    known, (asked, seconds) = encode(texts[0]), timed(encode, texts[1])
    print(f"The model reads {len(asked.keys) / seconds:,.0f} rows a second.")
    fit, fitting = timed(ood.fit, known.sample(ood.MOST_ROWS, 0), OPTIONS)
    print(f"The fit of `ood` takes {fitting:.1f} s.")
    compare_times(known, asked, fit, seconds)
    compare_samples(known, asked, fit)
    compare_made_up(*(np.float32(topic_states(rows)) for rows in (known, asked)), options.rows)


if __name__ == "__main__":
    main()
