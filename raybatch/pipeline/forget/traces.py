"""What a user asks to forget, and all that the folder's files know those rows by."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from raybatch import corpus
from raybatch.corpus.formats import format_of
from raybatch.errors import JobError
from raybatch.groups.points import CHARACTERS, key_of
from raybatch.pipeline.listed import Content, rows_of
from raybatch.report.wording import counted
from raybatch.store.forgotten import Hashes
from raybatch.store.keys import row_keys, with_context
from raybatch.text import shortened

log = logging.getLogger("raybatch")

MOST_ROWS = 100_000
_BETWEEN = " | "  # a text and its pair, where they are kept as one


@dataclass(frozen=True)
class Request:
    rows: Sequence[Content] = ()
    ids: frozenset[tuple[str | None, str]] = frozenset()  # each with its dataset, if one is named

    @classmethod
    def of_texts(cls, texts: Iterable[str]) -> "Request":
        return cls([Content(text, None, None, None) for text in texts])


def read_request(path: str, column: str) -> Request:
    """By the `text` or the `id` column of any corpus file. Plain text has one of them a line."""
    rows, blank = [], 0
    for file in corpus.find_files([path]):
        is_plain = format_of(file, None) == "text"
        for number, row in enumerate(rows_of(file), 1):
            if is_plain and column == "id":
                row = {"id": row.get("text", "").strip()}
            if row.get(column):
                rows.append(row)
            elif row.keys() - {"id"} or is_plain:
                raise JobError(f"Row {number:,} of {file.path} has no `{column}` that can be read.")
            else:
                blank += 1
            if len(rows) > MOST_ROWS:
                raise JobError(f"{path} has over {MOST_ROWS:,} rows. Forget them in parts.")
    if not rows:
        raise JobError(f"{path} has no row with a value for `{column}`.")
    if blank:
        log.warning("Passing over %s of %s with no `%s`.", counted(blank, "row"), path, column)
    if column == "id":
        return Request(ids=frozenset((row.get("dataset"), row["id"]) for row in rows))
    return Request(list(map(Content.of, rows)))


@dataclass
class Traces:
    """It grows as the files are read: an id leads to a hash, and an example to a text."""

    request: Request
    seeds: Sequence[int]
    hashes: Hashes = field(default_factory=Hashes)
    texts: set[str] = field(default_factory=set)  # each with any pair
    heads: set[str] = field(default_factory=set)  # the same, as examples and points cut them
    point_keys: set[int] = field(default_factory=set)
    met_ids: set[str] = field(default_factory=set)
    met_pairs: bool = False
    _sides: set[str] = field(default_factory=set)  # texts that count with any pair

    def __post_init__(self) -> None:
        for row in self.request.rows:
            for text in {row.text, row.text.strip()}:
                self.add(row._replace(text=text))
                self._sides.update([] if row.text_pair else [text])

    def add(self, row: Content) -> None:
        for seed in (None, *self.seeds):
            keys = row_keys([row.text], seed, [row.text_pair])
            self.hashes.add(
                pa.concat_arrays([keys, with_context(keys, [row.messages], [row.output])])
            )
        self.texts.add(text := joined(row.text, row.text_pair))
        self.heads.add(shortened(text, CHARACTERS))
        self.point_keys.add(key_of(text))

    def add_kept(self, text: str) -> None:
        """A text as a file keeps it, which may be cut, and may be a pair."""
        if len(text) >= CHARACTERS:
            self.heads.add(shortened(text, CHARACTERS))
            return
        first, _, second = text.partition(_BETWEEN)
        for own in {(text, None), (first, second or None)}:
            self.add(Content(*own, None, None))

    def is_row(self, text: str) -> bool:
        """Whether a kept text is surely one of the rows'. Other rows may begin like a long one."""
        first, _, second = text.partition(_BETWEEN)
        return text in self.texts or first in self._sides or second in self._sides

    def shows(self, text: str | None) -> bool:
        return text is not None and (shortened(text, CHARACTERS) in self.heads or self.is_row(text))

    def has_ids(self, datasets: Iterable[str | None], ids: Iterable[str | None]) -> np.ndarray:
        """Whether each id was asked for, under one of these names of its dataset."""
        names, own = [None, *datasets], list(ids)
        found = [any((name, id_) in self.request.ids for name in names) for id_ in own]
        self.met_ids.update(id_ for id_, is_met in zip(own, found, strict=True) if is_met and id_)
        return np.array(found, bool)


def joined(text: str | None, pair: str | None) -> str:
    return _BETWEEN.join(filter(None, (text, pair)))
