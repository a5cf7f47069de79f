"""JSON rows as columns. A key's type is one that holds its value in every row."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from raybatch.corpus import limits, streams
from raybatch.corpus.cache import cached
from raybatch.corpus.json_records import Broken, records
from raybatch.corpus.layout import FIXED_TYPES, Columns, CorpusFile, Layout, Survey, fold
from raybatch.errors import JobError

_STRINGS = pa.list_(pa.string())
# Narrowest first. A string holds any value, as JSON text.
_TYPES = [pa.null(), pa.bool_(), pa.int64(), pa.float64(), _STRINGS, pa.string()]
_NULL, _BOOL, _INT, _FLOAT, _LIST, _TEXT = (1 << place for place in range(len(_TYPES)))
_ANY = 2 * _TEXT - 1
# The common ways to write a value, by the types that hold it.
_SPELLINGS = {
    _ANY: "null|NaN",
    _TEXT | _BOOL: "true|false",
    _TEXT | _INT | _FLOAT: r"-?\d{1,15}",
    _TEXT | _INT: r"-?[1-8]?\d{1,18}",
    _TEXT | _FLOAT: r"-?\d+[.eE][\d.eE+-]+",
    _TEXT | _LIST: r'\[\s*(?:"(?:[^"\\]++|\\.)*+"[\s,]*+)*+\]',
}
_ABSENT = object()
_NOT_TEXT = {bool: "a boolean", list: "a list", dict: "an object"}
_SAVE_RECORDS = 'From pandas, save records: to_json(orient="records", lines=True).'


class JsonReader:
    """`names` are the keys of the first rows. Others may first appear later."""

    def __init__(self, file: CorpusFile, layout: Layout) -> None:
        self._file, self._layout = file, layout
        self._head = _head(file, layout)
        keys = {key: None for row in self._head for key in _values(row)}
        self.names = list(keys) or [layout.text] * bool(self._head)

    def check_shape(self, spared: int) -> bool:
        """Refuse JSON that is not rows. True if all that the file has is `spared` bad rows."""
        first = _values(self._head[0]) if len(self._head) == 1 else {}
        is_split = {"columns", "data"} <= first.keys()
        inner = [v for v in first.values() if isinstance(v, dict) and self._has_text(v)]
        if (is_split or (inner and len(inner) == len(first))) and not self._has_text(first):
            raise JobError(f"{self._file.path} is one object, and not rows. {_SAVE_RECORDS}")
        if len(self._head) <= spared:
            return True
        if all(isinstance(row, Broken) and not row.row for row in self._head):
            raise JobError(
                f"{self._file.path} does not start with JSON objects ({self._head[0].reason}). "
                'Write one a line, such as {"text": "..."}, or set `format: json` for an array. '
                + _SAVE_RECORDS
            )
        return False

    def survey(self, picked: Mapping[str, str], rows: int | None) -> Survey:
        question = self._layout.facts, dict(picked), rows
        holders, corrected = cached(self._file, question, lambda: self._scan(picked, rows))
        types = {c: [t for n, t in enumerate(_TYPES) if h >> n & 1] for c, h in holders.items()}
        if "id" in types:  # a float would change 1.10, so it comes last
            types["id"].sort(key=pa.types.is_floating)
        return Survey(types, corrected)

    def _scan(self, picked: Mapping[str, str], rows: int | None) -> tuple[dict[str, int], bool]:
        """The types that hold each key that is there, and whether a float would change an id."""
        holders: dict[str, int] = {}
        corrected, most = False, rows and max(rows, len(self._head))
        # Reading ends once no later row could change the answer.
        unsettled = {c: key for c, key in picked.items() if c not in self._layout.optional}

        def sieve(block: str) -> bool:
            return any(_may_change(block, c, key, holders.get(c)) for c, key in unsettled.items())

        with contextlib.closing(
            records(self._file, self._layout, None if rows else sieve)
        ) as found:
            for number, (row, _) in enumerate(itertools.islice(found, most)):
                for column, key in list(unsettled.items()):
                    value = _value(_values(row), key, _ABSENT)
                    if value is _ABSENT or isinstance(value, Broken):
                        continue
                    fitting = _TEXT if column in FIXED_TYPES else _holders(value)
                    holders[column] = holders.get(column, _ANY) & fitting
                    if column == "id" and isinstance(value, bytes):
                        corrected |= _spell(value) != value.decode()
                    if holders[column] == _TEXT and (column != "id" or number >= len(self._head)):
                        del unsettled[column]
                if not unsettled:
                    break
        return holders, corrected

    def _has_text(self, row: dict[str, Any]) -> bool:
        return fold(self._layout.text) in map(fold, row)

    def batches(self, picked: Mapping[str, str], schema: pa.Schema) -> Iterator[Columns]:
        for chunk in streams.chunks(records(self._file, self._layout)):
            errors = [row.reason if isinstance(row, Broken) else None for row in chunk]
            rows, columns = list(map(_values, chunk)), {}
            for column, key in picked.items():
                kind = schema.field(column).type
                own, values = 1 << _TYPES.index(kind) if kind in _TYPES else 0, []
                for number, row in enumerate(rows):
                    value = _converted(_value(row, key), column, key, own)
                    if isinstance(value, Broken):
                        errors[number] = errors[number] or value.reason
                        value = None
                    values.append(value)
                columns[column] = pa.array(values, kind)
            yield columns | {"error": pa.array(errors, pa.string())}


def _head(file: CorpusFile, layout: Layout) -> list[Any]:
    head, total = [], 0
    with contextlib.closing(records(file, layout)) as rows:
        for row, size in rows:
            head.append(row)
            total += size
            if total >= limits.HEAD_CHARACTERS and len(head) >= 10:
                break
    return head


def _values(row: dict[str, Any] | Broken) -> dict[str, Any]:
    return row.row if isinstance(row, Broken) else row


def _value(row: dict[str, Any], key: str, default: Any = None) -> Any:
    if key in row:
        return row[key]
    loose = [value for name, value in row.items() if fold(name) == fold(key)]
    if len(loose) > 1:
        return Broken(f"the row has {len(loose)} keys that {key!r} could mean")
    return loose[0] if loose else default


def _holders(value: Any) -> int:
    """Those of the types that hold the value without changing it."""
    if value is None:
        return _ANY
    if isinstance(value, bool):
        return _TEXT | _BOOL
    if isinstance(value, int):
        return _TEXT | _INT * (-(2**63) <= value < 2**63) | _FLOAT * (abs(value) <= 2**53)
    if isinstance(value, bytes):
        return _TEXT | _FLOAT
    return _TEXT | _LIST * (isinstance(value, list) and all(isinstance(v, str) for v in value))


def _may_change(block: str, column: str, key: str, holders: int | None) -> bool:
    """Whether lines may hold a value of the key that one of `holders` cannot. None: any value.

    A search is many times faster than parsing, which is left for the lines where it finds one.
    """
    if not re.fullmatch(r"[\w .-]+", key, re.ASCII):
        return True  # writers differ in what else they escape
    if column == "id" and holders in (_TEXT, _TEXT | _FLOAT):
        return True  # how a decimal is written matters too
    name = r"[ _-]+".join(map(re.escape, fold(key).split()))
    known = "|".join(s for kinds, s in _SPELLINGS.items() if holders and kinds & holders == holders)
    return bool(re.search(rf'"[ _-]*+(?i:{name})[ _-]*+"\s*+:(?!\s*+(?:{known})\s*+[,}}])', block))


def _converted(value: Any, column: str, key: str, kind: int) -> Any:
    """The value as Arrow takes it for the column's type, or `Broken`."""
    if value is None or isinstance(value, Broken):
        return value
    if column in ("text", "text_pair") and type(value) in _NOT_TEXT:
        return Broken(f"the {column} is not a string but {_NOT_TEXT[type(value)]}")
    if column == "reference":
        if value == "":
            return None
        items = value if isinstance(value, list) else [value]
        value = [_spell(item) if isinstance(item, int | bytes) else item for item in items]
    # Arrow's own conversion would cut 1.5 to 1, and split a string into a list.
    if not _holders(value) & kind:
        return Broken(f"the value of {key!r} is not of the column's type")
    if isinstance(value, bytes) and (kind == _FLOAT or column == "id"):
        return float(value) if kind == _FLOAT else value.decode()
    if kind == _TEXT and not isinstance(value, str):
        value = _spell(value)
    try:
        if kind in (_TEXT, _LIST):
            "".join([value] if kind == _TEXT else value).encode()
    except UnicodeEncodeError as error:
        name = f"the {column}" if column in FIXED_TYPES else f"the value of {key!r}"
        if streams.BAD_BYTES in error.object:
            return Broken(f"{name} has bytes outside the corpus's `encoding`")
        return Broken(f"{name} holds half of a surrogate pair")
    return value


def _spell(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=float)
