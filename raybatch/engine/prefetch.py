"""Tokenising ahead of time, in another thread, so that a GPU does not wait for it."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from raybatch.engine.inputs import Inputs
from raybatch.text import with_pair


class Text(NamedTuple):
    """A row's columns."""

    text: str
    text_pair: str | None
    output: str | None  # the logged answer
    messages: str | None  # JSON: a list of roles and contents, whose last from a user is `text`

    @property
    def with_pair(self) -> str:
        return with_pair(self.text, self.text_pair)


class Prefetcher:
    """Remembers its last two preparations: the shard at work, and the next."""

    def __init__(self, read: Callable[[pa.Table, int | None], Inputs]) -> None:
        # Its runner holds this, and a cycle would keep the weights until a garbage collection.
        self._read = weakref.WeakMethod(read)
        self._prepared: deque[tuple[pa.ChunkedArray, int | None, Inputs]] = deque(maxlen=2)
        self.tokenising = threading.Lock()  # a tokenizer keeps each call's options in itself

    def prepare(self, rows: pa.Table, seed: int | None) -> None:
        self._prepared.append((_contents(rows), seed, self._tokenised(rows, seed)))

    def get(self, rows: pa.Table, seed: int | None) -> Inputs:
        """The rows may be any of those that were prepared together, in any order."""
        for contents, prepared_seed, inputs in self._prepared.copy():
            places = pc.index_in(_contents(rows), contents)
            if prepared_seed == seed and not places.null_count:
                return inputs.take(places)
        return self._tokenised(rows, seed)

    def _tokenised(self, rows: pa.Table, seed: int | None) -> Inputs:
        read = self._read()
        assert read
        with self.tokenising:
            return read(rows, seed)


def texts_of(rows: pa.Table) -> list[Text]:
    absent = [None] * len(rows)
    columns = (rows[n].to_pylist() if n in rows.column_names else absent for n in Text._fields)
    return [Text(*row) for row in zip(*columns, strict=True)]


def _contents(rows: pa.Table) -> pa.ChunkedArray:
    """Each row's columns as one value. UTF-8 has neither of the bytes that set them apart."""
    kind, absent = pa.large_binary(), pa.nulls(len(rows))
    columns = (rows[name] if name in rows.column_names else absent for name in Text._fields)
    filled = (column.cast(kind).fill_null(b"\xfe") for column in columns)
    return pc.binary_join_element_wise(*filled, pa.scalar(b"\xff", kind))
