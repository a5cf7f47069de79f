"""A trial of contrastive tuning on the fit rows' classes, which raybatch does not offer.

    python -m benchmarks.contrastive --data DIR [--sets stack ...] [--output DIR]

It tunes the upper half of all-MiniLM-L6-v2 for one epoch, so that the vectors of one class draw
together (Khosla et al., 2020). It compares `ood` before and after, as `benchmarks.encoders` does.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from torch import nn
from transformers import AutoModel

from benchmarks.encoders import try_tuning
from benchmarks.topics import MINILM
from raybatch.engine.sentence_encoder import SentenceEncoder
from raybatch.models import checkpoint
from raybatch.models.fetching import find
from raybatch.models.inputs import Input, collate
from raybatch.models.spec import EngineSpec, Weights
from raybatch.train.examples import hold_out
from raybatch.train.loop import fine_tune
from raybatch.train.spec import Example, TrainingSpec
from raybatch.train.tasks import TASKS, Loss, Tokenised, TrainingTask

BATCH_ROWS, LEARNING_RATE, TEMPERATURE = 128, 2e-4, 0.1
SENTENCE_FILES = "modules.json", "sentence_bert_config.json", "1_Pooling/config.json"


class SupervisedContrast(TrainingTask[tuple[Input, int]]):
    def load(self) -> Any:
        model = checkpoint.read_model(self.weights, torch.float32, AutoModel).requires_grad_(False)
        layers = model.encoder.layer
        layers[len(layers) // 2 :].requires_grad_(True)
        return model

    def tokenise(self, examples: Sequence[Example]) -> list[Tokenised[tuple[Input, int]]]:
        _, reader = SentenceEncoder.inspect(EngineSpec(self.weights))
        rows = reader.read([example.text for example in examples], [None] * len(examples))
        return [
            Tokenised((row, int(example.target)), len(row.ids), targets=1)
            for row, example in zip(rows, examples, strict=True)
        ]

    def loss(self, model: Any, rows: list[tuple[Input, int]]) -> Loss:
        """For each row, the mean −log softmax of its cosines to the others of its class."""
        batch = collate([row for row, _ in rows], model.config.pad_token_id, model.device)
        states = model(**batch).last_hidden_state * batch["attention_mask"][..., None]
        vectors = nn.functional.normalize(states.sum(1))
        classes = torch.tensor([label for _, label in rows], device=model.device)
        is_self = torch.eye(len(rows), dtype=torch.bool, device=model.device)
        logits = (vectors @ vectors.T / TEMPERATURE).masked_fill(is_self, torch.finfo().min)
        is_alike = (classes[:, None] == classes) & ~is_self
        totals = logits.log_softmax(1).where(is_alike, 0).sum(1)
        return Loss(-(totals / is_alike.sum(1).clamp(min=1)).sum())


def tune(fit: pa.Table, folder: Path) -> None:
    examples = [Example(row["text"], str(row["label"])) for row in fit.to_pylist()]
    TASKS["contrastive"], weights = SupervisedContrast, Weights(MINILM)
    spec = TrainingSpec(
        "contrastive", *hold_out(examples), "{text}", 1, LEARNING_RATE, BATCH_ROWS, None
    )
    fine_tune(weights, spec, 0, folder, threads=torch.get_num_threads(), report=lambda _: None)
    for name in SENTENCE_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(str(find(weights, name)), folder / name)


if __name__ == "__main__":
    try_tuning(tune, "with labels", __doc__)
