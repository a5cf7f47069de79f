"""A month of a growing corpus, as the person on call meets it."""

import csv
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from raybatch.cli import main
from tests.jobs import numbers, sentences, write
from tests.logs import write_rows

pytestmark = pytest.mark.slow

ROWS, NEW_ROWS = 40, 12  # a night


def test_a_new_topic_from_night_20_alerts_is_dated_exported_and_accepted(job, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    output = job["output"]
    job |= {
        "fit": {"path": write(tmp_path / "fit.parquet", sentences(300, 1))},
        "calibration": {"path": write(tmp_path / "dev.parquet", sentences(299, 2))},
        "datasets": {"logs": {"path": str(logs), "id": "id", "time": "at"}},
        "scores": ["ood"],
        "flag": {"rate": 0.02},
        "alert": {
            "flagged_share": 0.15,
            "min_flagged": 5,
            "min_rows": 1,
            "mean_percentile": 0.8,
        },
        "shard_rows": 1024,
    }
    (tmp_path / "job.json").write_text(json.dumps(job))
    topic = set()

    def command(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False).exit_code

    def night(day):
        new = numbers(NEW_ROWS * (day >= 20), day)
        topic.update(new)
        texts, at = sentences(ROWS, 100 + day) + new, f"2026-03-{day:02}T12:00:00Z"
        rows = ({"id": f"{day}-{n}", "text": text, "at": at} for n, text in enumerate(texts))
        write_rows(logs / f"{day:02}.jsonl", rows)
        status = command("run", tmp_path / "job.json")
        report = json.loads(Path(output, "report.json").read_text())
        assert report["datasets"]["logs"]["new"]["rows"] == len(texts)
        return status, report["drift"]["logs"]["since"], report

    assert [night(day)[:2] for day in range(1, 20)] == [(0, None)] * 19
    assert [night(day)[:2] for day in range(20, 25)] == [(3, "2026-03-20")] * 5

    assert command("rows", output, "--flagged", "-o", tmp_path / "rows.csv") == 0
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        exported = list(csv.DictReader(file))
    assert topic <= {row["text"] for row in exported} and all(row["nearest"] for row in exported)

    for group in json.loads(Path(output, "report.json").read_text())["groups"]["logs"]:
        assert command("accept", output, "--group", group["id"]) == 0
    for day in range(25, 31):
        status, since, report = night(day)
        assert (status, since, report["groups"]["logs"]) == (0, None, [])
    assert report["drift"]["logs"]["scores"]["ood"]["mean_percentile"] == pytest.approx(
        0.5, abs=0.05
    )
    assert len(report["timeline"]["logs"]) == 30
    assert 0.005 < report["datasets"]["logs"]["flagged_share"] < 0.045
