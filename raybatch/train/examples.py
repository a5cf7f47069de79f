"""From corpus files to the examples that a model is trained and validated on."""

import logging
from collections import Counter
from typing import Any

from raybatch import files
from raybatch.corpus import Layout, find_files, inspect, read
from raybatch.corpus.layout import listing
from raybatch.errors import JobError
from raybatch.train.spec import Example

log = logging.getLogger("raybatch")

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT = 1000
_FEW_LABELS = 20  # beyond this many, labels that hardly repeat are taken for a wrong column


def read_examples(
    path: str, layout: Layout, rows: int | None = None, sample: int | None = None
) -> list[Example]:
    """The rows that have a text, and a reference or label if the layout reads one."""
    found = find_files([path])
    wanted = next((name for name in ("reference", "label") if name in layout.wanted), None)
    examples, skipped = [], Counter[str]()
    for batch in read(found, layout, inspect(found, layout), rows=rows, sample=sample):
        for row in batch.to_pylist():
            target = _target(row)
            if row["error"] or (wanted and not target):
                skipped[row["error"] or f"there is no {wanted}"] += 1
            else:
                examples.append(Example(row["text"], target, row.get("text_pair")))
    causes = "".join(f"; {count:,} because {why}" for why, count in skipped.most_common(3))
    if not examples:
        needed = f"both a text and a {wanted}" if wanted else "a text"
        raise JobError(f"{path} has no row with {needed}{causes}.")
    if skipped:
        log.warning("%s: leaving out %s of the rows%s.", path, f"{skipped.total():,}", causes)
    return examples


def _target(row: dict[str, Any]) -> str:
    """The label, or of several references the first."""
    given = row.get("reference") or [row.get("label")]
    return next((target for target in given if target and target.strip()), "")


def hold_out(examples: list[Example]) -> tuple[list[Example], list[Example]]:
    """Training and validation rows, told apart by their text, so that none is on both sides."""
    texts = sorted({example.text for example in examples}, key=files.digest)
    if len(texts) < 2:
        raise JobError("One text is too few to train and validate on. Give more, or --validation.")
    held = set(texts[: min(MOST_HELD_OUT, max(1, int(HELD_OUT_SHARE * len(texts))))])
    return [e for e in examples if e.text not in held], [e for e in examples if e.text in held]


def find_labels(data: list[Example], validation: list[Example]) -> tuple[str, ...]:
    """The classes in order: whole numbers by value, so that label 10 is output 10, then names."""
    labels = sorted({example.target for example in data}, key=_label_order)
    if len(labels) < 2:
        raise JobError(
            f"Every row of --data has the label {labels[0]!r:.80}. A classifier needs two or more: "
            "check --label, and if the data is sorted use --sample in place of --rows."
        )
    if len(labels) > max(_FEW_LABELS, len(data) // 2):
        raise JobError(
            f"--data has {len(labels):,} labels in {len(data):,} rows: {listing(labels, 5)}. "
            "Set --label to a column of classes."
        )
    if unknown := sorted({example.target for example in validation}.difference(labels)):
        raise JobError(
            f"--validation has labels that --data lacks: {listing(unknown, 5)}. "
            f"Write them as --data does: {listing(labels, 5)}."
        )
    return tuple(labels)


def _label_order(label: str) -> tuple[float, str]:
    return float(label if label.removeprefix("-").isdecimal() else "inf"), label
