"""Runs in a converted folder give what d813e8d gave on the next night."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raybatch
from tests.jobs import assert_same, scores, sentences
from tests.old_folders import (
    FINISHED,
    FIXTURES,
    OF_THE_TEXT,
    assert_alike,
    call,
    expected_rows,
    is_withheld,
    read_json,
    rows,
    run_next_night,
    unpack,
)

LOCAL = ["resources.executor=local"]
OF_THE_FIT = ("ood", "md_", "p_value", "flagged", "reason")


def rerun(root, *overrides, **options):
    date = read_json(root / "expected/last/report.json")["date"]
    return raybatch.run(root / "job.yaml", overrides=overrides, **{"date": date} | options)


def assert_as_then(root, name, *options, but=lambda row: False):
    """Apart from today's own columns, and from the rows that d813e8d could not score.

    `group` differs too, because only the new rows are searched now. So does all that rests on a
    fit which accepted rows had joined, and some reasons are withheld.
    """
    listed, expected = rows(root, *options), expected_rows(root, name)
    reasons = {(row.get("dataset"), row["id"]): row["reason"] for row in listed}
    for row in expected:
        dataset = row.get("dataset")
        if is_withheld(reasons.get((dataset, row["id"])), row.get("reason"), dataset):
            row["reason"] = None
    failed = {row["id"] for n in ("next", "last") for row in _rows_then(root, n) if row["error"]}
    columns = expected[0].keys() - {"group", *(OF_THE_TEXT if "--retained" in options else ())}
    if any(root.glob("out/accepted/*/*")):
        columns = {name for name in columns if not name.startswith(OF_THE_FIT)}

    def compared(some):
        kept = (row for row in some if row["id"] not in failed and not but(row))
        return [{name: row[name] for name in columns} for row in kept if not row["error"]]

    assert_alike(compared(listed), compared(expected))


def _rows_then(root, night):
    path = root / "expected" / night / "rows.parquet"
    return pq.read_table(path).to_pylist() if path.exists() else []


def stored_keys(root):
    tables = (pa.ipc.open_file(path).read_all() for path in root.glob("out/store/*-*/*.arrow"))
    return {key for table in tables for key in table["key"].to_pylist()}


@pytest.mark.parametrize("name", [*FINISHED, "failed", "erasing"])
def test_the_next_night_is_as_it_would_have_been_and_fills_in_the_text(name, tmp_path, model_calls):
    root = unpack(name, tmp_path)
    report, expected = run_next_night(root), read_json(root / "expected/next/report.json")
    assert_as_then(root, "next/rows")
    # Each file of `daily` ends with texts of the night before, which d813e8d took for old rows.
    assert_as_then(root, "next/new", "--new", but=lambda row: row.get("dataset") == "daily")
    if (root / "expected/next/retained.parquet").exists():
        assert_as_then(root, "next/retained", "--retained")
    assert (
        call("accept", root / "out", "--list") == (root / "expected/next/accepted.txt").read_text()
    )
    assert report["model_changes"] == expected["model_changes"]
    for dataset, figures in expected["datasets"].items():
        assert report["arrivals"][dataset]["since"] == expected["arrivals"][dataset]["since"]
        runs = ([run["run"] for run in r["drift"][dataset]["earlier"]] for r in (report, expected))
        assert next(runs) == next(runs)
        if expected["model"]:
            scored_now = figures["failed"] - report["datasets"][dataset]["failed"]
            assert report["datasets"][dataset]["computed"] == figures["computed"] + scored_now
    assert report["fit"]["computed"] == 0
    assert not (root / "out/forgotten").exists()


@pytest.mark.parametrize("name", ["chats", "continued", "logged", "backfilled"])
def test_a_second_try_of_the_last_night_has_the_same_new_rows(name, tmp_path, model_calls):
    root = unpack(name, tmp_path)
    runs = len(list(root.glob("out/history/*")))
    rerun(root)
    failed = {row["id"] for row in expected_rows(root, "last/rows") if row["error"]}
    computed = {text for _, texts in model_calls for text in texts}
    assert computed <= {row["text"] for row in rows(root) if row["id"] in failed}
    sides = rows(root, "--new"), expected_rows(root, "last/new")
    ours, theirs = ({(row.get("dataset"), row["id"]) for row in side} for side in sides)
    assert {id_ for _, id_ in ours ^ theirs} <= failed
    assert len(list(root.glob("out/history/*"))) == runs


def test_so_has_one_of_a_dated_corpus_and_it_computes_only_the_forgotten_row(tmp_path, model_calls):
    root = unpack("nightly", tmp_path)
    rerun(root)
    forgotten = json.loads((root / "expected/forgotten.jsonl").read_text().splitlines()[1])
    assert {text for _, texts in model_calls for text in texts} == {forgotten["text"]}
    new = {(row["dataset"], row["id"]) for row in expected_rows(root, "last/new")}
    others = [row for row in rows(root, "--new") if row["text"] != forgotten["text"]]
    daily = {("daily", row["id"]) for row in rows(root) if row["dataset"] == "daily"}
    assert {(row["dataset"], row["id"]) for row in others} == new | daily


def test_by_default_only_the_later_windows_of_an_old_folder_are_computed(tmp_path, model_calls):
    rerun(unpack("continued", tmp_path), "model.long_inputs=windows")
    [(passes, texts)] = [call for call in model_calls if call[1]]
    assert passes == {"profile_windows"} and min(map(len, texts)) > 400


def test_a_group_of_an_old_folder_is_accepted_and_an_old_acceptance_undone(tmp_path):
    root = unpack("nightly", tmp_path)
    call("accept", root / "out", "--undo", "1")
    call("accept", root / "out", "--group", "2")
    assert run_next_night(root)["groups"]["traffic"] == []
    assert read_json(root / "expected/next/report.json")["groups"]["traffic"][0]["id"] == 2


def test_an_earlier_detector_gives_the_scores_that_lie_beside_it(tmp_path):
    root = unpack("nightly", tmp_path)
    call("report", root / "out")
    [folder] = root.glob("out/detectors/*")
    texts = [
        json.loads(line)["text"]
        for line in (root / "corpus/dropped.jsonl").read_text().splitlines()
    ]
    table = raybatch.Detector.load(folder, model=root / "model").score(texts)
    columns = ["ood", "msp", "p_value", "flagged"]
    assert_same(
        table.select(columns), pq.read_table(folder / "scores/dropped").select(columns), 1e-3
    )


def test_a_detector_with_accepted_rows_keeps_its_numbers(tmp_path):
    root = unpack("nightly", tmp_path)
    stored = [row for row in expected_rows(root, "last/rows") if row["dataset"] == "traffic"]
    stored = [row for row in stored if row["text"] and not row["error"]]
    detector = raybatch.Detector.load(root / "out/detector", model=root / "model")
    table, columns = detector.score([row["text"] for row in stored]), ["ood", "p_value", "flagged"]
    assert_same(table.select(columns), pa.Table.from_pylist(stored).select(columns), 1e-3)
    # A group of such numbers was accepted. The count is what d813e8d gives.
    fresh = [f"#7731 0904/55 $%& 8812 {text[-9:]}" for text in sentences(200, 7)]
    assert detector.score(fresh)["p_value"].to_pylist().count(1) == 189


@pytest.mark.parametrize(("date", "is_kept"), [("2025-04-02", True), ("2025-04-03", False)])
def test_results_expire_on_the_day_that_they_would_have(date, is_kept, tmp_path, model_calls):
    """The first night's log was last held on March 3, and the job keeps results for 30 days."""
    root = unpack("continued", tmp_path)
    before = stored_keys(root)
    rerun(root, date=date)
    assert model_calls == []
    assert len(before - stored_keys(root)) == (0 if is_kept else 37)  # one text is in every log


def test_results_with_no_date_count_as_used_by_the_last_run(tmp_path):
    root = unpack("chats", tmp_path)
    before = stored_keys(root)
    rerun(root, "retain.store_days=30", date="2025-04-02")
    assert stored_keys(root) >= before
    rerun(root, "retain.store_days=30", date="2025-04-03")
    assert len(before - stored_keys(root)) == 19  # the readable rows of the log that has left


def test_damaged_files_are_named_and_made_again(tmp_path, model_calls):
    root = unpack("continued", tmp_path)
    patterns = ["scores/plain/0*", "examples/traffic/*", "groups/points/traffic/*"]
    patterns += ["groups/found.json", "fit_examples.arrow", "store/used/*.arrow", "history/*"]
    damaged = [min((root / "out").glob(pattern)) for pattern in patterns]
    for path in damaged:
        path.write_bytes(path.read_bytes()[:-20])
    said = call("run", root / "job.yaml", "--date", "2025-03-04")
    assert [path for path in damaged if f"{path} is damaged" not in said] == []
    assert model_calls == []
    assert_as_then(root, "last/rows")


def test_a_folder_that_lost_its_manifest_keeps_its_rows_results_and_precision(tmp_path):
    root = unpack("chats", tmp_path)
    (root / "out/manifest.json").unlink()
    call("accept", root / "out", "--undo", "9", status=2)
    assert read_json(root / "out/manifest.json")["precision"] == "float32"
    # The night has 20 rows, and one of the night before had no answer and so no scores.
    assert run_next_night(root)["datasets"]["chats"]["computed"] == 21
    assert_as_then(root, "next/rows")
    assert_as_then(root, "next/retained", "--retained")


def test_every_kind_of_result_of_the_first_release_is_reused(tmp_path, model_calls):
    root = shutil.copytree(FIXTURES / "format1", tmp_path / "format1")
    stored = scores(root / "out")
    report = raybatch.run(root / "job.yaml", overrides=LOCAL, reclaim=True)
    assert report["datasets"]["new"]["reused"] == 6
    assert any("detector had version 1" in note for note in report["notes"])
    refitted = ["ood", "ood_topic"]
    stored = stored.drop_columns(refitted)
    assert_same(scores(root / "out").select(stored.column_names), stored)
    raybatch.run(root / "job.yaml", overrides=[*LOCAL, "flag.rate=0.3"])
    assert model_calls == []


def test_a_detector_of_the_first_release_gives_its_stored_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(root := FIXTURES / "format1")
    texts = [json.loads(line)["text"] for line in (root / "new.jsonl").read_text().splitlines()]
    raybatch.Detector.load("out/detector", model="model").save(tmp_path)
    for folder in ("out/detector", tmp_path):
        table = raybatch.Detector.load(folder, model="model").score(texts)
        stored = scores("out").drop_columns("id")
        assert_same(table.select(stored.column_names), stored, 1e-3)


def test_and_says_that_it_finds_no_groups(tmp_path):
    root = FIXTURES / "format1"
    job = {"detector": str(root / "out/detector"), "model": str(root / "model"), "scores": ["ood"]}
    job |= {"datasets": {"new": str(root / "new.jsonl")}, "resources": {"executor": "local"}}
    report = raybatch.run(job | {"flag": {"score": "ood"}}, tmp_path)
    assert report["groups"] == {"new": []}
    assert any("fitted without groups" in note for note in report["notes"])
    assert scores(tmp_path)["group"].null_count == 7
    with pytest.raises(raybatch.JobError, match="fitted without them"):
        raybatch.run(job | {"alert": {"group_share": 0.1}}, tmp_path)
