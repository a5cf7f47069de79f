"""The fit row that is most like a row."""

from dataclasses import dataclass
from typing import Self

import pyarrow as pa

from raybatch.columns import spread
from raybatch.groups.points import vectors_of
from raybatch.passes import FloatArray
from raybatch.scores.neighbours import nearest_rows
from raybatch.store.catalog import Catalog
from raybatch.store.data_files import read_file
from raybatch.store.tables import FIT_EXAMPLES


@dataclass(frozen=True)
class FitExamples:
    texts: pa.ChunkedArray
    vectors: FloatArray  # [rows, width]

    @classmethod
    def read(cls, catalog: Catalog) -> Self | None:
        rows = next(map(read_file, catalog.files(FIT_EXAMPLES)), None)
        return cls(rows["text"], vectors_of(rows)) if rows else None

    def nearest(self, rows: pa.Table) -> list[str | None]:
        """None for a row that has no `vector`."""
        if "vector" not in rows.column_names or not rows["vector"].drop_null():
            return [None] * len(rows)
        has_vector = rows["vector"].is_valid()
        places = nearest_rows(vectors_of(rows.filter(has_vector)), self.vectors, 1)[:, 0]
        return spread(self.texts.take(places), has_vector).to_pylist()
