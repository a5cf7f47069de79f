"""Which of a dataset's rows are new: those whose `first_seen` is its latest night.

A night is named by the id of the run that began it. A second try continues the night.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from raybatch.store.catalog import Catalog


@dataclass(frozen=True)
class Arrivals:
    """One dataset's latest night."""

    night: str
    date: str  # the last run's logical date
    told_by: list[str]  # those of `id` and `time` that tell rows apart, besides their keys
    settings: str  # names the job and the detector of the last run
    seen: str  # when the run took place that first held these rows
    since: str | None  # the same of the night before; None if there was none
    compared: list[str]  # the earlier nights whose rows are not new
    is_unchanged: bool = False  # whether it has just the rows of the night before
    is_idle: bool = False  # whether the last run found that nothing had arrived
    is_early: bool = False  # whether that run came well before the next rows were due
    is_static: bool = False  # whether it has just the rows of the dataset's first night
    is_blank: bool = False  # whether it has no readable row, as after a failed export
    is_open: bool = False  # whether its run failed, so that the next run continues it
    # The logical dates of the runs of `seen` and `since`. An earlier release did not record them.
    seen_date: str | None = None
    since_date: str | None = None
    latest: "Arrivals | None" = None  # after a backfill, the night that the next one follows

    def is_new(self, rows: pa.Table) -> NDArray[np.bool_]:
        """A backfill does not know its night before, so all of its rows are new."""
        return np.asarray(pc.equal(rows["first_seen"], self.night), bool) | bool(self.latest)


def read_arrivals(catalog: Catalog) -> dict[str, Arrivals]:
    """By dataset, for those of the last run."""
    return {name: _parsed(**night) for name, night in catalog.state.get("arrivals", {}).items()}


def _parsed(latest: dict[str, Any] | None = None, **fields: Any) -> Arrivals:
    return Arrivals(**fields, latest=_parsed(**latest) if latest else None)
