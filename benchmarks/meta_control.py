"""What Meta-Crafting's confidence feature scores with no shift at all, if it reads labels.

    python -m benchmarks.meta_control --data DIR [--rows 300]

One in-domain set is cut into two random halves. The feature is 1 − p(label). The first half has
its true labels, and the second a dummy label, as rows of unknown classes would.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

from raybatch.engine.classifier import Classifier
from raybatch.models.spec import EngineSpec, Weights
from raybatch.runners.classes import CLASSES

# Each classifier's corpus, and its own number for each of that corpus's labels.
CLASSIFIERS = {
    "facebook/bart-large-mnli": ("mnli/dev", [2, 1, 0]),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("sst2/dev", [0, 1]),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=300, help="Of each half.")
    options = parser.parse_args()
    for name, (corpus, numbers) in CLASSIFIERS.items():
        table = pq.read_table(options.data / f"{corpus}.parquet")
        table = table.take(np.random.default_rng(0).permutation(len(table))[: 2 * options.rows])
        found = Classifier(EngineSpec(Weights(name))).run(table, {CLASSES}).results[CLASSES]
        doubt, labels = -found.log_probability, np.array(numbers)[table["label"].to_numpy()]
        rows, is_second = np.arange(len(table)), np.arange(len(table)) >= len(table) // 2
        predicted = doubt.argmin(axis=1)
        readings = {
            "predicted class on both sides": predicted,
            "true label on both sides": labels,
            **{f"true label, then always {n}": np.where(is_second, n, labels) for n in numbers},
        }
        print(f"{name} on {corpus}: accuracy {np.mean(predicted == labels):.1%}")
        print(f"  {'1 − 1 / (2K)':32}{1 - 1 / (2 * len(numbers)):.3f}")
        for reading, chosen in readings.items():
            print(f"  {reading:32}{roc_auc_score(is_second, doubt[rows, chosen]):.3f}", flush=True)


if __name__ == "__main__":
    main()
