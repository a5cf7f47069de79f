"""Which of the stored rows a user asks for."""

import datetime
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from raybatch.commands.last_run import LastRun
from raybatch.corpus.layout import listing
from raybatch.errors import JobError
from raybatch.store.arrivals import read_arrivals
from raybatch.store.data_files import DataFile
from raybatch.store.groups import read_groups
from raybatch.store.tables import ROWS

log = logging.getLogger("raybatch")


@dataclass(frozen=True)
class Selection:
    dataset: str | None = None
    flagged: bool = False
    new: bool = False
    group: int | None = None
    top: int | None = None
    retained: bool = False  # the rows that have left, in place of the last run's
    failed: bool = False
    keys: pa.ChunkedArray | None = None
    # The rest are for `raybatch rows` alone, and `filters.py` applies them.
    slices: Sequence[str] = ()  # each is COLUMN=VALUE
    day: str | datetime.date | None = None
    since: str | datetime.date | None = None
    until: str | datetime.date | None = None
    sort: str | None = None
    ascending: bool = False

    def __post_init__(self) -> None:
        if self.retained and (self.new or self.group is not None):
            raise JobError("--new and --group are of the last run, so not with --retained.")
        if self.top is not None and self.top < 1:
            raise JobError(f"--top must be at least 1, not {self.top}.")


def selected_files(run: LastRun, selection: Selection) -> list[DataFile]:
    """The files of `rows` to look in, in input order."""
    if not selection.retained:
        return [f for name in datasets_of(run, selection) for f in run.catalog.current(ROWS, name)]
    left = run.catalog.retained(ROWS)
    if not (names := sorted({file.partition for file in left})):
        raise JobError(
            f"{run.catalog.output.root} has no retained scores. No row has left its corpus, or "
            "those that did have expired."
        )
    if selection.dataset not in (None, *names):
        raise JobError(f"{selection.dataset!r} has no retained scores, only {listing(names)}.")
    chosen = (file for file in left if selection.dataset in (None, file.partition))
    return sorted(chosen, key=lambda file: (file.partition, file.last_seen))


def datasets_of(run: LastRun, selection: Selection) -> list[str]:
    """Those of the last run's datasets that can have the selected rows."""
    datasets = list(run.job.datasets)
    names = datasets if selection.dataset is None else [selection.dataset]
    if not datasets:
        raise JobError(
            f"The job of {run.catalog.output.root} has no dataset, so there are no rows."
        )
    if names[0] not in datasets:
        raise JobError(f"There is no dataset {names[0]!r}, only {listing(datasets)}.")
    if selection.flagged and run.context.threshold is None:
        raise JobError("The run had too few calibration rows to flag any row. Use --top instead.")
    if selection.group is None:
        return names
    grouped = [name for name in names if name in read_groups(run.catalog).searches]
    ids = {name: _group_ids(run, name) for name in grouped}
    if holders := [name for name in ids if selection.group in ids[name]]:
        return holders
    others = ", ".join(map(str, sorted(set().union(*ids.values()))))
    raise JobError(
        f"There is no group {selection.group} in {listing(names)}. "
        + (f"The groups there are {others}." if others else "There are no groups there at all.")
    )


def _group_ids(run: LastRun, dataset: str) -> set[int]:
    """Of tonight's groups, and of those that older rows were in on their own nights."""
    labelled = (run.read(file, ["group"]) for file in run.catalog.current(ROWS, dataset))
    return {number for rows in labelled for number in rows["group"].drop_null().unique().tolist()}


def selected_rows(
    run: LastRun,
    selection: Selection,
    files: list[DataFile],
    columns: Collection[str] | None = None,
) -> Iterator[tuple[DataFile, pa.Table]]:
    """Each file with its selected rows. Any `columns` include those that the selection tests."""
    arrivals = read_arrivals(run.catalog)
    for name in sorted({f.partition for f in files if selection.new} - arrivals.keys()):
        log.warning("The run did not record which rows of %s were new, so all count.", name)
    for file in files:
        rows = run.read(file, columns)
        if selection.flagged:
            rows = rows.filter(rows["flagged"])
        if selection.keys is not None:
            rows = rows.filter(pc.is_in(rows["key"], selection.keys))
        if selection.failed:
            rows = rows.filter(rows["error"].is_valid())
        if selection.group is not None:
            rows = rows.filter(pc.equal(rows["group"], selection.group))
        if selection.new and file.partition in arrivals:
            rows = rows.filter(arrivals[file.partition].is_new(rows))
        yield file, rows
