"""CSV and TSV. Every cell stays a string, as typed.

Python's parser is used and not Arrow's, which cannot keep a ragged row in its place and reads an
unclosed quote as one long cell, losing the rows inside it.
"""

import collections
import csv
import itertools
from collections.abc import Iterator, Mapping
from typing import TextIO

import pyarrow as pa

from raybatch.corpus import limits, streams
from raybatch.corpus.header import Header, find_header
from raybatch.corpus.layout import Columns, CorpusFile, Layout
from raybatch.errors import JobError

# A cell for each column of the header, and then the row's error.
_Row = list[str | None]


class DelimitedReader:
    def __init__(self, file: CorpusFile, layout: Layout) -> None:
        self._file, self._layout = file, layout
        # The module has one limit for the whole process, of 128 KiB at first.
        csv.field_size_limit(limits.RECORD_CHARACTERS)
        with streams.open_text(file, layout.encoding) as text:
            _skip(streams.lines(file, text), layout.skip_rows or 0)
            self._header = find_header(file, layout, text.read(limits.HEAD_CHARACTERS))
        if self._header is None and layout.skip_rows:
            raise JobError(f"{file.path} has no header after `skip_rows`. Skip fewer lines.")
        self.names = self._header.names if self._header else []

    def type_of(self, name: str) -> pa.DataType:
        return pa.string()

    def batches(self, picked: Mapping[str, str], schema: pa.Schema) -> Iterator[Columns]:
        if self._header is None:
            return
        places = {column: self.names.index(name) for column, name in picked.items()}
        places["error"] = len(self.names)
        with streams.open_text(self._file, self._layout.encoding) as text:
            for chunk in streams.chunks(self._rows(text, self._header)):
                yield {
                    column: pa.array([row[place] for row in chunk], pa.string())
                    for column, place in places.items()
                }

    def _rows(self, text: TextIO, header: Header) -> Iterator[tuple[_Row, int]]:
        above = (self._layout.skip_rows or 0) + header.end
        lines = streams.lines(self._file, text)
        _skip(lines, above)
        reader = csv.reader(
            lines,
            delimiter=header.delimiter,
            skipinitialspace=header.padded,
            quoting=csv.QUOTE_NONE if self._layout.quotes is False else csv.QUOTE_MINIMAL,
            strict=True,
        )
        width = len(header.names)
        while True:
            line = above + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                yield self._misquoted(line, above + reader.line_num, error), 0
                continue
            if cells is None:
                return
            if above + reader.line_num > line + 1 and self._layout.quotes is None:
                self._refuse_swallowed_rows(line, cells, header)
            content = "".join(cells)
            # With one column, `""` is how a writer tells an empty text from an empty line.
            if (content and not content.isspace()) or (cells and width == 1):
                row = [*cells, None] if len(cells) == width else self._ragged(line, cells)
                yield row, len(content)

    def _ragged(self, line: int, cells: list[str]) -> _Row:
        width = len(self.names)
        # A space after a delimiter shows prose that has spilled into the last column.
        spilled = (
            len(cells) > width and cells[width - 1].startswith(" ") and cells[width - 1].strip()
        )
        if not "".join(cells[width:]).strip() and not spilled:
            # Spreadsheets leave out empty cells at the end of a row, or add some.
            return [*cells[:width], *[None] * max(0, width - len(cells)), None]
        # Any cell may hold the stray delimiter. The first is kept, as it is usually the id.
        error = (
            f"{self._file.name} line {line} has {len(cells)} cells under a header of {width}; "
            "quote cells that hold the delimiter"
        )
        return [cells[0], *[None] * (width - 1), error]

    def _refuse_swallowed_rows(self, first: int, cells: list[str], header: Header) -> None:
        """Many TSV files know no quoting. There, two stray quotes enclose the rows between them."""
        rows = [line.split("\t") for line in "\t".join(cells).splitlines()]
        is_table = all(len(row) == len(self.names) and row[0].strip() for row in rows)
        if header.delimiter == "\t" and len(self.names) > 1 and is_table:
            raise JobError(
                f"{self._file.path}: a quote on line {first} encloses lines that look like rows. "
                "Set `quotes: false` if they are, and `quotes: true` if they are one cell."
            )

    def _misquoted(self, first: int, last: int, error: csv.Error) -> _Row:
        remedy = (
            'put the whole cell in quotes and write each quote within it as "", '
            "or set `quotes: false` if the file quotes nothing"
        )
        if last > first:
            # Rows may have been taken for part of a cell, and there is no telling how many.
            raise JobError(
                f"{self._file.path}: the row on line {first} opens a quote that is not closed "
                f"properly by line {last} ({error}). To mend it, {remedy}."
            ) from error
        message = f"{self._file.name} line {first} has a stray quote; {remedy}"
        return [*[None] * len(self.names), message]


def _skip(lines: Iterator[str], count: int) -> None:
    collections.deque(itertools.islice(lines, count), maxlen=0)
