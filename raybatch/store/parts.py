"""A dataset's score files: one for each shard, named `<position>.<identity>.parquet`.

The position keeps the files in input order. The identity names everything that shaped the file,
so a file that is there under its identity is current, and no separate mark can fall out of step.
"""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import files

FORMAT = 1
EXAMPLES_CHECKSUM, POINTS_CHECKSUM = b"raybatch.examples", b"raybatch.points"  # in the metadata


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


class Parts:
    """The files that one dataset's folder held when this was created."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._names = [entry.base_name for entry in files.entries(folder)]
        self._by_identity = {identity(name): name for name in self._names}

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


def write_part(path: str, table: pa.Table, examples: str = "", points: str = "") -> None:
    """With the checksums of its sidecars."""
    checksums = {EXAMPLES_CHECKSUM: examples, POINTS_CHECKSUM: points}
    _write(path, table.replace_schema_metadata({b"raybatch.format": str(FORMAT), **checksums}))


def replace_column(path: str, name: str, values: pa.Array) -> None:
    table = read_part(path, None)
    _write(path, table.set_column(table.column_names.index(name), name, values))


def read_part(path: str, columns: list[str] | None) -> pa.Table:
    """Those of `columns` that the file has, or all."""
    with files.open_file(path) as file:
        return pq.ParquetFile(file).read(columns, use_threads=False)


def identity(name: str) -> str:
    return name.partition(".")[2]


def _write(path: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    files.publish(path, sink.getvalue())
