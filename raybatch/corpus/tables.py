"""Rows in a program's memory: a list, a Series, or a table of any library that speaks Arrow."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from raybatch.corpus import limits
from raybatch.corpus.layout import Columns, CorpusFile, Layout, Survey, fold
from raybatch.errors import JobError

_ERROR = "\0error"  # a column name that no table has


def table_file(rows: Any, layout: Layout, name: str) -> CorpusFile:
    """The columns that `layout` names, in Arrow. Without an id, a row's is its position."""
    columns, wanted = _columns(rows, layout.text), set(map(fold, layout.wanted.values()))
    exact = set(layout.wanted.values()).intersection(columns)  # these win over another letter case
    columns = {n: v for n, v in columns.items() if n in exact or fold(n) not in map(fold, exact)}
    if len(lengths := {len(v) for n, v in columns.items() if fold(n) in wanted}) > 1:
        raise JobError(f"The columns of {name} differ in length: {sorted(lengths)}.")
    count = lengths.pop() if lengths else 0
    texts = {fold(n): role for role, n in layout.wanted.items() if role in ("text", "text_pair")}
    errors: list[str | None] = [None] * count
    arrays = {}
    for column, values in columns.items():
        if fold(column) in texts:
            arrays[column] = _texts(values, texts[fold(column)], errors)
        elif fold(column) in wanted:
            arrays[column] = _array(values, column, errors)
        else:
            arrays[column] = pa.nulls(count)  # its name is for messages
    if layout.id is None and "id" not in map(fold, arrays):
        arrays["id"] = pa.array(range(count), pa.int64())
    return CorpusFile(name, name, pa.table(arrays | {_ERROR: pa.array(errors, pa.string())}))


def content_hash(table: pa.Table) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for batch in table.to_batches(limits.BATCH_ROWS):
        stream = pa.BufferOutputStream()  # `batch.serialize` would leave out its dictionaries
        with pa.ipc.new_stream(stream, batch.schema) as writer:
            writer.write_batch(batch)
        digest.update(stream.getvalue())
    return digest.hexdigest()


class TableReader:
    def __init__(self, file: CorpusFile, layout: Layout) -> None:
        assert file.table is not None
        self._table = file.table
        self.names = [name for name in self._table.column_names if name != _ERROR]

    def survey(self, picked: Mapping[str, str], rows: int | None) -> Survey:
        return Survey({column: [self._table[name].type] for column, name in picked.items()})

    def batches(self, picked: Mapping[str, str], schema: pa.Schema) -> Iterator[Columns]:
        for batch in self._table.to_batches(limits.BATCH_ROWS):
            yield {column: batch[name] for column, name in {**picked, "error": _ERROR}.items()}


def _columns(rows: Any, text: str) -> dict[str, Any]:
    if isinstance(rows, str | bytes):
        raise TypeError("Give a list of texts; wrap a single one in a list.")
    if hasattr(rows, "with_format"):  # a `datasets.Dataset`, whose rows may be a selection
        rows = rows.with_format("arrow")[:]
    if isinstance(rows, Mapping):
        return {str(name): values for name, values in rows.items()}
    if hasattr(rows, "iloc"):  # pandas, whose own conversion fails whole on one mixed column
        if rows.ndim == 1:
            return {text: rows}
        index = {name: rows.index.get_level_values(name) for name in rows.index.names if name}
        return index | {str(name): values for name, values in rows.items()}
    if hasattr(rows, "__arrow_c_stream__") or hasattr(rows, "__arrow_c_array__"):
        values = pa.chunked_array(rows if hasattr(rows, "__arrow_c_stream__") else [pa.array(rows)])
        if not pa.types.is_struct(values.type):
            return {text: values}
        return dict(zip(values.type.names, values.flatten(), strict=True))
    values = list(rows)
    if values and all(isinstance(row, Mapping) for row in values):
        names = dict.fromkeys(name for row in values for name in row)
        return {str(name): [row.get(name) for row in values] for name in names}
    return {text: values}


def _array(values: Any, column: str, errors: list[str | None]) -> Any:
    """Values of no one type become text, as they do in JSON."""
    try:
        return values if isinstance(values, pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, UnicodeError, OverflowError):
        return _texts(list(map(_spelled, values)), f"value of {column!r}", errors)


def _spelled(value: Any) -> str | None:
    try:
        return None if pa.scalar(value, from_pandas=True).type == pa.null() else str(value)
    except (pa.ArrowException, UnicodeError, OverflowError):
        return str(value)


def _texts(values: Any, role: str, errors: list[str | None]) -> Any:
    """A value that can be no text becomes null, with the reason in `errors`. NaN is null."""
    if isinstance(values, str):
        raise TypeError("Give a list of texts; wrap a single one in a list.")
    if isinstance(values, pa.ChunkedArray):
        return values
    try:
        return pa.array(values, pa.large_string(), from_pandas=True).cast(pa.large_string())
    except (pa.ArrowException, UnicodeError):
        texts = []
        for row, value in enumerate(values):
            try:
                texts.append(pa.scalar(value, pa.string(), from_pandas=True).as_py())
            except (pa.ArrowException, UnicodeError):
                texts.append(None)
                fault = (
                    "holds half of a surrogate pair"
                    if isinstance(value, str)
                    else "is not a string"
                )
                errors[row] = f"the {role} {fault}"
        return pa.array(texts, pa.large_string())
