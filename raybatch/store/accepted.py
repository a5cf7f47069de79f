"""The `accepted/` folder: rows that a user has declared familiar, and the record of it.

No run can make these again, so a damaged one is an error.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raybatch import files
from raybatch.errors import JobError
from raybatch.scores.familiar import LABEL
from raybatch.store.checksums import verified, with_checksum
from raybatch.store.output import Output, check_format, now
from raybatch.store.tables import checksum_of

FORMAT = 1
FOLDER = "accepted"
MOST_ROWS = 10_000  # in force at a time
_INDEX = (FOLDER, "index.json")


@dataclass(frozen=True)
class Acceptance:
    number: int
    at: str
    dataset: str | None
    group: int | None  # None for a list of rows
    rows: int
    has_output: bool
    checksum: str  # of its file
    undone: str | None = None  # when

    def path(self, output: Output) -> str:
        return output.path(FOLDER, f"{self.number}.jsonl")


def acceptances(output: Output) -> list[Acceptance]:
    """Oldest first, with those that were undone."""
    path = output.path(*_INDEX)
    try:
        stored = verified(files.read_json(path))
        check_format(stored, FORMAT, path)
        return [Acceptance(**entry) for entry in stored["entries"]]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, KeyError) as error:
        raise JobError(
            f"{path} is damaged. Restore it, or delete its folder to take back all accepted rows."
        ) from error


def in_force(output: Output) -> list[Acceptance]:
    found = [entry for entry in acceptances(output) if not entry.undone]
    for entry in found:
        path = entry.path(output)
        if not files.exists(path) or checksum_of(files.read_bytes(path)) != entry.checksum:
            raise JobError(
                f"{path} is missing or damaged. Restore it, or take those rows back with "
                f"`raybatch accept --undo {entry.number}`."
            )
    return found


def accepted_rows(output: Output) -> list[dict[str, Any]]:
    """Those in force, as they were given to `accept`."""
    contents = (files.read_bytes(entry.path(output)) for entry in in_force(output))
    rows = (json.loads(line) for content in contents for line in content.splitlines())
    return [{key: value for key, value in row.items() if key != "label"} for row in rows]


def accept(
    output: Output, rows: Sequence[Mapping[str, Any]], dataset: str | None, group: int | None
) -> Acceptance:
    """Hold the folder's claim for this, and for `undo`.

    A row has a `text`, which may be a list of messages, and may have a `text_pair`. Either all
    have an `output` or none has.
    """
    earlier = acceptances(output)
    number = 1 + max((entry.number for entry in earlier), default=0)
    if (total := len(rows) + sum(e.rows for e in earlier if not e.undone)) > MOST_ROWS:
        raise JobError(
            f"That would make {total:,} accepted rows, and {MOST_ROWS:,} is the most. Accept a "
            "sample, or add the rows to the job's `fit`."
        )
    # Each acceptance is a class of its own, for a fit that uses classes.
    lines = (json.dumps({**row, "label": f"{LABEL}{number}"}) + "\n" for row in rows)
    content = "".join(lines).encode()
    entry = Acceptance(
        number, now(), dataset, group, len(rows), "output" in rows[0], checksum_of(content)
    )
    files.publish(entry.path(output), content)
    write_index(output, [*earlier, entry])
    return entry


def undo(output: Output, number: int | None) -> Acceptance:
    """By default the latest that is in force. Its rows are deleted, and its record stays."""
    entries = acceptances(output)
    held = [entry for entry in entries if not entry.undone and number in (None, entry.number)]
    if not held:
        which = "no accepted rows" if number is None else f"no acceptance {number} in force"
        raise JobError(f"{output.root} has {which}. `raybatch accept --list` shows them.")
    undone = replace(held[-1], undone=now())
    write_index(output, [undone if entry == held[-1] else entry for entry in entries])
    files.remove(undone.path(output))
    return undone


def write_index(output: Output, entries: Sequence[Acceptance]) -> None:
    content = {"format": FORMAT, "entries": list(map(vars, entries))}
    files.publish_json(output.path(*_INDEX), with_checksum(content))
