"""`raybatch compare`: the last runs of two output folders, row by row."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.columns import as_texts
from raybatch.commands.database import Database, database
from raybatch.commands.last_run import LastRun, last_run, whole_report
from raybatch.commands.rows import check_target
from raybatch.commands.sorting import sorted_rows
from raybatch.corpus.layout import listing
from raybatch.errors import JobError
from raybatch.opening import reading
from raybatch.report.render import export
from raybatch.store.data_files import DataFile
from raybatch.store.keys import KEY, folded
from raybatch.store.output import Output
from raybatch.store.tables import ROWS

FORMAT = 1
SIDES = ("a", "b")
_SHOWN = pa.schema(
    {
        "flagged": pa.bool_(),
        "p_value": pa.float64(),
        "prediction": pa.string(),
        "output": pa.string(),
    }
)
_ROWS = pa.schema([("id", pa.string()), *_SHOWN, ("content", pa.uint64())])
_PLACED = pa.schema([*_ROWS, ("file", pa.int32()), ("row", pa.int32())])
DIFFERING = pa.schema(
    [("dataset", pa.string()), ("id", pa.string())]
    + [field.with_name(f"{field.name}_{side}") for field in _SHOWN for side in SIDES]
)

# Hashes stand for the texts, which may be long. Rows with one id pair up in turn.
_HASHED = """
    SELECT *, row_number() OVER (PARTITION BY id ORDER BY file, row) AS turn
    FROM (
        SELECT file, row, flagged, content, md5_number(id) AS id,
            md5_number_lower(prediction) AS prediction, md5_number_lower(output) AS output
        FROM stream
    )
"""
_PAIRS = "a JOIN b USING (id, turn)"
_A, _B = "(a.flagged IS TRUE)", "(b.flagged IS TRUE)"
_DIFFERS = f"{_A} != {_B} OR a.prediction != b.prediction OR a.output != b.output"
# A count is null where no row has its column on both sides.
_IF_FLAGGED = "FILTER (a.flagged IS NOT NULL AND b.flagged IS NOT NULL)"
_COUNTS = f"""
    SELECT
        count(*) AS rows,
        (SELECT count(*) FROM a) - count(*) AS only_in_a,
        (SELECT count(*) FROM b) - count(*) AS only_in_b,
        if(count(*) {_IF_FLAGGED} > 0, count(*) FILTER ({_A} AND {_B}), NULL) AS flagged_by_both,
        if(flagged_by_both >= 0, count(*) FILTER ({_A} > {_B}), NULL) AS flagged_only_by_a,
        if(flagged_by_both >= 0, count(*) FILTER ({_B} > {_A}), NULL) AS flagged_only_by_b,
        sum((a.prediction != b.prediction)::INT)::BIGINT AS changed_prediction,
        sum((a.output != b.output)::INT)::BIGINT AS changed_output,
        sum((a.content != b.content)::INT)::BIGINT AS changed_content,
        count(*) FILTER ({_DIFFERS}) AS differing
    FROM {_PAIRS}
"""
# The two rows of a pair get neighbouring ranks, in the order of A.
_DIFFERING = f"""
    CREATE OR REPLACE TABLE differing AS
    SELECT unnest([0, 1]) AS side, unnest([a.file, b.file]) AS file, unnest([a.row, b.row]) AS row,
        (2 * (a.file * {1 << 31}::BIGINT + a.row) + unnest([0, 1]))::DOUBLE AS rank
    FROM {_PAIRS} WHERE {_DIFFERS} ORDER BY side, file
"""


def compare_folders(a: Output, b: Output, target: str | None = None) -> dict[str, Any]:
    """What `raybatch compare --json` prints. The rows that differ go to the file `target`."""
    with reading(a) as first, reading(b) as second, database() as db:
        runs = {"a": last_run(first), "b": last_run(second)}
        ours, theirs = (list(run.job.datasets) for run in runs.values())
        if not (names := [name for name in ours if name in theirs]):
            raise JobError(
                f"The folders have no dataset in common: {a.root} has {listing(ours) or 'none'}, "
                f"and {b.root} has {listing(theirs) or 'none'}."
            )
        sides = {side: _figures(run) for side, run in runs.items()}
        counts: dict[str, dict[str, int | None]] = {}

        def differing() -> Iterator[pa.Table]:
            for name in names:
                counts[name] = _join(db, runs, name)
                yield from _differing(db, runs, name)

        if target:
            for run in runs.values():
                check_target(target, run)
            export.write(target, DIFFERING, differing())
        else:
            counts = {name: _join(db, runs, name) for name in names}
    return {"format": FORMAT, **sides, "datasets": counts}


def _figures(run: LastRun) -> dict[str, Any]:
    output, report = run.catalog.output, whole_report(run)
    predicted = report.get("error_prediction")
    return {
        "output": files.inner_path(output.root),
        "models": list(map(files.inner_path, run.catalog.state["manifest"].get("models", {}))),
        "flag": report["flag"],
        "detection": [
            {key: row[key] for key in ("in", "out", "score", "auroc")}
            for row in report["detection"]
        ],
        "p_error_auroc": predicted and predicted["auroc"],
        "datasets": {
            name: {key: figures.get(key) for key in ("rows", "flagged", "expected_wrong")}
            for name, figures in report["datasets"].items()
        },
    }


def _join(db: Database, runs: dict[str, LastRun], dataset: str) -> dict[str, int | None]:
    """Load a dataset's rows as the tables `a` and `b`, and count how they differ."""
    for side, run in runs.items():
        db.register("stream", _PLACED, _placed_rows(run, dataset))
        db.execute(f"CREATE OR REPLACE TABLE {side} AS {_HASHED}")
    [counts] = pa.concat_tables(db.query(_COUNTS)).to_pylist()
    return dict(counts)


def _differing(db: Database, runs: dict[str, LastRun], dataset: str) -> Iterator[pa.Table]:
    """The pairs that differ, once `_join` has loaded the dataset."""

    def ranked() -> Iterator[pa.Table]:
        for side, run in enumerate(runs.values()):
            for number, file in enumerate(run.catalog.current(ROWS, dataset)):
                query = f"SELECT rank, row FROM differing WHERE side = {side} AND file = {number}"
                for places in db.query(query):
                    yield _read(run, file).take(places["row"]).add_column(0, "rank", places["rank"])

    db.execute(_DIFFERING)
    unpaired = _ROWS.empty_table()
    for table in sorted_rows(ranked()):
        rows = pa.concat_tables([unpaired, table])
        pairs = np.arange(len(rows) // 2 * 2).reshape(-1, 2)
        a, b, unpaired = rows.take(pairs[:, 0]), rows.take(pairs[:, 1]), rows[pairs.size :]
        both = (side[name] for name in _SHOWN.names for side in (a, b))
        yield pa.table([pa.repeat(dataset, len(a)), a["id"], *both], schema=DIFFERING)


def _placed_rows(run: LastRun, dataset: str) -> Iterator[pa.Table]:
    for number, file in enumerate(run.catalog.current(ROWS, dataset)):
        places = np.full(file.rows, number), np.arange(file.rows)
        yield pa.table([*_read(run, file).columns, *places], schema=_PLACED)


def _read(run: LastRun, file: DataFile) -> pa.Table:
    """A column that the file lacks is null."""
    rows = run.read(file, ["id", "key", *_SHOWN.names])
    keys, *shown = (
        rows[field.name] if field.name in rows.column_names else pa.nulls(len(rows), field.type)
        for field in (pa.field("key", KEY), *_SHOWN)
    )
    content = pa.array(folded(keys), mask=np.asarray(keys.is_null(), bool))
    return pa.table([as_texts(rows["id"]), *shown, content], schema=_ROWS)
