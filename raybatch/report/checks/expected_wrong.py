"""More answers are probably wrong than the job's limit allows, or the ratings cannot tell."""

from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import Rows, all_rows, on_rows
from raybatch.report.schema import Measurements
from raybatch.report.wording import rate


def alert(report: Measurements, rows: Rows) -> Finding | None:
    limit = report["limits"].get(CHECK.name)
    if limit is not None and rows.scored and "no_estimate" in report["datasets"][rows.dataset]:
        sentence = (
            f"The limit of {rate(limit)} on wrong answers cannot be checked, because the rated "
            f"rows do not look like a random sample of {rows.dataset}."
        )
        return rows.finding(
            CHECK.name,
            "alert",
            sentence,
            all_rows(report, rows.dataset).sampling(report),
            limit=limit,
        )
    if not (wrong := rows.expected_wrong):
        return None
    answers = wrong.get("rows", rows.scored)
    count = max(1, round(wrong["share"] * answers))  # which are taken to be the most doubtful
    export = rows.export(report, "review", "--sort", "p_error", "--top", str(count))
    figures = {"count": count, "of": answers, "share": wrong["share"]}
    figures |= {"low": wrong["low"], "high": wrong["high"]}
    return rows.over_limit(report, CHECK.name, rows.wrong_clause(), export, **figures)


CHECK = Check("expected_wrong", on_rows(alert))
