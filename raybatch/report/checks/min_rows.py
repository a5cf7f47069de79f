"""A dataset has fewer rows than the job's limit, no rows, or no new ones."""

from collections.abc import Iterator

from raybatch.report.checks.finding import Check, Finding, command
from raybatch.report.checks.rows import as_standard, watched_rows
from raybatch.report.schema import Measurements
from raybatch.report.wording import counted, run_moment


def find(report: Measurements, dataset: str) -> Iterator[Finding]:
    rows, limit = watched_rows(report, dataset), report["limits"].get(CHECK.name)
    outage, next_command = _outage(report, dataset), command(report, "status")
    over_new = report["limits"]["over"] == "new"
    arrived = 0 if over_new and report["arrivals"][dataset]["idle_since"] else rows.rows
    if limit and arrived < limit and not rows.domain:
        count = counted(arrived, "new row" if over_new else "row")
        sentence = f"{dataset} has {count}, below the limit of {limit:,}."
        if over_new and outage:
            sentence = f"{outage}, and the limit is {limit:,}."
        figures = {"rows": arrived, "limit": limit} | ({"new_rows": arrived} if over_new else {})
        yield Finding(CHECK.name, dataset, "alert", sentence, figures, next_command)
        if over_new or not rows.rows:
            return
    if not report["datasets"][dataset]["rows"]:
        sentence = f"{dataset} has no rows."
        empty = Finding(CHECK.name, dataset, "warning", sentence, {"rows": 0}, next_command)
        yield as_standard(report, empty)
    elif outage:
        figures = {"rows": 0, "new_rows": 0}
        idle = Finding(CHECK.name, dataset, "warning", f"{outage}.", figures, next_command)
        yield as_standard(report, idle) if report["arrivals"][dataset]["overdue"] else idle


def _outage(report: Measurements, dataset: str) -> str | None:
    """A clause, if nothing has been added to a dataset that has rows and no domain."""
    arrivals, figures = report["arrivals"][dataset], report["datasets"][dataset]
    if figures["domain"] or not figures["rows"]:
        return None
    if arrivals["idle_since"]:
        since = run_moment(arrivals["idle_since"], arrivals.get("idle_date"))
        return f"No new rows have arrived in {dataset} since {since}"
    if arrivals["since"] and not figures["new"]["rows"]:
        return f"{dataset} has no new rows: the last run had all that it holds"
    return None


CHECK = Check("min_rows", find)
