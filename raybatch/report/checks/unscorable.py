"""No row of a dataset could be scored, as after a broken export."""

from collections.abc import Iterator

from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import all_rows, commonest_error
from raybatch.report.schema import Measurements


def find(report: Measurements, dataset: str) -> Iterator[Finding]:
    rows = all_rows(report, dataset)
    if rows.rows and not rows.scored:
        error = commonest_error(report, rows)
        sentence = f"No row of {dataset} could be scored. Most often: {error}."
        export = rows.export(report, "failed", "--failed")
        yield rows.finding(CHECK.name, "alert", sentence, export, rows=rows.rows, count=rows.rows)


CHECK = Check("unscorable", find, can_alert=False, fails_run=True)
