"""Wrong answers with no ratings: `ungrounded`, `disagreement`, and the speed of their passes.

    python -m benchmarks.unsupported --data DIR [--cases context samples ratings speed]

DIR holds the corpora of docs/results.md. Each AUROC is of the test rows, with its standard error.
The weights were chosen once, on the `dev` splits, which `ratings` also learns from. The manual's
figure for EVOUNA needs `--rows 600`. `speed` compares with a float32 loop over the same pairs.
"""

import argparse
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import regex
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from sklearn.metrics import roc_auc_score

import raybatch
from raybatch.config.schema import NliModel

WITH_CONTEXT = ("ragtruth_qa", "ragtruth_summary", "ragtruth_data2txt", "begin_wow")
WITH_SAMPLES = ("evouna_nq", "wikibio_gpt3")
RESAMPLES = 200
SPEED_ROWS = 20  # of each set with a context, unless --rows says otherwise


def read(options: argparse.Namespace, name: str, split: str, most: int | None = None) -> pa.Table:
    """A seeded sample, which holds every smaller one."""
    rows = pq.read_table(options.data / name / f"{split}.parquet")
    return rows.take(
        np.sort(np.random.default_rng(0).permutation(len(rows))[: most or options.rows])
    )


def corpus(rows: pa.Table) -> dict[str, Any]:
    named = {"output", "context", "samples"}.intersection(rows.column_names)
    return {"table": rows} | {key: key for key in named}


def scored(options: argparse.Namespace, name: str, rows: pa.Table, **keys: Any) -> pa.Table:
    job = {"nli_model": options.nli_model, "precision": options.precision, **keys}
    job |= {"datasets": {"test": corpus(rows)}, "resources": {"executor": "local"}}
    raybatch.run(job, options.output / name)
    return pq.read_table(options.output / name / "scores" / "test")


def auroc(rows: pa.Table, values: Any) -> str:
    wrong, values = ~rows["correct"].to_numpy(), np.nan_to_num(np.asarray(values, float))
    draws = np.random.default_rng(0).integers(len(rows), size=(RESAMPLES, len(rows)))
    again = [roc_auc_score(wrong[d], values[d]) for d in draws if 0 < wrong[d].mean() < 1]
    return f"{roc_auc_score(wrong, values):.3f} ± {np.std(again):.3f}"


def within_models(rows: pa.Table, values: Any) -> str:
    """The AUROC over the pairs of a right and a wrong answer that one model gave, and each's."""
    wrong, models, values = ~rows["correct"].to_numpy(), rows["model"].to_numpy(), np.array(values)
    groups = {model: models == model for model in sorted(set(models))}
    pairs = {m: wrong[g].sum() * (~wrong[g]).sum() for m, g in groups.items()}
    each = {m: roc_auc_score(wrong[g], values[g]) for m, g in groups.items() if pairs[m]}
    pooled = np.average(list(each.values()), weights=[pairs[model] for model in each])
    return f"{pooled:.3f} ({', '.join(f'{model} {value:.2f}' for model, value in each.items())})"


def words(text: str) -> list[str]:
    return [word for word in regex.findall(r"\w+", text.lower()) if word not in ENGLISH_STOP_WORDS]


def new_words(row: dict[str, Any]) -> int:
    return len(set(words(row["output"])) - set(words(" ".join(row["context"]))))


def unshared_words(row: dict[str, Any]) -> float:
    ours, samples = set(words(row["output"])), (set(words(text)) for text in row["samples"])
    return 1 - np.mean([len(ours & s) / max(1, min(len(ours), len(s))) for s in samples])


def first_span_hits(rows: pa.Table, scores: pa.Table) -> list[bool]:
    """For each wrong answer, whether its first `unsupported` span overlaps a marked one."""
    return [
        any(a["start"] < b["end"] and b["start"] < a["end"] for a in ours[:1] for b in marked)
        for marked, ours in zip(
            rows["spans"].to_pylist(), scores["unsupported"].to_pylist(), strict=True
        )
        if marked
    ]


def share(hits: list[bool]) -> str:
    error = np.std(hits) / np.sqrt(len(hits))
    return f"{np.mean(hits):.1%} ± {error:.1%} of {len(hits)} wrong answers"


def context(options: argparse.Namespace) -> Iterator[str]:
    all_hits = []
    for name in WITH_CONTEXT:
        scores = scored(options, name, rows := read(options, name, "test"))
        values, baseline = scores["ungrounded"].to_numpy(), list(map(new_words, rows.to_pylist()))
        yield f"{name}, {len(rows)} rows: ungrounded {auroc(rows, values)}"
        yield f"  new words {auroc(rows, baseline)}"
        if "spans" in rows.column_names:
            all_hits += (hits := first_span_hits(rows, scores))
            yield f"  within models: ungrounded {within_models(rows, values)}"
            yield f"  within models: new words {within_models(rows, baseline)}"
            yield f"  first span: {share(hits)}"
    yield f"first span, in all: {share(all_hits)}"


def ratings(options: argparse.Namespace) -> Iterator[str]:
    for name in WITH_CONTEXT:
        dev, rows = read(options, name, "dev", options.ratings), read(options, name, "test")
        values = scored(options, name, rows, rated=corpus(dev) | {"sampling": "random"})["p_error"]
        yield f"{name}, {len(dev)} ratings: p_error {auroc(rows, values)}"
        if "model" in rows.column_names:
            yield f"  within models: {within_models(rows, values)}"


def samples(options: argparse.Namespace) -> Iterator[str]:
    for name in WITH_SAMPLES:
        rows = read(options, name, "test")
        scores = scored(options, name, rows, scores=options.sample_scores)
        for score in options.sample_scores:
            yield f"{name}, {len(rows)} rows: {score} {auroc(rows, scores[score])}"
        yield f"  shared words {auroc(rows, list(map(unshared_words, rows.to_pylist())))}"


def speed(options: argparse.Namespace) -> Iterator[str]:
    """Ours also finds the evidence. The loops are given its pairs, and compute in float32."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    from raybatch.engine.entailment import Entailment, EntailmentBatch
    from raybatch.models.spec import EngineSpec, Weights
    from raybatch.runners.grounding import GROUNDING

    sets = (read(options, name, "test", options.rows or SPEED_ROWS) for name in WITH_CONTEXT)
    rows = pa.concat_tables(table.select(["text", "context", "output"]) for table in sets)
    model = AutoModelForSequenceClassification.from_pretrained(options.nli_model).eval()
    tokenizer, by_row = AutoTokenizer.from_pretrained(options.nli_model), []

    def timed(name: str, work: Callable[[], Any]) -> str:
        wall, cpu = time.perf_counter(), time.process_time()
        work()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
        return f"{name}: {len(rows) / wall:.2f} rows a second, {len(rows) / cpu:.2f} a CPU second"

    @torch.inference_mode()
    def loop(calls: list[list[tuple[str, str]]]) -> None:
        for pairs in filter(None, calls):
            model(**tokenizer(pairs, padding=True, truncation=True, return_tensors="pt"))

    for precision in ("float32", "int8"):
        runner = Entailment(EngineSpec(Weights(options.nli_model), precision=precision))
        runner.run(rows[:1], {GROUNDING})
        with patch.object(
            EntailmentBatch, "judge", autospec=True, side_effect=EntailmentBatch.judge
        ) as judge:
            yield timed(f"raybatch, {precision}", lambda r=runner: r.run(rows, {GROUNDING}))
        by_row = [pairs for call in judge.call_args_list for pairs in call.args[1]]
    pairs = [pair for of_row in by_row for pair in of_row]
    loop([pairs[:1]])
    yield timed("transformers, a pair a call", lambda: loop([[pair] for pair in pairs]))
    batches = [pairs[first : first + 32] for first in range(0, len(pairs), 32)]
    yield timed("transformers, 32 pairs a call", lambda: loop(batches))


CASES = {case.__name__: case for case in (context, samples, ratings, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rows", type=int, help="a seeded sample of so many from each split")
    parser.add_argument("--ratings", type=int, help="the same for `dev` alone")
    parser.add_argument("--output", type=Path, help="keeps the model's results for a later call")
    parser.add_argument("--nli-model", default=NliModel().name)
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--sample-scores", nargs="+", default=["disagreement"])
    options = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        options.output = options.output or Path(scratch)
        for case in options.cases:
            for line in CASES[case](options):
                print(line, flush=True)


if __name__ == "__main__":
    main()
