"""The one schema of a corpus, from the heads and footers of its files."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa

from raybatch.corpus import streams
from raybatch.corpus.formats import open_reader
from raybatch.corpus.layout import KEEP, CorpusFile, Layout, missing_column
from raybatch.errors import JobError

# These columns have one type in every corpus. The others have the type that the files give them.
_FIXED_TYPES = {
    "text": pa.string(),
    "text_pair": pa.string(),
    "label": pa.string(),
    "error": pa.string(),
    "reference": pa.list_(pa.string()),
}


@dataclass(frozen=True)
class _Head:
    file: CorpusFile
    names: list[str]
    types: dict[str, pa.DataType]  # by the column's name in a batch


def inspect(files: Sequence[CorpusFile], layout: Layout) -> pa.Schema:
    """Check that every file has the job's columns, and give the schema of the corpus's batches."""
    with ThreadPoolExecutor(max_workers=16) as pool:
        heads = [head for head in pool.map(lambda f: _read_head(f, layout), files) if head.names]
    columns = dict.fromkeys(["id", "text", "error", *layout.wanted])
    return pa.schema(
        (column, _FIXED_TYPES[column] if column in _FIXED_TYPES else _shared(heads, layout, column))
        for column in columns
    )


def _read_head(file: CorpusFile, layout: Layout) -> _Head:
    with streams.blaming(file):
        opened = open_reader(file, layout)
    types = dict.fromkeys(["id", *opened.partitions], pa.string())
    for column, name in opened.picked.items():
        kind = types[column] = _plain(opened.source.type_of(name))
        if column == "label" and (pa.types.is_boolean(kind) or pa.types.is_floating(kind)):
            continue  # pandas writes whole numbers as floats if one is missing
        if column in _FIXED_TYPES and not _holds_text(kind, _FIXED_TYPES[column]):
            raise JobError(
                f"{file.path}: the column {name!r} holds {kind}, not text. "
                f"Set `{column}` to a column of strings."
            )
    return _Head(file, opened.source.names, types)


def _plain(kind: pa.DataType) -> pa.DataType:
    """The type without the ways of storing it that writers differ in."""
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain(kind.value_type))
    return kind


def _holds_text(kind: pa.DataType, target: pa.DataType) -> bool:
    if pa.types.is_list(kind) and pa.types.is_list(target):
        kind = kind.value_type
    textual = (pa.string(), pa.binary(), pa.large_binary(), pa.null())
    return kind in textual or pa.types.is_integer(kind)


def _shared(heads: list[_Head], layout: Layout, column: str) -> pa.DataType:
    """A type that holds every file's values of `column` without loss."""
    holders = [head for head in heads if column in head.types]
    if heads and not holders:
        name = column.removeprefix(KEEP)
        raise missing_column(heads[0].file, "keep", name, heads[0].names)
    first, shared = None, pa.null()
    for head in holders:
        kind = head.types[column]
        wider = _widen(shared, kind)
        if wider is None:
            raise JobError(
                f"The column {layout.wanted[column]!r} is {shared} in {first} and {kind} in "
                f"{head.file.path}, and no type holds both. Write it with one type."
            )
        if wider != shared:
            first, shared = head.file.path, wider
    return pa.string() if pa.types.is_null(shared) else shared


def _widen(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    if a == b:
        return a
    if all(pa.types.is_integer(kind) or kind == pa.string() for kind in (a, b)):
        if pa.string() in (a, b):
            return pa.string()
        signed = any(pa.types.is_signed_integer(kind) for kind in (a, b))
        if pa.uint64() in (a, b):
            return pa.string() if signed else pa.uint64()
        return pa.int64()
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in (a, b)):
        return pa.float64()  # reading refuses an integer that this would round
    if pa.types.is_decimal(a) != pa.types.is_decimal(b) and pa.null() not in (a, b):
        return None
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (a, b)]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pa.ArrowTypeError, pa.ArrowInvalid):
        return None
