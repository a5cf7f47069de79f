"""Which slice is bad, since when, and the command that exports its rows. No job needs a model."""

import csv
import json
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import raybatch
from raybatch.cli import main
from raybatch.report.explain.examples import ANSWER_CHARACTERS
from tests.pipeline.test_arrivals import arrive, rows, watch  # noqa: F401 (a fixture)


@pytest.fixture
def job(watch, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    watch["datasets"]["logs"] |= {"by": ["app"], "id": "text"}
    return watch | {"alert": {}}


def traffic(day, **flagged):
    """100 rows of each app, of which so many are flagged. Their texts are their ids."""
    night = []
    for place, (app, count) in enumerate(flagged.items()):
        first, more = 10_000 * day + 1000 * place, {"app": app, "at": f"2025-03-{day:02}T12:00Z"}
        night += rows(100 - count, first, **more) + rows(count, first + 500, nll=9 - place, **more)
    return night


def flagged_ids(night, **values):
    return {r["text"] for r in night if r["lp"][0] < -1 and values.items() <= r.items()}


def exported(finding):
    """The ids that its command writes."""
    _, *arguments = shlex.split(finding["next_command"])
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).exit_code == 0
    with Path(arguments[-1]).open(encoding="utf-8-sig", newline="") as file:
        ids = [row["id"] for row in csv.DictReader(file)]
    assert len(ids) == finding["figures"]["count"]
    return set(ids)


def of_check(report, check):
    return [finding for finding in report["findings"] if finding["check"] == check]


def test_when_every_slice_is_bad_each_is_named_and_the_worst_stands_out(job):
    arrive(job, "1", night := traffic(1, web=60, ios=25, tv=13))
    report = raybatch.run(job)
    slices = [(s["value"], s["above_rate"], s["stands_out"]) for s in report["slices"]["logs"]]
    assert slices == [("web", True, True), ("ios", True, False), ("tv", True, False)]
    assert report["slices"]["logs"][-1]["rate_p_value"] < 1e-6
    findings = of_check(report, "slices")
    assert [finding["sentence"] for finding in findings[::2]] == [
        "The flags of logs gather where app is 'web': 60 of 100 rows (60.0%), against 19.0% "
        "elsewhere.",
        "logs is above the flag rate of 1% where app is 'tv': 13 of 100 rows (13.0%).",
    ]
    for finding in findings:
        assert exported(finding) == flagged_ids(night, app=finding["slice"]["value"])


@pytest.mark.parametrize(
    ("has_time", "file"), [(True, "{day}"), (False, "rotated"), (True, "{date}")]
)
def test_the_dataset_and_each_slice_have_their_own_first_bad_day(job, has_time, file):
    logs = Path(job["datasets"]["logs"]["path"])
    for day, (web, ios) in enumerate([(40, 1), (1, 0), (0, 1), (30, 1), (30, 20), (30, 20)], 1):
        date, night = f"2025-03-{day:02}", traffic(day, web=web, ios=ios, tv=0)
        arrive(job, file.format(day=day, date=date), night)
        keys = {"time": "at"} if has_time else {}
        keys |= {"path": str(logs / "{date}.jsonl")} if file == "{date}" else {}
        datasets = {"logs": job["datasets"]["logs"] | keys}
        report = raybatch.run(job | {"datasets": datasets}, date=date)
    assert report["drift"]["logs"]["onset"] == {
        "day": "2025-03-04",
        "basis": "time" if has_time else "nights",
        "scored": 900,
        "flagged": 131,
        "scored_before": 900,
        "flagged_before": 43,
    }
    web, ios = of_check(report, "slices")
    [whole] = of_check(report, "flagged_share")
    assert [f["since"] for f in (whole, web, ios)] == ["2025-03-04", "2025-03-04", "2025-03-05"]
    assert ios["sentence"].endswith(f"since {'the night of ' * (not has_time)}2025-03-05.")
    assert exported(ios) == flagged_ids(night, app="ios") and exported(whole) == flagged_ids(night)
    days = report["arrivals"]["logs"]["slices"][1]["days"]
    assert [day["flagged"] for day in days] == [1, 0, 1, 1, 20, 20]
    for rise in of_check(report, "rise"):
        assert len(exported(rise)) == (131 if file == "{day}" else 50)
    assert len(of_check(report, "rise")) == has_time


@pytest.mark.parametrize("value", [None, "it's a=b\n$HOME", 1.5, "x" * 300])
def test_the_command_of_a_slice_takes_any_value(job, value):
    other = {str: "web", float: 2.5}.get(type(value), "web")
    bad = rows(30, 1000, nll=9, app=value)
    arrive(job, "1", rows(200, app=other) + rows(2, 500, nll=9, app=other) + bad)
    [finding] = of_check(raybatch.run(job), "slices")
    assert exported(finding) == {row["text"] for row in bad}


def test_copies_of_one_flagged_text_make_no_bad_slice_and_other_copies_hide_none(job):
    del job["datasets"]["logs"]["id"]
    burst = rows(300, app="web") + rows(1, 1000, nll=9, app="web") * 40
    hidden = rows(1, 2000, nll=0.5, app="ios") * 100 + rows(5, 3000, nll=9, app="ios")
    arrive(job, "1", burst + hidden + rows(300, 4000, app="tv"))
    slices = raybatch.run(job)["slices"]["logs"]
    assert [s["value"] for s in slices if s["above_rate"] or s["stands_out"]] == ["ios"]


def test_a_capped_list_of_flagged_rows_has_some_of_each_bad_slice(job):
    arrive(job, "1", traffic(1, web=90, ios=13, tv=0))
    job["datasets"]["logs"]["time"] = "at"
    listed = raybatch.run(job | {"report": {"examples": 1}})["flagged_rows"]["logs"]
    assert [row["slices"] for row in listed] == [{"app": "web"}] * 15 + [{"app": "ios"}] * 5
    assert {row["day"] for row in listed} == {"2025-03-01"}


def test_the_rows_that_failed_or_lack_a_score_are_exported(job):
    arrive(job, "1", [{"text": "old", "app": "web"}, *rows(100, app="web")])
    raybatch.run(job)
    arrive(job, "2", rows(100, 100, app="web") + [{"text": f"bad {n}"} for n in range(9)])
    [finding] = of_check(raybatch.run(job), "failed_share")
    assert exported(finding) == {f"bad {n}" for n in range(9)}


def test_the_answers_to_review_are_tonights_and_whole(job):
    job["datasets"]["logs"]["output"] = "out"
    arrive(job, "1", old := rows(20, nll=9, out="old", app="web"))
    raybatch.run(job)
    answers = ["long " * 500, "endless " * 5000]
    new = [rows(1, 100 + n, nll=5 - n, out=out, app="web")[0] for n, out in enumerate(answers)]
    arrive(job, "1", old + new)
    report = raybatch.run(job | {"report": {"examples": 21}})
    whole, cut = (row["output"] for row in report["review"]["logs"])
    assert (whole, len(cut), cut[-1]) == (answers[0], ANSWER_CHARACTERS, "…")
    assert len(report["examples"]["logs"][-1]["output"]) == 400


def test_forget_leaves_no_value_of_a_slice_that_only_the_erased_rows_had(job):
    bad = rows(12, 1000, nll=9, app="PRIVATE")
    arrive(job, "1", rows(200, app="web") + bad)
    assert "PRIVATE" in of_check(raybatch.run(job), "slices")[0]["next_command"]
    Path("texts.txt").write_text("\n".join(row["text"] for row in bad))
    assert (
        CliRunner().invoke(main, ["forget", job["output"], "--texts", "texts.txt"]).exit_code == 0
    )
    for path in Path(job["output"]).rglob("*"):
        assert path.suffix not in (".json", ".html") or "PRIVATE" not in path.read_text()


def test_runs_for_earlier_dates_are_told_by_those_dates_and_not_by_the_clock(job):
    job["datasets"]["logs"]["path"] += "/{date}.jsonl"

    def run(day, **flagged):
        logs = {"datasets": {"logs": {"path": str(Path(job["datasets"]["logs"]["path"]).parent)}}}
        arrive(logs, f"2025-03-{day:02}", traffic(day, **flagged))
        return raybatch.run(job, date=f"2025-03-{day:02}")

    for day, flagged in ((1, 0), (3, 30), (4, 30)):
        report = run(day, web=flagged)
    assert report["arrivals"]["logs"]["since_date"] == "2025-03-03"
    backfill = run(2, web=30)
    assert backfill["arrivals"]["logs"]["latest_date"] == "2025-03-04"
    assert "backfill of 2025-03-02, after a run for 2025-03-04" in json.dumps(backfill["notes"])
    onset = backfill["drift"]["logs"]["onset"]
    assert (onset["day"], onset["scored"]) == ("2025-03-02", 100)  # and not the later nights'
    report = run(5, web=30)
    assert report["arrivals"]["logs"]["since_date"] == "2025-03-04"
    assert report["drift"]["logs"]["onset"]["day"] == "2025-03-02"


def test_old_rows_that_come_tonight_are_told_by_their_own_days_and_as_late(job):
    job["datasets"]["logs"]["time"] = "at"
    arrive(job, "1", [row for day in (1, 4, 5) for row in traffic(day, web=1, ios=1)])
    raybatch.run(job, date="2025-03-06")
    late = traffic(2, web=30, ios=0) + traffic(3, web=30, ios=0)
    arrive(job, "2", late + traffic(6, web=2, ios=2))
    report = raybatch.run(job, date="2025-03-07")
    whole, web = report["findings"]
    for finding in (whole, web):
        assert finding["sentence"].endswith("60 rows came late, dated 2025-03-02 to 2025-03-03.")
        assert "since" not in finding and exported(finding) >= flagged_ids(late)
    arrive(job, "3", traffic(6, tv=30) + traffic(7, tv=30))  # the last run had part of the 6th
    assert "late" not in raybatch.run(job, date="2025-03-08")["verdict"]["sentence"]


def test_an_outage_in_runs_for_earlier_dates_began_on_one_of_those(job):
    arrive(job, "1", traffic(1, web=0))
    for day in (1, 2, 3):
        report = raybatch.run(job, date=f"2025-03-{day:02}")
    [finding] = of_check(report, "min_rows")
    assert finding["sentence"] == "No new rows have arrived in logs since the run for 2025-03-01."
