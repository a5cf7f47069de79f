"""A dataset's score files: one for each shard, named `<position>.<identity>.parquet`.

The position keeps the files in input order. The identity names everything that shaped the file,
so a file that is there under its identity is current, and no separate mark can fall out of step.
"""

from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import files

FORMAT = 1
_ORIGIN = ("identities", "date", "file")
EXAMPLES_CHECKSUM, POINTS_CHECKSUM = b"raybatch.examples", b"raybatch.points"  # in the metadata


@dataclass(frozen=True, slots=True)
class Origin:
    """What a score file says of its rows, for when it is outdated."""

    rows: int = 0
    identities: int = 0  # the number of their file in `arrivals/`
    date: str = ""  # if `{date}` named their corpus file
    file: str = ""  # the digest of that file's path, unless they come from several


def part_name(source: int, shard: int, digest: str) -> str:
    return f"{source:07}-{shard:08}.{digest}-{shard}.parquet"


def unclaimed(column: str, kept: Collection[str]) -> str:
    """The name for a column that is newer than some jobs, whose kept columns come first."""
    return unclaimed(f"raybatch_{column}", kept) if column in kept else column


def provisional(path: str) -> str:
    """The name for a file that a failure of the model shaped: the next run writes it again."""
    folder, _, rest = path.rpartition(".parquet")
    return f"{folder}-retry.parquet{rest}"


def is_provisional(name: str) -> bool:
    return name.endswith("-retry.parquet")


def is_retained(name: str) -> bool:
    return name.startswith(("dated-", "until-"))


class Parts:
    """The files that one dataset's folder held when this was created, but for retained ones."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._names = [e.base_name for e in files.entries(folder) if not is_retained(e.base_name)]
        self._by_identity = {identity(name): name for name in self._names}

    @property
    def names(self) -> list[str]:
        return [name for name in self._names if name.endswith(".parquet")]

    def has(self, name: str) -> bool:
        return identity(name) in self._by_identity

    def paths(self, digests: Collection[str]) -> list[str]:
        """Of the files that `part_name` named with one of these digests."""
        own = (name for name in self._names if identity(name).rpartition("-")[0] in digests)
        return [files.join(self.folder, name) for name in own]

    def discard(self, path: str) -> None:
        """The file no longer counts, and `keep_only` deletes it."""
        self._by_identity.pop(identity(files.inner_path(path).rpartition("/")[2]), None)

    def keep_only(self, wanted: Collection[str]) -> None:
        """Move the wanted files to their positions, and delete all others."""
        targets = {self._by_identity[identity(name)]: name for name in wanted if self.has(name)}
        for name in self._names:
            path = files.join(self.folder, name)
            if name not in targets:
                files.remove(path)
            elif targets[name] != name:
                files.move(path, files.join(self.folder, targets[name]))


def write_part(
    path: str, table: pa.Table, examples: str = "", points: str = "", origin: Origin | None = None
) -> None:
    """With the checksums of its sidecars."""
    checksums = {EXAMPLES_CHECKSUM: examples, POINTS_CHECKSUM: points}
    own = {f"raybatch.{key}".encode(): str(getattr(origin, key)) for key in _ORIGIN if origin}
    metadata = {b"raybatch.format": str(FORMAT), **checksums, **own}
    write_as_is(path, table.replace_schema_metadata(metadata))


def replace_column(path: str, name: str, values: pa.Array) -> None:
    table = read_part(path, None)
    write_as_is(path, table.set_column(table.column_names.index(name), name, values))


def read_part(path: str, columns: list[str] | None) -> pa.Table:
    """Those of `columns` that the file has, or all."""
    with files.open_file(path) as file:
        return pq.ParquetFile(file).read(columns, use_threads=False)


def read_intact(path: str) -> pa.Table | None:
    """None if it is damaged."""
    content = pa.BufferReader(files.read_bytes(path))  # apart, as Parquet's faults are OSErrors too
    try:
        file = pq.ParquetFile(content, page_checksum_verification=True)
        table = file.read(use_threads=False)
        table.validate(full=True)
    except (OSError, ValueError, pa.ArrowException):
        return None
    is_whole = "error" in table.column_names and len(table) == file.metadata.num_rows
    return table if is_whole else None


def read_origin(path: str) -> Origin | None:
    """None if it is damaged. A file of an earlier release has only its rows."""
    content = pa.BufferReader(files.read_bytes(path))
    try:
        footer = pq.read_metadata(content)
        number, date, file = (
            footer.metadata.get(f"raybatch.{key}".encode(), b"").decode() for key in _ORIGIN
        )
        return Origin(footer.num_rows, int(number or 0), date, file)
    except (OSError, ValueError, pa.ArrowException):
        return None


def identity(name: str) -> str:
    return name.partition(".")[2]


def write_as_is(path: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    files.publish(path, sink.getvalue())
