"""The `arrivals/` folder: which rows the last finished run's corpora held, and which were new.

Each shard has a file of its rows' identities, named by its content. A shard that both runs hold is
therefore never read, wherever it has moved.
"""

import base64
import logging
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybatch import files
from raybatch.corpus.times import in_utc
from raybatch.errors import DamagedError
from raybatch.store.checksums import verified, with_checksum
from raybatch.store.keys import as_numbers, row_keys
from raybatch.store.output import Output, check_format
from raybatch.store.tables import checksum_of, read_checked, serialised

log = logging.getLogger("raybatch")

FORMAT = 1
FOLDER = "arrivals"
_STATE = "state.json"
ALL = "all"  # in place of a mask

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Arrivals:
    """One dataset's."""

    told_by: list[str]  # the columns that tell rows apart, besides their content
    shards: list[int]  # their files' numbers, in the order of the score files
    masks: list[str | None]  # for each shard: `ALL`, its new rows as packed bits, or None
    since: str | None  # when the run ended that they are compared with; None if there is none
    seen: str  # when the run ended that first held these shards
    settings: str  # names the job and the detector of the last run that held them
    # While no row can be read, as after a failed export: the last shards that had some.
    last_readable: list[int] | None = None
    date: str | None = None  # the last run's logical date
    before: list[int] | None = None  # the shards that the night before held, if there was one
    # After a backfill: the record of the latest night, with which the next one is compared.
    latest: "Arrivals | None" = None

    @property
    def night(self) -> str:
        return self.date or self.seen[:10]  # an earlier release kept no date

    @property
    def compared(self) -> list[int]:
        """The shards that the next night is compared with."""
        return self.shards if self.last_readable is None else self.last_readable

    def held(self) -> list[int]:
        """The numbers of the files that it needs."""
        later = self.latest.held() if self.latest else []
        return [*self.shards, *(self.last_readable or ()), *(self.before or ()), *later]

    def new(self, shard: int, rows: int) -> Mask:
        return unpacked(self.masks[shard], rows)


def packed(mask: Mask) -> str | None:
    if mask.all() or not mask.any():
        return ALL if mask.any() else None
    return base64.b64encode(np.packbits(mask).tobytes()).decode()


def unpacked(mask: str | None, rows: int) -> Mask:
    if mask is None or mask == ALL:
        return np.full(rows, mask == ALL)
    return np.unpackbits(np.frombuffer(base64.b64decode(mask), np.uint8), count=rows).astype(bool)


def identities(rows: pa.Table | pa.RecordBatch, told_by: list[str]) -> NDArray[np.uint64]:
    """A hash of each row's key and of those columns. Unreadable rows have one key between them."""
    keys = pa.table({"key": rows["key"]})["key"].fill_null(bytes(16)).combine_chunks()
    halves = np.frombuffer(keys.buffers()[1] or b"", "<u8", 2 * len(keys), 16 * keys.offset)
    numbers = halves[::2] ^ halves[1::2]
    for name in told_by:
        spelled = as_texts(
            in_utc(pa.table(rows.select([name]))[name]) if name != "id" else rows[name]
        )
        numbers = numbers * np.uint64(3) + as_numbers(row_keys(spelled))
    return numbers


def identity_table(rows: pa.Table, told_by: list[str]) -> pa.Table:
    """Its last column has the identities by content alone."""
    columns = {"row": identities(rows, told_by)}
    if {"messages", "output"}.intersection(rows.column_names):  # `forget` knows only the text
        columns["text"] = as_numbers(rows["key"].fill_null(bytes(16)))
    if told_by or "text" in columns:
        columns["content"] = identities(rows, [])
    return pa.table(columns, metadata={"format": str(FORMAT)})


def write_identities(folder: str, table: pa.Table) -> int:
    """Returns the file's number."""
    content = serialised(table)
    number = int(checksum_of(content), 16)
    files.publish(files.join(folder, file_name(number)), content, durable=False)
    return number


def read_identities(
    folder: str, number: int, *, by_content: bool = False
) -> NDArray[np.uint64] | None:
    table = read_identity_table(folder, number)
    return None if table is None else np.asarray(table.columns[-1 if by_content else 0], np.uint64)


def read_identity_table(folder: str, number: int) -> pa.Table | None:
    """None if the file is missing or damaged."""
    name = file_name(number)
    try:
        return read_checked(files.join(folder, name), name.removesuffix(".arrow"))
    except (DamagedError, FileNotFoundError):
        return None


def file_name(number: int) -> str:
    return f"{number:024x}.arrow"


def read_arrivals(output: Output) -> dict[str, Arrivals]:
    """By dataset. Empty before the first run has finished."""
    path = output.path(FOLDER, _STATE)
    try:
        stored = verified(files.read_json(path))
        found = {name: _parsed(**own) for name, own in stored["datasets"].items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError):
        log.warning("%s is damaged, so every row counts as new.", path)
        return {}
    check_format(stored, FORMAT, path)
    return found


def write_arrivals(
    output: Output, arrivals: Mapping[str, Arrivals], retained: Iterable[int]
) -> None:
    """And delete the files of the shards that no dataset or retained score file holds any more."""
    content = {"format": FORMAT, "datasets": {name: asdict(own) for name, own in arrivals.items()}}
    files.publish_json(output.path(FOLDER, _STATE), with_checksum(content))
    held = (*retained, *(number for own in arrivals.values() for number in own.held()))
    kept = {_STATE, *map(file_name, held)}
    for entry in files.entries(output.path(FOLDER)):
        if entry.base_name not in kept:
            files.remove(output.path(FOLDER, entry.base_name))


def _parsed(latest: dict[str, Any] | None = None, **fields: Any) -> Arrivals:
    return Arrivals(**fields, latest=_parsed(**latest) if latest else None)


def as_texts(values: pa.Array | pa.ChunkedArray) -> list[str]:
    """As text, so that a column whose type widens with a new file keeps its rows' identities."""
    if pa.types.is_floating(values.type):
        return [
            "" if v is None else str(int(v) if v.is_integer() else v) for v in values.to_pylist()
        ]
    try:
        return pc.cast(values, pa.string()).fill_null("").to_pylist()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return list(map(repr, values.to_pylist()))
