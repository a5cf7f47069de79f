"""Stock encoders on the four open sets of `benchmarks.topics`, with no classifier.

    python -m benchmarks.encoders --data DIR [--model NAME] [--precision int8] [--output DIR]

Each figure is the AUROC of `ood` on the first draw, then the share caught at 1% false alarms. In
brackets is the share of in-domain rows that the job flagged at a rate of 1%.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raybatch
from benchmarks.topics import MINILM, SETS, figures, open_set

FIT_ROWS, CALIBRATION_ROWS = 4000, 1000
LINE = "{}, {}: {:.3f} / {:.2f} ({:.1%})"
LABELS = {"no labels": {}, "with labels": {"label": "label_name"}}


def measure(
    settings: dict[str, Any], tables: list[pa.Table], labels: str, output: Path
) -> tuple[float, ...]:
    rows, inside, outside = tables
    job = {
        "fit": {"table": rows[:FIT_ROWS]} | LABELS[labels],
        "calibration": {"table": rows[FIT_ROWS:]},
        "datasets": {"in": {"table": inside}, "out": {"table": outside}},
        "groups": False,
        "resources": {"executor": "local"},
    }
    raybatch.run(settings | job, output)
    sides = [pq.read_table(output / "scores" / name) for name in ("in", "out")]
    flagged = sides[0]["flagged"].to_numpy().mean()
    return *figures(*(side["ood"].to_numpy() for side in sides)), flagged


def try_tuning(tune: Callable[[pa.Table, Path], None], labels: str, description: str) -> None:
    """The command of a trial, whose `tune` saves MiniLM in a folder after training on fit rows."""
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--output", type=Path, help="Keeps models and results for the next time.")
    options = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    by_set: dict[str, list[tuple[float, ...]]] = {"stock": [], "tuned": []}
    with tempfile.TemporaryDirectory() as scratch:
        kept = options.output or Path(scratch)
        for name in options.sets:
            tables = open_set(options.data, name, FIT_ROWS + CALIBRATION_ROWS, seed=0)
            if not (tuned := kept / name).exists():
                tune(tables[0][:FIT_ROWS], tuned)
            for kind, model in (("stock", MINILM), ("tuned", str(tuned))):
                settings = {"model": model, "precision": "float32"}
                by_set[kind].append(measure(settings, tables, labels, kept / "out"))
                print(LINE.format(kind, name, *by_set[kind][-1]), flush=True)
    for kind, cells in by_set.items():
        print(LINE.format(kind, "mean", *np.mean(cells, axis=0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--sentence-encoder", help="A second encoder, beside the model.")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--output", type=Path, help="Keeps the model's results for the next time.")
    options = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    keys = "model", "sentence_encoder", "precision"
    settings = {key: value for key in keys if (value := getattr(options, key))}
    with tempfile.TemporaryDirectory() as scratch:
        kept = options.output or Path(scratch)
        for labels in LABELS:
            by_set = []
            for name in options.sets:
                tables = open_set(options.data, name, FIT_ROWS + CALIBRATION_ROWS, seed=0)
                by_set.append(measure(settings, tables, labels, kept / "out"))
                print(LINE.format(labels, name, *by_set[-1]), flush=True)
            print(LINE.format(labels, "mean", *np.mean(by_set, axis=0)))


if __name__ == "__main__":
    main()
