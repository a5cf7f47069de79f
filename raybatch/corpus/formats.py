"""Which reader a file gets, and which of its columns the job means."""

from collections.abc import Callable
from dataclasses import dataclass
from urllib.parse import unquote

from raybatch import files
from raybatch.corpus import streams
from raybatch.corpus.columnar import ArrowSource, ParquetSource
from raybatch.corpus.delimited import DelimitedSource
from raybatch.corpus.json_source import JsonSource
from raybatch.corpus.layout import KEEP, CorpusFile, Layout, Source, fold, match, missing_column
from raybatch.corpus.plain import PlainSource
from raybatch.errors import JobError

_SOURCES: dict[str, Callable[[CorpusFile, Layout], Source]] = {
    ".parquet": ParquetSource,
    ".pq": ParquetSource,
    ".arrow": ArrowSource,
    ".arrows": ArrowSource,
    ".feather": ArrowSource,
    ".ipc": ArrowSource,
    ".csv": DelimitedSource,
    ".tsv": DelimitedSource,
    ".json": JsonSource,
    ".jsonl": JsonSource,
    ".ndjson": JsonSource,
    ".txt": PlainSource,
    ".text": PlainSource,
}
KNOWN = f"A corpus file ends in {', '.join(_SOURCES)}, and then perhaps in .gz, .zst or the like."


@dataclass(frozen=True)
class OpenedFile:
    """Both mappings are by the column's name in a batch."""

    source: Source
    picked: dict[str, str]  # the file's own columns
    partitions: dict[str, str | None]  # values that its path holds, as in `lang=de/part-0.parquet`


def is_known(path: str) -> bool:
    return streams.suffixes(path)[0] in _SOURCES


def unknown_format(path: str) -> JobError:
    return JobError(f"The name of {path} shows no known format. {KNOWN} Rename or convert it.")


def open_source(file: CorpusFile, layout: Layout) -> OpenedFile:
    if not is_known(file.path):
        raise unknown_format(file.path)
    reader = _SOURCES[streams.suffixes(file.path)[0]]
    if reader not in (ParquetSource, ArrowSource):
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
