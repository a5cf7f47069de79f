"""Checks: functions from the statistics of a run and the limits of its job to findings.

To add one, write a file in this folder that defines `CHECK`, and name the file in `CHECKS`.
"""

from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module
from typing import cast, get_args

from raybatch.detector.fitted import COMMON
from raybatch.errors import ALERT_FIRED, RunError
from raybatch.report import schema
from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.verdict import verdict

# Findings that are equal in severity and about the same rows come in this order.
CHECKS: list[Check] = [
    import_module(f"{__name__}.{file}").CHECK
    for file in (
        "unscorable",
        "min_rows",
        "flagged_share",
        "mean_percentile",
        "group_share",
        "slices",
        "failed_share",
        "missing_scores",
        "truncated_share",
        "expected_wrong",
        "rise",
        "outside_rated",
        "rated_sampling",
        "class_mix",
    )
]
_NOTE = "note"  # the `check` of a sentence that the run itself put in `notes`


def judge(report: schema.Measurements) -> schema.Judgement:
    """Run every check, and draw the alerts, the notes and the verdict from the findings.

    It reads nothing but `report`, which may have been judged before.
    """
    findings = _run_checks(report)
    findings += _notes_of_run(report, findings)
    return {
        "verdict": verdict(report, findings),
        "findings": list(map(_as_json, findings)),
        "alerts": [
            _as_alert(finding)
            for finding in findings
            if finding.severity == "alert" and not _fails_run(finding.check)
        ],
        "notes": [finding.sentence for finding in findings if finding.severity == "note"],
    }


def failure(report: schema.Judgement) -> str | None:
    """The sentence of the finding that makes the run a failure, if there is one."""
    return next((f["sentence"] for f in report["findings"] if _fails_run(f["check"])), None)


def exit_status(report: schema.Judgement) -> int:
    """1 if a finding fails the run, 3 if an alert fired, and otherwise 0."""
    if failure(report):
        return RunError.exit_status
    return ALERT_FIRED if report["alerts"] else 0


def is_of_the_fit(report: schema.Measurements, note: schema.Finding) -> bool:
    """Whether the note is about how a score was fitted, and so the same every night."""
    return note["sentence"].startswith(tuple(f"{name}: " for name in (*report["scores"], COMMON)))


def _run_checks(report: schema.Measurements) -> list[Finding]:
    """The most severe first, and the job's own limits before the standard checks.

    Then come the datasets with no domain, the worst affected first, and in each its new rows.
    """
    ranked: list[tuple[tuple[bool, float], Finding]] = []
    for dataset, figures in report["datasets"].items():
        of_dataset = [finding for check in CHECKS for finding in check.find(report, dataset)]
        if any(_fails_run(finding.check) for finding in of_dataset):  # warnings add nothing to it
            of_dataset = [finding for finding in of_dataset if finding.severity != "warning"]
        for finding in sorted(of_dataset, key=lambda f: "new_rows" not in f.figures):
            as_severe = (f for f in of_dataset if f.severity == finding.severity)
            worst = max(_affected_share(report, dataset, f) for f in as_severe)
            ranked.append(((figures["domain"] is not None, -worst), finding))
    findings = [finding for _, finding in sorted(ranked, key=lambda pair: pair[0])]
    findings.sort(key=lambda f: (not _fails_run(f.check), "limit" not in f.figures))
    return sorted(findings, key=lambda finding: -get_args(schema.Severity).index(finding.severity))


def _affected_share(report: schema.Measurements, dataset: str, finding: Finding) -> float:
    """Of the dataset's rows, or of its new ones. It is 1 if rows are missing that were due."""
    figures, rows = finding.figures, report["datasets"][dataset]["rows"]
    if finding.check == "min_rows":
        return float("limit" in figures or not rows or report["arrivals"][dataset]["overdue"])
    return figures["count"] / figures.get("new_rows", rows) if "of" in figures else 0


def _notes_of_run(report: schema.Measurements, findings: list[Finding]) -> Iterator[Finding]:
    # Once a report has been judged, its `notes` hold the checks' notes too.
    earlier = cast(schema.Judgement, report).get("findings", [])
    of_checks = {finding["sentence"] for finding in earlier if finding["check"] != _NOTE}
    of_checks |= {finding.sentence for finding in findings}
    return (Finding(_NOTE, None, "note", s) for s in report["notes"] if s not in of_checks)


def _fails_run(name: str) -> bool:
    return any(check.fails_run for check in CHECKS if check.name == name)


def _as_json(finding: Finding) -> schema.Finding:
    optional = schema.Finding.__optional_keys__
    fields = {name: v for name, v in asdict(finding).items() if v or name not in optional}
    return cast(schema.Finding, fields)


def _as_alert(finding: Finding) -> schema.Alert:
    figures = finding.figures
    alert: schema.Alert = {
        "dataset": finding.dataset or "",
        "kind": finding.check,
        "share": figures.get("share"),
        "limit": figures.get("limit"),
    }
    if "share" not in figures and "rows" in figures:
        alert["rows"] = int(figures["rows"])
    return alert
