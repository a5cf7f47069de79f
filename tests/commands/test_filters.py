"""`--slice`, `--day` and `--sort` of `raybatch rows`, held against the report and the corpus."""

import datetime
import json
import shlex

import numpy as np
import pyarrow as pa
import pytest

import raybatch
from raybatch.commands.rows import read_rows
from raybatch.report.stats.slice_values import slice_option
from tests.commands.support import logged
from tests.logs import write_rows

LONG = "a long name " * 10
APPS = ["web", "a=b c", "null", None, "", '"quoted"', "two\nlines", "true", LONG + "1", LONG + "2"]
START = datetime.datetime(2026, 3, 1, 1, tzinfo=datetime.timezone(datetime.timedelta(hours=9)))
CORPUS = [
    row
    | {
        "app": APPS[n % 10],
        "tier=": [2**60, 2**60 + 1, None, -1][n % 4],
        "paid": [True, False, None][n % 3],
        "heat": [0.1, 1.0][n % 2],
        "at": None if n == 7 else (START + datetime.timedelta(hours=3 * n)).isoformat(),
    }
    for n, row in enumerate(logged(np.random.default_rng(0).permutation(40) / 20 + 0.01))
]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """The folder has `CORPUS` twice, as retained rows and as the last run's."""
    folder = tmp_path_factory.mktemp("filters")
    dataset = {"path": str(folder / "a.jsonl"), "logprobs": "lp", "time": "at"}
    job = {
        "calibration": {"table": logged(np.arange(1, 100) / 100), "logprobs": "lp"},
        "datasets": {
            "logs": dataset | {"by": ["app", "tier=", "paid", "heat"]},
            "plain": {"table": logged([0.5], 200), "logprobs": "lp"},
        },
        "shard_rows": 16,
    }
    for date, mark in (("2026-03-06", " old"), ("2026-03-07", "")):
        write_rows(folder / "a.jsonl", [row | {"text": row["text"] + mark} for row in CORPUS])
        raybatch.run(job, str(folder / "out"), date=date)
    return folder / "out"


def ids(out, **filters):
    return read_rows(str(out), **filters)["id"].to_pylist()


def where(test):
    return [row["id"] for row in sorted(CORPUS, key=lambda row: row["lp"]) if test(row)]


def test_each_slice_and_day_of_the_report_gives_the_rows_that_it_counts(out):
    report = json.loads((out / "report.json").read_text())
    counted = [
        ({"slice": slice_option(s["column"], s["value"])}, s) for s in report["slices"]["logs"]
    ]
    counted += [({"day": day["day"]}, day) for day in report["timeline"]["logs"]]
    assert len(counted) == 9 + 4 + 3 + 2 + 6
    for filters, figures in counted:
        flags = read_rows(str(out), **filters)["flagged"].to_pylist()
        assert (len(flags), sum(flags)) == (figures["rows"], figures["flagged"]), filters


@pytest.mark.parametrize("retained", [False, True])
def test_the_filters_combine(out, retained):
    filters = {"slice": {"app": ["web", "a=b c"], "paid": True}, "retained": retained}
    assert ids(out, **filters) == where(lambda row: row["app"] in APPS[:2] and row["paid"])
    # The fourth row is the first of 1 March in UTC, and a day has eight.
    filters = {"since": "2026-03-02", "until": datetime.date(2026, 3, 3), "retained": retained}
    expected = where(lambda row: 11 <= row["id"] < 27 and row["lp"] < [-1] and row["heat"] == 1)
    assert ids(out, **filters, flagged=True, slice="heat=1") == expected != []


def test_a_value_can_be_typed_in_several_ways(out):
    for option, test in {
        "app=": lambda row: not row["app"],
        f"by.app={LONG}2": lambda row: row["app"] == LONG + "2",
        "app=a long…": lambda row: LONG in str(row["app"]),
        "paid=FALSE": lambda row: row["paid"] is False,
        "id=3": lambda row: row["id"] == 3,
    }.items():
        assert ids(out, slice=option) == where(test), option


def test_rows_are_sorted_by_any_column_with_nulls_last_and_equals_most_unusual_first(out):
    tiers = [where(lambda row, t=t: row["tier="] == t) for t in (2**60 + 1, 2**60, -1, None)]
    assert ids(out, dataset="logs", sort="tier=") == [id_ for tier in tiers for id_ in tier]
    assert ids(out, sort="tier=", ascending=True, top=12) == tiers[2] + tiers[1][:2]
    assert ids(out, dataset="logs", sort="time") == [*range(39, 7, -1), *range(6, -1, -1), 7]
    assert ids(out, sort="app", top=4) == where(lambda row: row["app"] == "web")
    assert ids(out, sort="paid", top=3, retained=True) == where(lambda row: row["paid"])[:3]
    assert ids(out, dataset="logs", ascending=True) == where(bool)[::-1]


def test_a_mistake_is_answered_with_what_there_is(out, cli):
    for options, (status, words) in {
        "--slice ap=web": (2, "The columns are 'app', 'tier=', 'paid', 'heat', 'dataset', 'id'"),
        "--slice app": (2, "write COLUMN=VALUE"),
        "--sort nope": (2, "can be sorted by 'app'"),
        "--slice reason=SQL": (2, "only after the rows are chosen"),
        "--day 3/1/26": (2, "Write YYYY-MM-DD"),
        "--since 2026-03-04 --until 2026-03-02": (2, "No day is both"),
        "--dataset plain --day 2026-03-01": (2, "the job names no `time`"),
        "--slice paid=maybe": (0, "'maybe' as its `paid`. They have 'true', 'false', 'null'"),
        "--day 2025-03-01": (0, "are from 2026-02-28 to 2026-03-05"),
        "--day 2026-03-01": (0, "'plain' have no day"),
        "--failed": (0, "0 rows"),
        "--slice 'app=a=b c' --sort n_tokens": (0, "4 rows"),
    }.items():
        result = cli("rows", str(out), *shlex.split(options))
        assert result.exit_code == status and words in result.stderr, result.stderr
    assert "by.app a=b c" in result.stdout and "time 2026-02-28 19:00" in result.stdout
    assert read_rows(str(out), failed=True).schema.field("time").type == pa.timestamp("us", "UTC")
