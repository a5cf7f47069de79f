"""JSON rows as columns. The first rows settle each key's type, and later ones are held to it."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from raybatch.corpus import limits, streams
from raybatch.corpus.json_records import Broken, records
from raybatch.corpus.layout import KEEP, Columns, CorpusFile, Layout, match
from raybatch.errors import JobError

_STRINGS = pa.list_(pa.string())


class JsonReader:
    def __init__(self, file: CorpusFile, layout: Layout) -> None:
        self._file, self._layout = file, layout
        head = _head(file, layout)
        self._head = [row for row in head if isinstance(row, dict)]
        if head and not self._head:
            raise JobError(
                f"{file.path} does not start with JSON objects ({head[0].reason}). "
                'Write one a line, such as {"text": "..."}, or name a JSON array .json.'
            )
        self.names = list({key: None for row in self._head for key in row})

    def type_of(self, name: str) -> pa.DataType:
        texts = filter(None, [self._layout.text, self._layout.text_pair])
        if any(name == match(self._file, text, self.names) for text in texts):
            return pa.string()  # any other value makes an error row
        values = [row.get(name) for row in self._head]
        kinds = (pa.null(), pa.bool_(), pa.int64(), pa.float64(), _STRINGS)
        return next((kind for kind in kinds if all(_fits(v, kind) for v in values)), pa.string())

    def batches(self, picked: Mapping[str, str], schema: pa.Schema) -> Iterator[Columns]:
        # A kept or optional key may first appear after the head.
        wanted, optional = self._layout.wanted.items(), self._layout.optional
        keys = {c: name for c, name in wanted if c.startswith(KEEP) or c in optional} | dict(picked)
        done = 0
        for chunk in streams.chunks(records(self._file, self._layout)):
            errors = [row.reason if isinstance(row, Broken) else None for row in chunk]
            rows = [{} if isinstance(row, Broken) else row for row in chunk]
            columns = {}
            for column, key in keys.items():
                values = [row[key] if key in row else self._loosely(row, key) for row in rows]
                if column in ("text", "text_pair"):
                    values = _texts(column, values, errors)
                elif column == "reference":
                    values = [_references(value) for value in values]
                columns[column] = self._array(key, values, schema.field(column).type, done)
            yield columns | {"error": pa.array(errors, pa.string())}
            done += len(chunk)

    def _loosely(self, row: dict[str, Any], key: str) -> Any:
        name = match(self._file, key, list(row))
        return None if name is None else row[name]

    def _array(self, key: str, values: list[Any], kind: pa.DataType, done: int) -> pa.Array:
        if kind == pa.string():
            values = [v if v is None or isinstance(v, str) else _spell(v) for v in values]
        else:
            # Arrow's own conversion would cut 1.5 to 1, and split a string into a list.
            for number, value in enumerate(values, start=done + 1):
                if not _fits(value, kind):
                    raise JobError(
                        f"{self._file.path}: row {number} has {_spell(value)[:80]} for {key!r}, "
                        f"where the corpus has {kind}. Give {key!r} one type in every row."
                    )
        try:
            return pa.array(values, kind)
        except UnicodeEncodeError as error:
            raise JobError(
                f"{self._file.path}: {key!r} holds half of a surrogate pair in "
                f"{error.object[:80]!a}. Remove that escape."
            ) from error


def _head(file: CorpusFile, layout: Layout) -> list[Any]:
    head, total = [], 0
    with contextlib.closing(records(file, layout)) as rows:
        for row, size in rows:
            head.append(row)
            total += size
            if total >= limits.HEAD_CHARACTERS and len(head) >= 10:
                break
    return head


def _fits(value: Any, kind: pa.DataType) -> bool:
    """Whether `kind` holds the value without changing it."""
    if value is None:
        return True
    if isinstance(value, bool):
        return pa.types.is_boolean(kind)
    if isinstance(value, int):
        if pa.types.is_int64(kind):
            return -(2**63) <= value < 2**63
        return pa.types.is_float64(kind) and abs(value) <= 2**53
    if isinstance(value, float):
        return pa.types.is_float64(kind)
    return isinstance(value, list) and kind == _STRINGS and all(isinstance(v, str) for v in value)


def _texts(column: str, values: list[Any], errors: list[str | None]) -> list[Any]:
    """The values that can be texts; for the others None, with the reason put in `errors`."""
    for index, value in enumerate(values):
        if isinstance(value, bool | list | dict):
            values[index], errors[index] = None, f"the {column} is not a string: {value!a:.40}"
        elif isinstance(value, str) and not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                values[index], errors[index] = None, f"the {column} holds half of a surrogate pair"
    return values


def _references(value: Any) -> Any:
    if value is None or value == "":
        return None
    items = value if isinstance(value, list) else [value]
    return [_spell(item) if isinstance(item, int | float) else item for item in items]


def _spell(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
