"""A trial of contrastive tuning with no labels, which raybatch does not offer.

    python -m benchmarks.simcse --data DIR [--model NAME] [--sets stack ...]

It tunes a sentence encoder's upper half for one epoch on the fit rows, and compares `ood` before
and after as `benchmarks.encoders` does. A row is drawn to itself under other dropout, as in SimCSE
(Gao et al., 2021). That lowered Stack Overflow's AUROC to 0.646.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.encoders import CALIBRATION_ROWS, FIT_ROWS, LINE, measure
from benchmarks.topics import MINILM, SETS, open_set

BATCH_ROWS, ROWS_A_PASS = 128, 32
LEARNING_RATE, TEMPERATURE = 1e-4, 0.05


def tune(model: str, texts: np.ndarray, folder: Path) -> None:
    torch.manual_seed(0)
    encoder = SentenceTransformer(model, device="cpu").train().requires_grad_(False)
    layers = encoder[0].auto_model.encoder.layer
    upper = layers[len(layers) // 2 :].requires_grad_(True)
    optimizer = torch.optim.AdamW(upper.parameters(), LEARNING_RATE)
    for batch in np.array_split(np.arange(len(texts)), 2 * len(texts) // BATCH_ROWS):
        rows = np.array(sorted(batch.repeat(2), key=lambda row: len(texts[row])))  # to pad little
        parts = np.array_split(texts[rows], BATCH_ROWS // ROWS_A_PASS)
        outputs = (encoder(encoder.preprocess(list(part))) for part in parts)
        vectors = torch.cat([output["sentence_embedding"] for output in outputs])
        is_self = torch.eye(len(rows), dtype=torch.bool)
        logits = (vectors @ vectors.T / TEMPERATURE).masked_fill(is_self, -torch.inf)
        is_twin = torch.tensor(rows[:, None] == rows) & ~is_self
        (-logits.log_softmax(1)[is_twin].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    encoder.save(str(folder), create_model_card=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--output", type=Path, help="Keeps models and results for the next time.")
    options = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        kept = options.output or Path(scratch)
        for name in options.sets:
            tables = open_set(options.data, name, FIT_ROWS + CALIBRATION_ROWS, seed=0)
            if not (tuned := kept / name).exists():
                tune(options.model, tables[0]["text"].to_numpy()[:FIT_ROWS], tuned)
            for kind, model in (("stock", options.model), ("tuned", str(tuned))):
                settings = {"model": model, "precision": "float32"}
                cell = measure(settings, tables, "no labels", kept / "out")
                print(LINE.format(kind, name, *cell), flush=True)


if __name__ == "__main__":
    main()
