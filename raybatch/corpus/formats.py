"""Which reader a file gets, and which of its columns the job means."""

from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import unquote

from raybatch import files
from raybatch.corpus import streams
from raybatch.corpus.columnar import ArrowReader, ParquetReader
from raybatch.corpus.delimited import DelimitedReader
from raybatch.corpus.json_reader import JsonReader
from raybatch.corpus.layout import KEEP, CorpusFile, FileReader, Layout, fold, match, missing_column
from raybatch.corpus.plain import PlainReader
from raybatch.corpus.tables import TableReader
from raybatch.errors import JobError

_READERS: dict[str, Callable[[CorpusFile, Layout], FileReader]] = {
    ".parquet": ParquetReader,
    ".pq": ParquetReader,
    ".arrow": ArrowReader,
    ".arrows": ArrowReader,
    ".feather": ArrowReader,
    ".ipc": ArrowReader,
    ".csv": DelimitedReader,
    ".tsv": DelimitedReader,
    ".json": JsonReader,
    ".jsonl": JsonReader,
    ".ndjson": JsonReader,
    ".txt": PlainReader,
    ".text": PlainReader,
}
KNOWN = f"A corpus file ends in {', '.join(_READERS)}, and then perhaps in .gz, .zst or the like."


@dataclass(frozen=True)
class OpenedFile:
    """Both mappings are by the column's name in a batch."""

    source: FileReader
    picked: dict[str, str]  # the file's own columns
    partitions: dict[str, str | None]  # values that its path holds, as in `lang=de/part-0.parquet`


def is_known(path: str) -> bool:
    return streams.suffixes(path)[0] in _READERS


def unknown_format(path: str) -> JobError:
    return JobError(f"The name of {path} shows no known format. {KNOWN} Rename or convert it.")


def open_reader(file: CorpusFile, layout: Layout) -> OpenedFile:
    if file.table is None and not is_known(file.path):
        raise unknown_format(file.path)
    reader = TableReader if file.table is not None else _READERS[streams.suffixes(file.path)[0]]
    if reader not in (ParquetReader, ArrowReader, TableReader):
        streams.check_encoding(file, layout.encoding)
    source = reader(file, layout)
    in_path = _partitions(file.path)
    picked, partitions = {}, {}
    for column, name in layout.wanted.items():
        optional = column.startswith(KEEP) or (column == "id" and layout.id is None)
        optional |= column in layout.optional
        if (found := match(file, name, source.names)) is not None:
            picked[column] = found
        elif column != "text" and fold(name) in in_path:
            partitions[column] = in_path[fold(name)]
        elif source.names and not optional:
            raise missing_column(file, column, name, source.names)
    return OpenedFile(source, picked, partitions)


def _partitions(path: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in files.inner_path(path).split("/")[:-1])
    return {
        fold(unquote(pair[0])): None
        if pair[1] == "__HIVE_DEFAULT_PARTITION__"
        else unquote(pair[1])
        for pair in pairs
        if len(pair) == 2
    }
