"""Fine-tuning one model from one seed."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import get_linear_schedule_with_warmup, set_seed
from transformers.trainer_pt_utils import get_length_grouped_indices

from raybatch.errors import RunError
from raybatch.models.courses import COURSES, Course, Item, Marks
from raybatch.models.device import default_device
from raybatch.models.lesson import Lesson, Trained, Validated
from raybatch.models.spec import Weights

Batch = list[Item[Any]]

WARM_UP_SHARE = 0.05
MAX_GRADIENT_NORM = 1.0


def fine_tune(
    weights: Weights,
    lesson: Lesson,
    seed: int,
    folder: Path,
    *,
    threads: int,
    report: Callable[[Trained | Validated], None],
) -> list[Validated]:
    """Train, save to `folder`, and return the validation at first and after each epoch.

    A classifier is saved after each epoch, in `folder`/epoch1, epoch2, ... The seed decides the
    order of the rows, the dropout masks, and the first weights of a new head.
    """
    torch.set_num_threads(threads)
    course = COURSES[lesson.kind](weights, lesson)
    training = course.tokenise(lesson.training)
    validation = sorted(course.tokenise(lesson.validation), key=lambda item: item.tokens)
    set_seed(seed)
    model = course.load().to(default_device())
    step = _stepper(course, model)
    history: list[Validated] = []
    rows = 0
    for epoch in range(lesson.epochs + 1):
        if epoch:
            for batch in _batches(_shuffled(training, lesson.batch_size), lesson.batch_size):
                step(batch)
                rows += len(batch)
                report(Trained(rows))
        history.append(_validate(course, model, validation, epoch))
        report(history[-1])
        if epoch and course.saves_each_epoch:
            course.save(model, folder / f"epoch{epoch}")
    if not course.saves_each_epoch:
        course.save(model, folder)
    return history


def _stepper(course: Course[Any], model: Any) -> Callable[[Batch], None]:
    """AdamW, at a rate that rises briefly and then falls to nothing."""
    lesson = course.lesson
    steps = lesson.epochs * math.ceil(len(lesson.training) / lesson.batch_size)
    optimizer = torch.optim.AdamW(
        model.parameters(), lesson.learning_rate, weight_decay=0.0, fused=True
    )
    schedule = get_linear_schedule_with_warmup(optimizer, int(WARM_UP_SHARE * steps), steps)

    def step(batch: Batch) -> None:
        targets = sum(item.targets for item in batch)
        for marks in _marks(course, model.train(), batch):
            (marks.loss / targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return step


@torch.no_grad()
def _validate(course: Course[Any], model: Any, items: Batch, epoch: int) -> Validated:
    """A mean over targets, not batches, so that it does not depend on the batch size."""
    batches = _batches(items, course.lesson.batch_size)
    marks = [part for batch in batches for part in _marks(course, model.eval(), batch)]
    targets = sum(item.targets for item in items)
    correct = [part.correct for part in marks if part.correct is not None]
    loss = sum(float(part.loss) for part in marks) / targets
    return Validated(epoch, loss, sum(correct) / targets if correct else None)


def _marks(course: Course[Any], model: Any, batch: Batch) -> Iterator[Marks]:
    """Of the batch's parts, each small enough for one pass."""
    rows = max(1, course.tokens_a_pass // max(item.tokens for item in batch))
    for part in _batches(batch, rows):
        marks = course.mark(model, [item.row for item in part])
        if not marks.loss.isfinite():
            loss = marks.loss.item()
            raise RunError(f"Training diverged: the loss is {loss}. Lower --learning-rate.")
        yield marks


def _batches(items: Batch, size: int) -> Iterator[Batch]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _shuffled(items: Batch, batch_size: int) -> Batch:
    """In random order but like lengths together, to pad little; the longest row comes first."""
    order = get_length_grouped_indices([item.tokens for item in items], batch_size)
    return [items[index] for index in order]
