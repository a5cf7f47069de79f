"""More rows were too long for the model than the job's limit allows."""

from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import Rows, on_rows, share_of
from raybatch.report.schema import Measurements


def alert(report: Measurements, rows: Rows) -> Finding | None:
    if not rows.scored:
        return None
    export = rows.export(report, "truncated", "--slice", "truncated=true")
    clause = f"{rows.share_clause(rows.truncated, rows.scored)} were truncated"
    return rows.over_limit(
        report, CHECK.name, clause, export, **share_of(rows.truncated, rows.scored)
    )


CHECK = Check("truncated_share", on_rows(alert))
