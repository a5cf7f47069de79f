"""Rows' texts by their identities, in a scratch database, as there may be too many for memory."""

import sqlite3
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

COLUMNS = ("text", "text_pair", "messages", "output")  # all that a row's key is made of
_SLOTS = 1 << 24


class Texts:
    """Call `want`, then `offer`, then `index`, and then `of`."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path)
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute("PRAGMA synchronous = OFF")
        self._database.execute(f"CREATE TABLE texts (dataset, identity, {', '.join(COLUMNS)})")
        self._wanted = np.zeros(_SLOTS, bool)  # it lets some others in, which are never looked up
        self.filled: set[str] = set()  # the columns in which some row has a value

    def want(self, identities: NDArray[np.uint64]) -> None:
        self._wanted[identities % _SLOTS] = True

    def offer(self, dataset: int, identities: NDArray[np.uint64], rows: pa.RecordBatch) -> None:
        is_wanted = self._wanted[identities % _SLOTS]
        names = [name for name in COLUMNS if name in rows.schema.names]
        self.filled.update(name for name in names if rows[name].null_count < len(rows))
        columns = (column.to_pylist() for column in rows.select(names).filter(is_wanted).columns)
        self._database.executemany(
            f"INSERT INTO texts (dataset, identity, {', '.join(names)}) "
            f"VALUES ({dataset}, ?{', ?' * len(names)})",
            zip(identities[is_wanted].view(np.int64).tolist(), *columns, strict=True),
        )

    def index(self) -> None:
        self._database.execute("CREATE INDEX by_identity ON texts (dataset, identity)")

    def of(
        self, datasets: np.ndarray, identities: NDArray[np.uint64]
    ) -> tuple[pa.Table, np.ndarray]:
        """With whether each row was found. The others are null."""
        query = f"SELECT {', '.join(COLUMNS)} FROM texts WHERE dataset = ? AND identity = ? LIMIT 1"
        keys = zip(datasets.tolist(), identities.view(np.int64).tolist(), strict=True)
        rows = [self._database.execute(query, key).fetchone() for key in keys]
        columns = zip(*(row or [None] * len(COLUMNS) for row in rows), strict=True)
        table = pa.table([pa.array(column, pa.string()) for column in columns], COLUMNS)
        return table, np.array([row is not None for row in rows])

    def close(self) -> None:
        self._database.close()
