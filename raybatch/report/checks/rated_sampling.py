"""The ratings are no random sample of a dataset, so it has no share of wrong answers."""

from collections.abc import Iterator

from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import all_rows
from raybatch.report.schema import Measurements, Severity


def find(report: Measurements, dataset: str) -> Iterator[Finding]:
    figures = report["datasets"][dataset]
    if "no_estimate" not in figures:
        return
    next_command = all_rows(report, dataset).sampling(report)
    prediction = report["error_prediction"]
    evidence = {"rated_rows": prediction["rated_rows"]} if prediction else {}
    if figures["no_estimate"] == "feedback":
        sentence = (
            f"The ratings are feedback, so p_error ranks the answers of {dataset} but does not say "
            "how many are wrong."
        )
        yield Finding(CHECK.name, dataset, "note", sentence, evidence, next_command)
    else:
        sentence = (
            f"No share of wrong answers is given for {dataset}, because its rows differ from the "
            "rated rows: either those are no random sample, or the answers have changed. Rate "
            "the rows that `raybatch sample` chooses, and set `rated.sampling: random`. If people "
            "chose which rows to rate, as with thumbs, set `rated.sampling: feedback`."
        )
        severity: Severity = "note" if figures["domain"] else "warning"
        yield Finding(CHECK.name, dataset, severity, sentence, evidence, next_command)


CHECK = Check("rated_sampling", find, can_alert=False)
