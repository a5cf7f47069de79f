"""Erasing rows' hashes from `arrivals/`, whose files are named by their content."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.store import arrivals
from raybatch.store.arrivals import FOLDER, Mask, file_name, packed, unpacked
from raybatch.store.forgotten import Erasure, Hashes, among
from raybatch.store.output import Output

# By dataset (None for any) and old number: the new number, and which rows it keeps.
Renamed = dict[tuple[str | None, int], tuple[int, Mask]]


@dataclass(frozen=True)
class Identities:
    number: int
    table: pa.Table

    @classmethod
    def read(cls, output: Output, number: int) -> "Identities | None":
        table = arrivals.read_identity_table(output.path(FOLDER), number)
        return None if table is None else cls(number, table)

    @property
    def contents(self) -> np.ndarray:
        return self.table.columns[-1].to_numpy()

    def holds(self, hashes: Hashes) -> Mask:
        found = among(self.contents, hashes.contents)
        if "text" in self.table.column_names:
            found |= among(self.table["text"].to_numpy(), hashes.texts)
        return found

    def teach(self, hashes: Hashes, rows: Mask) -> None:
        """Unreadable rows all have the hash 0, which says nothing of their text."""
        rows = rows & (self.contents != 0)
        hashes.contents.update(self.contents[rows].tolist())
        if "text" in self.table.column_names:
            hashes.texts.update(self.table["text"].to_numpy()[rows].tolist())


def _every_file(output: Output) -> Iterator[Identities]:
    for entry in files.entries(output.path(FOLDER)):
        name = re.fullmatch(r"([0-9a-f]{24})\.arrow", entry.base_name)
        if found := name and Identities.read(output, int(name[1], 16)):
            yield found


def without(erasure: Erasure, identities: Identities, is_gone: Mask) -> int:
    """Writes the other rows, and returns the number of their file."""
    return arrivals.write_identities(erasure.staged.path(FOLDER), identities.table.filter(~is_gone))


def erase_arrivals(erasure: Erasure, hashes: Hashes, renamed: Renamed) -> None:
    """`renamed` has those of the current score files, which may also have lost unreadable rows."""
    output = erasure.output
    for own in _every_file(output):
        if (is_gone := own.holds(hashes)).any():
            erasure.found[f"{FOLDER}/", "row"] += int(is_gone.sum())
            erasure.remove(output.path(FOLDER, file_name(own.number)))
            renamed[None, own.number] = without(erasure, own, is_gone), ~is_gone
    if renamed and arrivals.read_arrivals(output):
        state = output.read_json(FOLDER, "state.json")
        for dataset, record in state["datasets"].items():
            own_first = sorted(renamed, key=lambda key: key[0] is not None)
            _rename(
                record, {key[1]: renamed[key] for key in own_first if key[0] in (None, dataset)}
            )
        erasure.staged.write_json(state, FOLDER, "state.json")

    # A fit's shards have no identities. Without their record the next run reads them again, and
    # so sees whether a forgotten row is still among them.
    known, numbers = output.known_sources(), {old: new for (_, old), (new, _) in renamed.items()}
    shards = {
        digest: [[*facts[:3], numbers.get(facts[3], facts[3])] for facts in own]
        for digest, own in known.shards.items()
        if all(len(facts) > 3 for facts in own)
    }
    # In a folder from before `arrivals/` no shard has any, and `rows` needs their record.
    if shards != known.shards and (shards or not files.exists(output.path("scores"))):
        erasure.staged.remember_sources(replace(known, shards=shards))


def _rename(record: dict[str, Any], renamed: dict[int, tuple[int, Mask]]) -> None:
    for place, number in enumerate(record["shards"]):
        if number in renamed:
            kept = renamed[number][1]
            record["masks"][place] = packed(unpacked(record["masks"][place], len(kept))[kept])
    for key in ("shards", "last_readable", "before"):
        if record.get(key):
            record[key] = [renamed[n][0] if n in renamed else n for n in record[key]]
    if record.get("latest"):
        _rename(record["latest"], renamed)
