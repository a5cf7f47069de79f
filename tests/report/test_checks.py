"""Checks give findings, and everything else shows them."""

import json
import re
from pathlib import Path

import pytest

from raybatch.pipeline import webhook
from raybatch.report import checks
from raybatch.report.checks import exit_status, failure, judge
from raybatch.report.checks.finding import Check, Finding, command
from raybatch.report.render import prometheus
from raybatch.report.render.terminal import print_report
from tests.pipeline.test_telling import hook  # noqa: F401 (a fixture)
from tests.report.synthetic import Folder, Made

GROUP = {"id": 7, "rows": 40, "expected": 1.0, "p_value": 0.001, "examples": [], "texts": []}


@pytest.fixture
def register():
    """Adds a check that finds datasets with an odd number of rows."""
    before = list(checks.CHECKS)

    def register(severity):
        def find(report, dataset):
            if (rows := report["datasets"][dataset]["rows"]) % 2:
                sentence, next_command = f"{dataset} is odd.", command(report, "status")
                yield Finding("odd_rows", dataset, severity, sentence, {"rows": rows}, next_command)

        checks.CHECKS.append(Check("odd_rows", find))

    yield register
    checks.CHECKS[:] = before


def kinds(report):
    return [(f["severity"], f["dataset"], f["check"]) for f in report["findings"]]


@pytest.mark.parametrize(
    ("severity", "level", "status"),
    [("alert", "alert", 3), ("warning", "warning", 0), ("note", "ok", 0)],
)
def test_a_new_check_shows_everywhere(tmp_path, capsys, register, severity, level, status):
    register(severity)
    report = Folder(tmp_path, {"even": Made(200), "a": Made(201)}).publish()
    assert json.loads((tmp_path / "report.json").read_text())["findings"] == [
        {
            "check": "odd_rows",
            "dataset": "a",
            "severity": severity,
            "sentence": "a is odd.",
            "figures": {"rows": 201},
            "next_command": f"raybatch status {tmp_path}",
        }
    ]
    assert (report["verdict"]["level"], exit_status(report)) == (level, status)
    assert (report["verdict"]["sentence"] == "a is odd.") == (severity != "note")
    assert report["notes"] == ["a is odd."] * (severity == "note")
    alert = {"dataset": "a", "kind": "odd_rows", "share": None, "limit": None, "rows": 201}
    assert report["alerts"] == [alert] * (severity == "alert")

    assert "a is odd." in (tmp_path / "report.html").read_text().partition("<body>")[2]
    print_report(report, "out")
    label = {"alert": "ALERT: ", "warning": "Warning: ", "note": "Note: "}[severity]
    assert f"{label}a is odd." in capsys.readouterr().out.splitlines()
    series = prometheus.exposition("out", report, 1, None).decode()
    fired = re.findall(r'raybatch_alert{dataset="(\w+)",kind="odd_rows",.*} (.*)', series)
    assert fired == [("even", "0.0"), ("a", "1.0" if status else "0.0")]


def test_a_new_checks_alert_is_posted_with_its_command(tmp_path, register, hook):  # noqa: F811
    register("alert")
    webhook.post_alert("HOOK", str(tmp_path), Folder(tmp_path, {"a": Made(201)}).report())
    assert hook.posts == [
        f"raybatch alert: a is odd.\nOutput: {tmp_path}\nNext: raybatch status {tmp_path}"
    ]


def test_a_stored_report_is_judged_the_same_until_its_statistics_change(tmp_path, register):
    register("note")
    report = Folder(tmp_path, {"a": Made(201, strange=50)}, alert={"flagged_share": 0.1}).report()
    report["groups"]["a"] = [GROUP | {"words": ["private"]}]
    report["drift"]["a"]["groups"] = {"7": 40}
    report["notes"].append("A file was passed over.")
    report |= judge(report)
    stored = json.loads(json.dumps(report))
    assert stored | judge(stored) == stored
    assert stored["notes"] == ["a is odd.", "A file was passed over."]
    assert "group 7 (private)" in stored["findings"][1]["sentence"]

    stored["groups"]["a"][0]["words"] = []
    stored["datasets"]["a"]["rows"] = 202
    stored |= judge(stored)
    assert "private" not in json.dumps(stored)
    assert stored["notes"] == ["A file was passed over."]


def test_the_most_severe_come_first_then_the_watched_datasets(tmp_path):
    datasets = {
        "labelled": Made(domain="in", failed=20),
        "a": Made(2000, failed=100, new=200),
        "b": Made(strange=50),
    }
    report = Folder(tmp_path, datasets, alert={"flagged_share": 0.1}).report()
    report["notes"] = ["A file was passed over."]
    report["arrivals"]["a"] |= {"failed": 4}
    report["drift"]["a"]["since"] = "2025-12-01"  # which the new rows do not bear out
    assert kinds(judge(report)) == [
        ("alert", "b", "flagged_share"),
        ("warning", "a", "failed_share"),
        ("warning", "labelled", "failed_share"),
        ("note", None, "note"),
    ]


def test_among_equally_severe_findings_the_worst_affected_dataset_leads(tmp_path):
    datasets = {
        "labelled": Made(60, "in", failed=30),
        "idle": Made(60, new=0),
        "one_failed": Made(60, failed=1),
        "flagged": Made(200, strange=26, failed=2),
        "many_failed": Made(60, failed=20),
        "empty": Made(0),
    }
    report = Folder(tmp_path, datasets, report={"examples": 0}).findings()
    assert [kind[1:] for kind in kinds(report) if kind[0] == "warning"] == [
        ("empty", "min_rows"),
        ("many_failed", "failed_share"),
        ("flagged", "flagged_share"),
        ("flagged", "failed_share"),
        ("one_failed", "failed_share"),
        ("idle", "min_rows"),
        ("labelled", "failed_share"),
    ]
    assert report["verdict"]["sentence"] == "empty has no rows."


@pytest.mark.parametrize(
    ("made", "check", "limits", "share"),
    [
        (Made(failed=10), "failed_share", (0.04, 0.05), 10 / 200),
        (Made(failed=100), "truncated_share", (0.009, 0.01), 1 / 100),
        (Made(20, failed=10, strange=10), "flagged_share", (0.99, 1), 1),
        (Made(shift=9), "mean_percentile", (0.99, 1), 1),
    ],
)
def test_a_limit_fires_above_it_and_only_on_a_dataset_with_no_domain(
    tmp_path, made, check, limits, share
):
    passed, reached = limits
    report = Folder(tmp_path, {"a": made}, alert={check: passed, "standard": False}).report()
    assert report["alerts"] == [{"dataset": "a", "kind": check, "share": share, "limit": passed}]
    assert [kind for kind in kinds(report) if check in kind] == [("alert", "a", check)]
    assert judge(report | {"limits": report["limits"] | {check: reached}})["alerts"] == []
    report["datasets"]["a"]["domain"] = "in"
    assert judge(report)["alerts"] == []


def test_a_dataset_with_no_scored_row_fails_the_run_and_is_not_an_alert(tmp_path):
    report = Folder(tmp_path, {"a": Made(5, failed=5)}).report()
    assert (kinds(report), report["alerts"]) == ([("alert", "a", "unscorable")], [])
    assert failure(report) == "No row of a could be scored. Most often: the text is blank."
    assert exit_status(report) == 1


def test_a_dataset_with_no_scored_row_leads_the_alerts_that_follow_from_it(tmp_path):
    limits = {"over": "new", "failed_share": 0.5}
    report = Folder(tmp_path, {"a": Made(5, failed=5, new=2)}, alert=limits).report()
    assert kinds(report) == [("alert", "a", "unscorable"), ("alert", "a", "failed_share")]
    assert (len(report["alerts"]), exit_status(report)) == (1, 1)


def test_the_manual_lists_every_check():
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text()
    assert re.findall(r"(?m)^\| `(\w+)` \|", manual) == [check.name for check in checks.CHECKS]
