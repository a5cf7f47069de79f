"""A trial of contrastive tuning with no labels, which raybatch does not offer.

    python -m benchmarks.simcse --data DIR [--sets stack ...] [--output DIR]

It tunes all-MiniLM-L6-v2's upper half for one epoch on the fit rows, and compares `ood` before
and after as `benchmarks.encoders` does. A row is drawn to itself under other dropout, as in SimCSE
(Gao et al., 2021). That lowered Stack Overflow's AUROC to 0.646.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.encoders import try_tuning
from benchmarks.topics import MINILM

BATCH_ROWS, ROWS_A_PASS = 128, 32
LEARNING_RATE, TEMPERATURE = 1e-4, 0.05


def tune(fit: pa.Table, folder: Path) -> None:
    texts = fit["text"].to_numpy()
    torch.manual_seed(0)
    encoder = SentenceTransformer(MINILM, device="cpu").train().requires_grad_(False)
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


if __name__ == "__main__":
    try_tuning(tune, "no labels", __doc__)
