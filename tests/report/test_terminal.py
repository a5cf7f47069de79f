"""What a run leaves on the screen of a real terminal, and in a log."""

import logging
import os
import pty
import re
import shlex
import sys
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pytest

from raybatch import progress
from raybatch.cli.log import for_stderr
from raybatch.report.render import export
from raybatch.report.render.terminal import print_report
from tests.report.synthetic import Folder, Made

NIGHTS = {
    "all clear": {"traffic": Made(900, new=300)},
    "first run": {"traffic": Made(300, strange=30, failed=20)},
    "outage": {"traffic": Made(300, strange=30, new=0)},
    "bad night": {f"queue{n}": Made(600, shift=2, strange=100, new=300) for n in range(4)},
    "many datasets": {f"queue{n}": Made(200, strange=5 * n, new=100) for n in range(9)},
    "comparison": {"news": Made(100, "in"), "a": Made(100, "out", 3), "b": Made(100, "out", 1)},
}
NOTES = [
    f"Note {n} is long, and ends in `raybatch accept --list` as some others do." for n in range(9)
]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return {
        name: Folder(tmp_path_factory.mktemp("out"), datasets, 3, alert={}).report()
        for name, datasets in NIGHTS.items()
    }


@pytest.fixture
def on_terminal(monkeypatch):
    """Calls a function on a terminal of 24 lines by 80 columns, and gives the lines that stay."""
    for name, value in {"COLUMNS": "80", "LINES": "24", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)

    def read(source):
        written = b""
        with suppress(OSError):  # once the other end is closed
            while chunk := os.read(source, 4096):
                written += chunk
        return re.sub(r"\x1b\[[\d;]*m", "", written.decode())

    def call(function, *arguments):
        source, sink = pty.openpty()
        termios.tcsetwinsize(sink, (24, 80))
        with ThreadPoolExecutor() as pool, os.fdopen(source, "rb"):
            reading = pool.submit(read, source)
            with os.fdopen(sink, "w") as file, patch.multiple(sys, stdout=file, stderr=file):
                function(*arguments)
            call.written = reading.result()
        lines = []
        for line in call.written.split("\r\n"):
            lines.append("")
            for overwriting in line.split("\r"):
                lines[-1] = overwriting + lines[-1][len(overwriting) :]
        return "\n".join(map(str.rstrip, lines)).splitlines()

    return call


def height(lines):
    return sum(max(1, -(-len(line) // 80)) for line in lines)


def with_notes(report, sentences):
    note = {"check": "note", "dataset": None, "severity": "note", "next_command": None}
    return report | {"findings": report["findings"] + [note | {"sentence": s} for s in sentences]}


@pytest.mark.parametrize("night", NIGHTS)
@pytest.mark.parametrize("notes", [0, 9])
def test_the_verdict_a_whole_command_and_the_way_to_the_rest_fit_one_screen(
    reports, on_terminal, night, notes
):
    report = with_notes(reports[night], NOTES[:notes])
    lines = on_terminal(print_report, report, "out")
    words = " ".join(" ".join(lines).split())
    assert height(lines) < 24 or (night, notes) == ("comparison", 9)
    assert report["verdict"]["sentence"] in words and words.endswith("is in out/report.html")
    commands = [line.strip() for line in lines if line.startswith("  raybatch ")]
    named = [finding["next_command"] for finding in report["findings"] if finding["next_command"]]
    assert commands and (not named or (commands[0] == named[0] and set(commands) <= set(named)))
    assert all(
        len(line) <= 80 and line.count("`") != 1 for line in lines if line.strip() not in commands
    )
    untold = [finding for finding in report["findings"] if finding["sentence"] not in words]
    assert len(untold) == sum(map(int, re.findall(r"(\d+) more (?:finding|note)", words)))
    assert all(note in words for note in NOTES[: min(notes, 2)])
    assert not re.search("TPR1|PRR|ECE|FPR|AUPR|pctl", words)


def test_warnings_that_are_on_the_screen_stay_there(reports, on_terminal):
    lines = on_terminal(print_report, reports["bad night"], "out", ["Warning: " + "slow " * 40])
    assert height(lines) < 24 - 3


def test_remarks_on_the_fit_and_notes_that_were_logged_take_no_findings_room(reports, on_terminal):
    report = reports["bad night"]
    remarks = [f"{report['scores'][0]}: The fit rows are few.", "A file was passed over."]
    plain, noted = (
        on_terminal(print_report, with_notes(report, notes), "out", [f"Warning: {remarks[1]}"])
        for notes in ([], remarks)
    )
    assert [line for line in noted if "ALERT" in line] == [x for x in plain if "ALERT" in x]
    assert not any(remarks[1] in line for line in noted)


def test_a_terminal_names_the_folder_from_here_and_a_log_in_full(
    reports, on_terminal, monkeypatch, capsys
):
    folder = Path((report := reports["bad night"])["output"])
    monkeypatch.chdir(folder.parent)
    lines = on_terminal(print_report, report, str(folder))
    commands = [shlex.split(line) for line in lines if line.startswith("  raybatch ")]
    assert {words[2] for words in commands} == {folder.name}
    assert lines[-1].endswith(f" {folder.name}/report.html")
    print_report(report, str(folder))
    assert report["findings"][0]["next_command"] in capsys.readouterr().out


def test_no_line_of_a_row_or_of_a_warning_ends_within_a_word(on_terminal):
    row = {f"figure{n}": f"value {n}" for n in range(9)} | {"text": "seventeen " * 30}
    [shown] = export.readable([pa.Table.from_pylist([row | {"flagged": True}])], row, 80)
    lines = on_terminal(lambda: print(shown + for_stderr(row["text"])))
    assert max(map(len, lines)) <= 80 and " ".join(lines).split().count("seventeen") == 60
    assert all(any(f"figure{n} value {n}" in line for line in lines) for n in range(9))


def test_a_log_has_a_line_for_each_alert(reports, capsys):
    print_report(report := reports["bad night"], "out")
    lines = capsys.readouterr().out.splitlines()
    alerts = [f["sentence"] for f in report["findings"] if f["severity"] == "alert"]
    assert len(alerts) >= 4
    assert all(any(line.startswith(f"ALERT: {alert}") for line in lines) for alert in alerts)


def test_no_old_row_is_shown_on_a_night_that_brought_none(reports, capsys):
    print_report(reports["first run"], "out")
    assert "Row 2" in capsys.readouterr().out
    print_report(reports["outage"], "out")
    assert "Row 2" not in capsys.readouterr().out


def test_a_comparison_of_many_scores_fits_a_screen_and_a_log_gets_more(
    tmp_path, on_terminal, capsys
):
    datasets = {"news": Made(40, "in")}
    datasets |= {f"shift{n}": Made(40, "out", n) for n in range(4)}
    report = Folder(tmp_path, datasets, 24, report={"examples": 0}).report()
    lines = on_terminal(print_report, report, "out")
    flagging = [row for row in report["detection"] if row["score"] == report["flag"]["score"]]
    [shown] = [line for line in lines if line.startswith(f"{report['flag']['score']}  ")]
    assert shown.replace("*", "").split()[1:5] == [f"{row['auroc']:.3f}" for row in flagging]
    assert "These are 10 of 24 scores; the report has them all." in lines
    assert height(lines) < 24 and report["verdict"]["sentence"] in " ".join(lines)
    print_report(report, "out")
    logged = capsys.readouterr().out
    assert all(f"{row['auroc']:.3f} ± {row['auroc_std']:.3f}" in logged for row in flagging)


def test_tables_give_way_to_the_findings_on_a_terminal_but_not_in_a_log(
    tmp_path, on_terminal, capsys
):
    datasets = {"news": Made(40, "in", references=True), "shift": Made(40, "out", 2)}
    datasets |= {f"queue{n}": Made(100, strange=30, references=True) for n in range(2)}
    report = Folder(tmp_path, datasets, 3, report={"examples": 0}).report()
    actor = {"members": [0, 1], "host": "h", "node": "n", "device": "cpu", "gpu": None}
    report["cluster"] = {"gangs": [{"backend": "gloo", "actors": [actor]}]}
    report["cluster"]["agreement"] = {"difference": 0, "tolerance": 0.1}
    for row in report["detection"]:
        row["repeats"] = {"seeds": [0, 1], "mean": 0.5, "std": 0.1, "tpr1": [0.1, 0.2]}
    lines = on_terminal(print_report, report, "out")
    words = " ".join(lines)
    assert height(lines) < 24 and "members agree" in words
    assert all(f"rows of queue{n}" in words for n in range(2))
    print_report(report, "out")
    logged = capsys.readouterr().out
    assert all(title in logged for title in ("AUROC against", "2 seeds", "set aside", "gloo"))


def test_users_texts_and_names_are_only_text(tmp_path, capsys):
    texts = {
        "[bold red]x[/] \x1b]0;title\x07": r"[bold red]x[/] \x1b]0;title\x07",
        "שלום \u202eexe.txt\r\nALERT: no": r"שלום \u202eexe.txt ALERT: no",
    }
    names = ["[red]\x1b[2J", "\u202eabc"]
    datasets = {name: Made(1, strange=1, text=t) for name, t in zip(names, texts, strict=True)}
    print_report(Folder(tmp_path, datasets).report(), "out")
    printed = capsys.readouterr().out
    assert all(seen in printed for seen in (*texts.values(), r"[red]\x1b[2J"))
    assert not re.search("[\x07\x1b\r\u202e]", printed)


def test_a_progress_bar_vanishes_when_it_is_done(on_terminal, monkeypatch):
    def work():
        with progress.progress("Scoring", 10) as advance:
            advance(10)
        print("Next")

    monkeypatch.setattr(progress, "BAR_AFTER_S", 0)
    assert on_terminal(work) == ["Next"] and "Scoring" in on_terminal.written


def test_a_log_gets_one_line_for_a_short_step_and_few_for_a_long_one(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "raybatch")
    for seconds, counts in ((5, [1]), (36_000, range(40, 100))):
        caplog.clear()
        monkeypatch.setattr(time, "monotonic", iter(range(seconds + 1)).__next__)
        with progress.progress("Scoring", seconds) as advance:
            for done in range(seconds):
                advance(done + 1)
        monkeypatch.undo()
        assert len(caplog.messages) in counts
    assert caplog.messages[-1] == "Scoring: 36,000/36,000 rows in 10:00:00"
