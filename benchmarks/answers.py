"""`p_error` on a translation system's rated answers, and on a classifier's mistakes.

    python -m benchmarks.answers --data DIR [--cases logs encoder classifier sampling]

DIR holds the corpora of docs/results.md. A gap is `expected_wrong` less the true share, in points.

`logs` and `encoder` learn from the 1,000 rows of each MLQE pair's `dev`, on which the method was
chosen, and score the 1,000 of `test`. For the gap, the even rows are rated and the odd ones scored.
`encoder` adds paraphrase-multilingual-MiniLM-L12-v2. `sampling` counts the lowest 17% of a pair's
ratings as wrong, draws 100, 300 or 1,000 rated rows from one half of it, and scores the other half.
Thumbs are drawn with replacement.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

import raybatch
from raybatch.pipeline.logged import logged_answers
from raybatch.report.context import RatedRows
from raybatch.report.stats import errors, sampling
from raybatch.runners.answer import ANSWER
from raybatch.scores import error_model
from raybatch.scores.error_features import features
from raybatch.scores.rows import Rows

PAIRS = ("en_de", "et_en", "en_zh", "ru_en")
ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LOGGED = {"output": "output", "logprobs": "logprobs"}
AT_LEAST = 70
WRONG_SHARE = 0.17  # in the case `sampling`, of the lowest ratings
ODDS = (1, 3, 15)  # how many times as often a wrong answer is rated
SEEDS = 50


def run(job: dict[str, Any], output: Path) -> dict[str, tuple[pa.Table, dict[str, float]]]:
    """Each dataset's scores, and its `expected_wrong`."""
    datasets = raybatch.run(job | {"resources": {"executor": "local"}}, output)["datasets"].items()
    return {n: (pq.read_table(output / "scores" / n), d["expected_wrong"]) for n, d in datasets}


def calibration_error(p_error: np.ndarray, wrong: np.ndarray) -> float:
    bins = np.minimum(10 * p_error, 9).astype(int)
    return np.abs(np.bincount(bins, p_error - wrong)).sum() / len(wrong)


def translations(data: Path, pair: str, keys: dict[str, str], output: Path) -> dict[str, float]:
    def scored(rated: pa.Table, **nights: pa.Table) -> dict[str, Any]:
        datasets = {name: {"table": rows, **LOGGED} for name, rows in nights.items()}
        rule = {"quality": "quality", "at_least": AT_LEAST, "sampling": "random"}
        job = {"rated": {"table": rated, **LOGGED, **rule}}
        results = run(job | keys | {"datasets": datasets}, output)
        return {n: (*results[n], nights[n]["quality"].to_numpy() < AT_LEAST) for n in nights}

    dev, test = (pq.read_table(data / f"mlqe_{pair}/{split}.parquet") for split in ("dev", "test"))
    table, _, wrong = scored(dev, test=test)["test"]
    figures = {name: roc_auc_score(wrong, table[name]) for name in ("output_nll", "p_error")}

    pooled = pa.concat_tables([dev, test])
    even, odd = (pooled.take(np.arange(first, len(pooled), 2)) for first in (0, 1))
    weights = np.array([len(text.split()) ** 2 for text in odd["text"].to_pylist()])
    long = odd.take(np.random.default_rng(0).choice(len(odd), len(odd), p=weights / weights.sum()))
    nights = scored(even, odd=odd, long=long)
    table, _, wrong = nights["odd"]
    figures["ECE"] = calibration_error(table["p_error"].to_numpy(), wrong)
    for name, (_, expected, wrong) in nights.items():
        figures[f"gap, {name}"] = 100 * (expected["share"] - wrong.mean())
    halves = (np.mean(rows["quality"].to_numpy() < AT_LEAST) for rows in (even, odd))
    return figures | {"even - odd": 100 * np.subtract(*halves)}


def mistakes(data: Path, output: Path) -> None:
    tables = {name: pq.read_table(data / f"{name}.parquet") for name in ("sst2/dev", "imdb/test")}
    even, odd = (
        {
            n[:4]: t.select(["text", "label"]).take(np.arange(first, len(t), 2))
            for n, t in tables.items()
        }
        for first in (0, 1)
    )
    rated = {"table": pa.concat_tables(even.values()), "sampling": "random"}
    job = {"classifier": CLASSIFIER, "rated": rated}
    datasets = {name: {"table": rows} for name, rows in odd.items()}
    for name, (table, expected) in run(job | {"datasets": datasets}, output).items():
        wrong = (table["prediction"].to_numpy() == "POSITIVE") != odd[name]["label"].to_numpy()
        print(
            f"{name}: AUROC {roc_auc_score(wrong, table['p_error']):.4f} by p_error, "
            f"{roc_auc_score(~wrong, table['confidence']):.4f} by confidence; "
            f"{wrong.mean():.1%} wrong, {expected['share']:.1%} expected"
        )


def shares_given(data: Path, pair: str, size: int, odds: int) -> Iterator[dict[str, bool]]:
    """For each seed, whether a job with no `rated.sampling` gives a share of wrong answers.

    Half of the rows may be rated, and the night is the other half, or both. Thumbs are drawn with
    replacement, as there are too few wrong answers for 1,000 of them.
    """
    table = pq.read_table([data / f"mlqe_{pair}/{split}.parquet" for split in ("dev", "test")])
    keys, quality = np.arange(len(table), dtype=np.uint64), table["quality"].to_numpy()
    rows = Rows(keys, {ANSWER: logged_answers(table)}, texts=table["text"].to_numpy())
    columns, wrong = (
        features(rows, ["logprobs", "words"]),
        quality < np.quantile(quality, WRONG_SHARE),
    )
    for seed in range(SEEDS):
        draw = np.random.default_rng(seed)
        half, others = np.split(draw.permutation(len(table)), 2)
        weights = np.where(wrong[half], odds, 1)
        rated = draw.choice(half, size, replace=odds > 1, p=weights / weights.sum())
        chosen = {name: values[rated] for name, values in columns.items()}
        if not error_model.is_enough(wrong[rated]):
            continue  # the job would be refused
        fit = error_model.fit(chosen, 1.0 - wrong[rated], wrong[rated], keys[rated], 0, None)
        p_error = error_model.predict(fit.arrays, columns)
        outside, given = error_model.is_outside(fit.arrays, columns), {}
        for name, night in {"apart": others, "overlapping": keys}.items():
            sums = {name: errors.terms(p_error[night], outside[night].sum())}
            given[name] = not sampling.no_estimates(sums, RatedRows.of(fit))
        yield given


def thumbs(data: Path) -> None:
    print("The share of samples that get an estimate, in all and for", *PAIRS)
    for odds, size in product(ODDS, (100, 300, 1000)):
        by_pair = [list(shares_given(data, pair, size, odds)) for pair in PAIRS]
        for night in ("apart", "overlapping"):
            given = [[seed[night] for seed in seeds] for seeds in by_pair]
            shares = (f"{np.mean(some):6.1%}" for some in (np.concatenate(given), *given))
            count = sum(map(len, given))
            print(f"odds {odds:2}, {size:4} rated, {night:11} of {count}:", *shares, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cases = {"logs": {}, "encoder": {"sentence_encoder": ENCODER}, "classifier": None}
    cases["sampling"] = None
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    options = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    for case in options.cases:
        if case == "sampling":
            thumbs(options.data)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            if (keys := cases[case]) is None:
                mistakes(options.data, Path(scratch))
                continue
            by_pair = [translations(options.data, pair, keys, Path(scratch)) for pair in PAIRS]
        print(f"{case:12}", *(f"{name:>8}" for name in (*PAIRS, "mean |x|")))
        for name in by_pair[0]:
            values = [figures[name] for figures in by_pair]
            print(
                f"{name:12}", *(f"{x:8.3f}" for x in (*values, np.abs(values).mean())), flush=True
            )


if __name__ == "__main__":
    main()
