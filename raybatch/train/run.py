"""A training run from top to bottom: check, read, skip what is finished, train the rest."""

import functools
import logging
import math
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path

from raybatch import checkpoints, files
from raybatch.checkpoints import Checkpoint
from raybatch.corpus import Layout
from raybatch.errors import JobError
from raybatch.models.lesson import Lesson, Trained, Validated
from raybatch.progress import progress
from raybatch.train.examples import hold_out, read_pairs
from raybatch.train.members import Member, MemberFolder, Recipe

log = logging.getLogger("raybatch")

Location = str | os.PathLike[str]


def train(
    kind: str,
    model: Location,
    data: Location,
    output: Location,
    *,
    seeds: int,
    epochs: int,
    text: str = "text",
    reference: str = "reference",
    prompt: str = "{text}",
    rows: int | None = None,
    validation: Location | None = None,
    learning_rate: float = 1e-4,
    batch_size: int = 16,
    max_tokens: int | None = None,
    address: str | None = None,
    wait: bool = False,
) -> list[Member]:
    """Fine-tune `model` once for each seed, into `output`/seed0, seed1, ...

    Members that an earlier call finished with the same data and settings are left as they are.
    """
    counts = {"seeds": seeds, "epochs": epochs, "batch_size": batch_size, "max_tokens": max_tokens}
    _check_settings(kind, prompt, learning_rate=learning_rate, rows=rows, **counts)
    layout = Layout(text=text, reference=reference)
    pairs = read_pairs(_located(data), layout, rows)
    sides = (pairs, read_pairs(_located(validation), layout)) if validation else hold_out(pairs)
    lesson = Lesson(*sides, prompt, epochs, learning_rate, batch_size, max_tokens)
    base = _base(os.fspath(model))
    recipe = Recipe.of(kind, base.fingerprint, lesson)
    root, run = _located(output), uuid.uuid4().hex
    folders = [MemberFolder(files.join(root, f"seed{n}"), n, recipe) for n in range(seeds)]
    try:
        left = {folder.seed: folder for folder in folders if not folder.finished()}
        if left:
            _check_trainable(base, lesson)
        for folder in left.values():
            folder.claim(run)
    except OSError as error:
        raise JobError(f"Cannot use the output folder {root}: {error}") from error
    if len(left) < seeds:
        log.info("%d of %d members are finished already.", seeds - len(left), seeds)
    if left:
        work = functools.partial(_train_member, base, lesson, left, run)
        _run_on_ray(work, list(left), len(lesson.training) * epochs, address, wait)
    return [_finished(folder, reused=folder.seed not in left) for folder in folders]


def _check_settings(kind: str, prompt: str, **amounts: float | None) -> None:
    if kind != "seq2seq":
        raise JobError(f"--kind {kind}: the kind of model that can be trained is seq2seq.")
    if "{text}" not in prompt:
        raise JobError("--prompt: write {text} where each row's text goes.")
    for name, amount in amounts.items():
        if amount is not None and not 0 < amount < math.inf:
            raise JobError(f"--{name.replace('_', '-')} {amount}: give a number above 0.")


def _located(path: Location) -> str:
    return files.absolute(os.fspath(path), ".")


def _base(model: str) -> Checkpoint:
    return checkpoints.resolve(checkpoints.locate_model(model, "."))


def _check_trainable(base: Checkpoint, lesson: Lesson) -> None:
    from raybatch.models.training import blueprint  # torch is slow to import

    blueprint(base.fetch(weights=False), lesson)


def _run_on_ray(
    work: Callable[..., None], seeds: list[int], rows_each: int, address: str | None, wait: bool
) -> None:
    from raybatch.cluster.session import session  # only now, so that a mistake is told at once
    from raybatch.cluster.training import side_by_side

    done = dict.fromkeys(seeds, 0)
    with session(address), progress("Training", rows_each * len(seeds)) as advance:

        def hear(seed: int, event: Trained | Validated) -> None:
            if isinstance(event, Trained):
                done[seed] = event.rows
                advance(sum(done.values()))
            else:
                when = f"after epoch {event.epoch}" if event.epoch else "before training"
                log.info("seed%d: validation loss %.4f %s", seed, event.loss, when)

        side_by_side(work, seeds, hear, wait=wait)


def _train_member(
    base: Checkpoint,
    lesson: Lesson,
    folders: dict[int, MemberFolder],
    run: str,
    seed: int,
    threads: int,
    report: Callable[[Trained | Validated], None],
) -> None:
    """Runs on a worker."""
    folder = folders[seed]
    folder.check_claim(run)
    if Path(base.name).is_absolute() and not Path(base.name).is_dir():
        raise JobError(f"A worker cannot see {base.name}. Give a hub id, a URI or a shared folder.")

    from raybatch.models.training import fine_tune

    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch)
        losses = fine_tune(base.fetch(), lesson, seed, saved, threads=threads, report=report)
        folder.check_claim(run)
        sizes = {"rows": len(lesson.training), "validation_rows": len(lesson.validation)}
        folder.publish(saved, losses, {"model_name": base.name} | sizes)


def _finished(folder: MemberFolder, *, reused: bool) -> Member:
    member = folder.finished(reused=reused)
    if member is None:
        raise JobError(f"{folder.path} was trained, and something has removed it since.")
    return member
