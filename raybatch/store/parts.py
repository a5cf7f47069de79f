"""A dataset's score files: one for each shard, named `<position>.<identity>.parquet`.

The position keeps the files in input order. The identity names everything that shaped the file,
so a file that is there under its identity is current, and no separate mark can fall out of step.
"""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import files
from raybatch.errors import RunError

FORMAT = 1


def part_name(source: int, shard: int, digest: str) -> str:
    return f"{source:07}-{shard:08}.{digest}-{shard}.parquet"


def provisional(path: str) -> str:
    """The name for a file that a failure of the model shaped: the next run writes it again."""
    folder, _, rest = path.rpartition(".parquet")
    return f"{folder}-retry.parquet{rest}"


class Parts:
    """The files that one dataset's folder held when this was created."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._names = [entry.base_name for entry in files.entries(folder)]
        self._by_identity = {identity(name): name for name in self._names}

    def has(self, name: str) -> bool:
        return identity(name) in self._by_identity

    def keep_only(self, wanted: Collection[str]) -> None:
        """Move the wanted files to their positions, and delete all others."""
        targets = {self._by_identity[identity(name)]: name for name in wanted if self.has(name)}
        for name in self._names:
            path = files.join(self.folder, name)
            if name not in targets:
                files.remove(path)
            elif targets[name] != name:
                files.move(path, files.join(self.folder, targets[name]))


def write_part(path: str, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    versioned = table.replace_schema_metadata({"raybatch.format": str(FORMAT)})
    pq.write_table(versioned, sink, compression="zstd")
    files.publish(path, sink.getvalue())


def read_part(path: str, columns: list[str]) -> pa.Table:
    """Those of `columns` that the file has."""
    with files.open_file(path) as file:
        try:
            return pq.ParquetFile(file).read(columns, use_threads=False)
        except pa.ArrowInvalid as error:
            raise RunError(f"{path} is damaged ({error}). Delete it and run again.") from error


def identity(name: str) -> str:
    return name.partition(".")[2]
