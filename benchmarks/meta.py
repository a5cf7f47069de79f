"""`meta` through the command line, against its models' bare forward passes.

    python -m benchmarks.meta --data DIR

DIR holds mnli/dev.parquet. The classifier's checkpoints are a sentence encoder under random heads,
which cost what trained ones do. The bare passes are transformers' own, in float32 batches sorted
by length; their loading and tokenising are not timed, while `score_s` includes all of that.
"""

import argparse
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)
from transformers.utils import logging

from benchmarks.command import run
from raybatch.runners.class_dropout import SAMPLE_COUNT

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "distilbert/distilgpt2"
BATCH_ROWS = 16


def save_checkpoints(folder: Path, seeds: int, epochs: int) -> list[Path]:
    paths = [folder / f"seed{s}" / f"epoch{e + 1}" for s in range(seeds) for e in range(epochs)]
    for number, path in enumerate(paths):
        torch.manual_seed(number)
        model = AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=3)
        model.save_pretrained(path)
        AutoTokenizer.from_pretrained(ENCODER).save_pretrained(path)
    return paths


@torch.inference_mode()
def bare_seconds(auto_class, name, texts: list, *, dropout: bool = False) -> float:
    """Of one pass over `texts`, each a text or a pair."""
    model = auto_class.from_pretrained(name, dtype=torch.float32).train(dropout)
    model.config.use_cache = False
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lengths = [len(ids) for ids in tokenizer(texts)["input_ids"]]
    ordered = [text for _, text in sorted(zip(lengths, texts, strict=True))]
    batches = [
        tokenizer(ordered[start : start + BATCH_ROWS], padding=True, return_tensors="pt")
        for start in range(0, len(texts), BATCH_ROWS)
    ]
    model(**batches[0])  # the first call also reads the weights from disk
    started = time.perf_counter()
    for batch in batches:
        model(**batch)
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    corpus = options.data.absolute() / "mnli/dev.parquet"
    table = pq.read_table(corpus)
    rows = table[: options.rows].to_pylist()
    pairs = [(row["text"], row["text_pair"]) for row in rows]
    joined = [" ".join(pair) for pair in pairs]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        paths = save_checkpoints(scratch / "classifier", options.seeds, options.epochs)
        pq.write_table(table[-16:], scratch / "fit.parquet")
        job = {
            "classifier": str(scratch / "classifier"),
            "language_model": LANGUAGE_MODEL,
            "sentence_encoder": ENCODER,
            "fit": str(scratch / "fit.parquet"),
            "datasets": {"mnli": {"path": str(corpus), "rows": len(rows)}},
            "scores": ["meta"],
            "precision": "float32",
        }
        done = run(job, scratch / "out")
        classifier = AutoModelForSequenceClassification
        bare = {
            f"{len(paths)} checkpoints": sum(bare_seconds(classifier, p, pairs) for p in paths),
            f"{SAMPLE_COUNT} dropout passes": sum(
                bare_seconds(classifier, paths[0], pairs, dropout=True) for _ in range(SAMPLE_COUNT)
            ),
            "language model": bare_seconds(AutoModelForCausalLM, LANGUAGE_MODEL, joined),
            "sentence encoder": bare_seconds(AutoModel, ENCODER, joined),
        }
    total = sum(bare.values())
    print(f"{len(rows):,} MNLI pairs, {torch.get_num_threads()} threads")
    for name, seconds in (bare | {"bare passes in all": total}).items():
        print(f"  {name:22}{seconds:7.1f} s")
    print(
        f"  {'meta (score_s)':22}{done.score_s:7.1f} s  {done.score_s / total:.2f}x"
        f"  (target: 1.2x at most)  actor's peak {done.actor_gb:.2f} GB"
    )


if __name__ == "__main__":
    main()
