"""More rows could not be scored than the job's limit allows, or a noticeable share of them."""

from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import Rows, commonest_error, on_rows, share_of
from raybatch.report.schema import Measurements

# Most logs hold a few failed requests, so those get a warning and the standard check asks for more.
NOTABLE_SHARE, GRAVE_SHARE = 0.01, 0.05
GRAVE_ROWS = 3


def alert(report: Measurements, rows: Rows) -> Finding | None:
    export, figures = rows.export(report, "failed", "--failed"), share_of(rows.failed, rows.rows)
    return rows.over_limit(report, CHECK.name, _clause(rows), export, **figures)


def standard(report: Measurements, rows: Rows) -> Finding | None:
    is_grave = rows.failed >= max(GRAVE_SHARE * rows.rows, min(GRAVE_ROWS, rows.rows / 2))
    return warning(report, rows) if is_grave else None


def warning(report: Measurements, rows: Rows) -> Finding | None:
    if rows.failed < NOTABLE_SHARE * rows.rows:
        return None
    sentence = f"{_clause(rows)}. Most often: {commonest_error(report, rows)}."
    export, figures = rows.export(report, "failed", "--failed"), share_of(rows.failed, rows.rows)
    return rows.finding(CHECK.name, "warning", sentence, export, **figures)


def _clause(rows: Rows) -> str:
    return f"{rows.share_clause(rows.failed, rows.rows)} could not be scored"


CHECK = Check("failed_share", on_rows(alert, standard, warning))
