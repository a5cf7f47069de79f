"""A value of a `by` column has more flags than the rate explains, or than the other values."""

from collections.abc import Iterator
from dataclasses import replace

from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import Rows, bad_slices, judged_rows, share_of, since_figures
from raybatch.report.schema import Measurements, Slice
from raybatch.report.stats.slice_values import slice_option
from raybatch.report.wording import counted, percent, rate, since_clause, with_late
from raybatch.text import shortened

MOST_FINDINGS = 5  # of a dataset


def find(report: Measurements, dataset: str) -> Iterator[Finding]:
    """If some column has a slice that stands out, the other columns' slices only share its rows."""
    rows = judged_rows(report, dataset)
    bad = bad_slices(rows)
    if telling := {one["column"] for one in bad if one["stands_out"]}:
        bad = [one for one in bad if one["column"] in telling]
    findings = [_finding(report, rows, one) for one in bad[:MOST_FINDINGS]]
    if others := len(bad) - len(findings):
        last = findings.pop()
        more = f"{others:,} more {'slice is' if others == 1 else 'slices are'} high too."
        findings.append(replace(last, sentence=f"{last.sentence} {more}"))
    yield from findings


def _finding(report: Measurements, rows: Rows, one: Slice) -> Finding:
    column, value, normal = one["column"], one["value"], report["flag"]["rate"]
    figures = share_of(one["flagged"], one["scored"])
    figures |= {"rate": normal, "p_value": one["rate_p_value"]}
    if others := rows.scored - one["scored"]:
        figures["others_share"] = ((rows.flagged or 0) - one["flagged"]) / others
    where = f"{column} is {'missing' if value is None else shortened(repr(value), 60)}"
    noun = f"{rows.new}row"
    counts = f"{one['flagged']:,} of {counted(one['scored'], noun)} ({percent(figures['share'])})"
    if one["stands_out"]:
        elsewhere = f"against {percent(figures['others_share'])} elsewhere"
        sentence = f"The flags of {rows.dataset} gather where {where}: {counts}, {elsewhere}"
    else:
        sentence = (
            f"{rows.dataset} is above the flag rate of {rate(normal)} where {where}: {counts}"
        )
    sentence = with_late(f"{sentence}.", one.get("late"))
    if onset := one.get("onset"):
        sentence += f" It has been high {since_clause(onset)}."
        figures |= since_figures(onset)
    export = rows.export(report, "slice", "--flagged", "--slice", slice_option(column, value))
    finding = rows.finding(CHECK.name, "warning", sentence, export, **figures)
    since = onset["day"] if onset else None
    return replace(finding, slice={"column": column, "value": value}, since=since)


CHECK = Check("slices", find, can_alert=False)
