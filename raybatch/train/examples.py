"""From corpus files to the pairs that a model is trained and validated on."""

import logging
from collections import Counter

from raybatch import files
from raybatch.corpus import Layout, find_files, inspect, read
from raybatch.errors import JobError
from raybatch.models.lesson import Pairs

log = logging.getLogger("raybatch")

HELD_OUT_SHARE = 0.05
MOST_HELD_OUT = 1000


def read_pairs(path: str, layout: Layout, rows: int | None = None) -> Pairs:
    """The rows that have a text and a reference; of several references, the first."""
    found = find_files([path])
    pairs, skipped = Pairs([], []), Counter[str]()
    for batch in read(found, layout, inspect(found, layout), rows=rows):
        for row in batch.select(["text", "reference", "error"]).to_pylist():
            reference = next((r for r in row["reference"] or () if r and r.strip()), None)
            if row["error"] or reference is None:
                skipped[row["error"] or "there is no reference"] += 1
            else:
                pairs.texts.append(row["text"])
                pairs.references.append(reference)
    causes = "".join(f"; {count:,} because {why}" for why, count in skipped.most_common(3))
    if not pairs:
        raise JobError(f"{path} has no row with both a text and a reference{causes}.")
    if skipped:
        log.warning("%s: leaving out %s of the rows%s.", path, f"{skipped.total():,}", causes)
    return pairs


def hold_out(pairs: Pairs) -> tuple[Pairs, Pairs]:
    """Training and validation rows, told apart by their text, so that none is on both sides."""
    texts = sorted(set(pairs.texts), key=files.digest)
    if len(texts) < 2:
        raise JobError("One text is too few to train and validate on. Give more, or --validation.")
    held = set(texts[: min(MOST_HELD_OUT, max(1, int(HELD_OUT_SHARE * len(texts))))])
    training, validation = Pairs([], []), Pairs([], [])
    for text, reference in zip(pairs.texts, pairs.references, strict=True):
        side = validation if text in held else training
        side.texts.append(text)
        side.references.append(reference)
    return training, validation
