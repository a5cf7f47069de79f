"""Rows have some scores and lack others, or the model gave what their log lacks."""

from collections.abc import Iterator

from raybatch.report.checks.failed_share import GRAVE_ROWS, GRAVE_SHARE, NOTABLE_SHARE
from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import Rows, latest_rows, on_rows, share_of
from raybatch.report.schema import Measurements, MissingScores, Severity
from raybatch.report.wording import listed


def standard(report: Measurements, rows: Rows) -> Finding | None:
    """Rows that lack the score which a limit rests on are as unwatched as rows that failed."""
    watched = [report["flag"]["score"]] * (report["flag"]["threshold"] is not None)
    watched += ["p_error"] * ("expected_wrong" in report["limits"])
    lacking = max((_missing(report, rows)["scores"].get(name, 0) for name in watched), default=0)
    return warning(report, rows) if lacking >= max(GRAVE_SHARE * rows.rows, GRAVE_ROWS) else None


def warning(report: Measurements, rows: Rows) -> Finding | None:
    missing = _missing(report, rows)
    if not (count := missing["rows"]):
        return None
    sentence = (
        f"{rows.share_clause(count, rows.rows)} {'lacks' if count == 1 else 'lack'} "
        f"{listed(list(missing['scores']) or ['a result that no score needs'])}. "
        f"Most often: {next(iter(missing['reasons']))}."
    )
    severity: Severity = "warning" if count >= NOTABLE_SHARE * rows.rows else "note"
    # Rows that have no reason sort last.
    export = rows.export(report, "missing", "--sort", "missing_reason", "--top", str(count))
    return rows.finding(CHECK.name, severity, sentence, export, **share_of(count, rows.rows))


def find(report: Measurements, dataset: str) -> Iterator[Finding]:
    yield from on_rows(standard=standard, warning=warning)(report, dataset)
    rows = latest_rows(report, dataset)
    if filled := _missing(report, rows)["filled"]:
        sentence = (
            f"The log has no log-probabilities for {rows.share_clause(filled, rows.rows)}, so the "
            "model gave them. The column `logprobs_source` marks those rows."
        )
        # No row at all may also mean a mistyped `logprobs` key.
        severity: Severity = "warning" if filled == rows.scored else "note"
        export = rows.export(report, "filled", "--slice", "logprobs_source=model")
        figures = {"filled": filled, "count": filled, "of": rows.rows}
        yield Finding(CHECK.name, dataset, severity, sentence, figures, export)


def _missing(report: Measurements, rows: Rows) -> MissingScores:
    figures = report["arrivals"][rows.dataset] if rows.new else report["datasets"][rows.dataset]
    return figures.get("missing") or {"rows": 0, "scores": {}, "reasons": {}, "filled": 0}


CHECK = Check("missing_scores", find)
