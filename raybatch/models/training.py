"""Fine-tuning one sequence-to-sequence model from one seed."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import (
    BatchEncoding,
    DataCollatorForSeq2Seq,
    PreTrainedModel,
    get_linear_schedule_with_warmup,
    set_seed,
)
from transformers.trainer_pt_utils import get_length_grouped_indices

from raybatch.errors import JobError, RunError
from raybatch.models import checkpoint
from raybatch.models.checks import Blueprint
from raybatch.models.lesson import Lesson, Pairs, Trained, Validated
from raybatch.models.spec import EngineSpec, Weights

Example = dict[str, list[int]]  # input_ids and labels

WARM_UP_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0
LONGEST_REFERENCE = 512


def blueprint(weights: Weights, lesson: Lesson) -> Blueprint:
    """Raises JobError for a model or prompt that cannot be trained. Reads no weights."""
    plan = Blueprint(EngineSpec(weights, lesson.prompt, lesson.max_tokens))
    if getattr(plan.prompt.tokenizer, "tgt_lang", "") is None:
        raise JobError(
            f"The tokenizer of {weights.location} names no target language. Save a copy of the "
            "model with `src_lang` and `tgt_lang` set on its tokenizer, and train that."
        )
    return plan


def fine_tune(
    weights: Weights,
    lesson: Lesson,
    seed: int,
    folder: Path,
    *,
    threads: int,
    report: Callable[[Trained | Validated], None],
) -> list[float]:
    """Train, save to `folder`, and return the validation loss at first and after each epoch.

    The seed decides the order of the rows and the dropout masks.
    """
    torch.set_num_threads(threads)
    plan, model = blueprint(weights, lesson), _trainable(weights)
    training = _tokenise(lesson.training, plan, lesson.max_tokens)
    validation = sorted(_tokenise(lesson.validation, plan, lesson.max_tokens), key=_length)
    collate = DataCollatorForSeq2Seq(plan.prompt.tokenizer)

    def batches(examples: Sequence[Example]) -> Iterator[BatchEncoding]:
        for start in range(0, len(examples), lesson.batch_size):
            yield collate(examples[start : start + lesson.batch_size]).to(model.device)

    def validate(epoch: int) -> float:
        loss = _mean_loss(model, batches(validation))
        report(Validated(epoch, loss))
        return loss

    set_seed(seed)
    step = _stepper(model, lesson)
    losses, rows = [validate(0)], 0
    for epoch in range(1, lesson.epochs + 1):
        for batch in batches(_shuffled(training, lesson.batch_size)):
            step(batch)
            rows += len(batch["labels"])
            report(Trained(rows))
        losses.append(validate(epoch))
    model.save_pretrained(folder)
    checkpoint.read_tokenizer(weights).save_pretrained(folder)  # ours remembers its last cut
    return losses


def _trainable(weights: Weights) -> Any:
    model = checkpoint.read_model(weights, torch.float32)
    # The engine's attention is made for decoding. T5's stacks each have their own configuration.
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            part.set_attn_implementation("sdpa")
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def _stepper(model: Any, lesson: Lesson) -> Callable[[BatchEncoding], None]:
    """AdamW, at a rate that rises briefly and then falls to nothing."""
    steps = lesson.epochs * math.ceil(len(lesson.training) / lesson.batch_size)
    optimizer = torch.optim.AdamW(
        model.parameters(), lesson.learning_rate, weight_decay=0.0, fused=True
    )
    schedule = get_linear_schedule_with_warmup(optimizer, int(WARM_UP_SHARE * steps), steps)

    def step(batch: BatchEncoding) -> None:
        _loss(model.train(), batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return step


@torch.no_grad()
def _mean_loss(model: Any, batches: Iterator[BatchEncoding]) -> float:
    """Over tokens, not batches, so that it does not depend on the batch size."""
    total, tokens = 0.0, 0
    for batch in batches:
        count = int((batch["labels"] >= 0).sum())
        total += float(_loss(model.eval(), batch)) * count
        tokens += count
    return total / tokens


def _loss(model: Any, batch: BatchEncoding) -> torch.Tensor:
    loss: torch.Tensor = model(**batch, use_cache=False).loss
    if not loss.isfinite():
        raise RunError(f"Training diverged: the loss is {loss.item()}. Lower --learning-rate.")
    return loss


def _shuffled(examples: list[Example], batch_size: int) -> list[Example]:
    """In random order but like lengths together, to pad little; the longest row comes first."""
    order = get_length_grouped_indices([_length(e) for e in examples], batch_size)
    return [examples[index] for index in order]


def _length(example: Example) -> int:
    return len(example["input_ids"]) + len(example["labels"])


def _tokenise(pairs: Pairs, model: Blueprint, max_tokens: int | None) -> list[Example]:
    """The inputs get the very ids that scoring will give them."""
    tokenizer = model.prompt.tokenizer
    positions = getattr(model.config, "max_position_embeddings", LONGEST_REFERENCE)
    labels = tokenizer(
        text_target=pairs.references,
        split_special_tokens=True,
        truncation=True,
        max_length=max_tokens or min(positions, LONGEST_REFERENCE),
    )
    rows = zip(model.prompt.fill(pairs.texts), labels["input_ids"], strict=True)
    return [{"input_ids": row.ids, "labels": ids} for row, ids in rows]
