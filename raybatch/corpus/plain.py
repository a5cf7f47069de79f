"""Plain text: a row a line.

Arrow's CSV reader is not used: it needs a delimiter that no line holds.
"""

import itertools
from collections.abc import Iterator, Mapping

import pyarrow as pa

from raybatch.corpus import limits, streams
from raybatch.corpus.layout import Columns, CorpusFile, Layout


class PlainReader:
    """A blank line is no row, but ids count it, so they lead back to the line in the file."""

    def __init__(self, file: CorpusFile, layout: Layout) -> None:
        self._file, self._layout = file, layout
        self.names = list(dict.fromkeys(["id", layout.text]))
        with streams.open_text(file, layout.encoding) as text:
            text.read(limits.HEAD_CHARACTERS)  # a wrong encoding shows before any model loads

    def type_of(self, name: str) -> pa.DataType:
        return pa.string()

    def batches(self, picked: Mapping[str, str], schema: pa.Schema) -> Iterator[Columns]:
        with streams.open_text(self._file, self._layout.encoding) as text:
            numbered = enumerate(streams.lines(self._file, text), start=1)
            body = itertools.islice(numbered, self._layout.skip_rows, None)
            rows = (((n, line), len(line)) for n, line in body if not line.isspace())
            for chunk in streams.chunks(rows):
                found = {
                    "id": pa.array([f"{self._file.name}:{number}" for number, _ in chunk]),
                    self._layout.text: pa.array([line.rstrip("\r\n") for _, line in chunk]),
                }
                yield {column: found[name] for column, name in picked.items()}
