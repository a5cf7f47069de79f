"""By the rows' own times, the flagged share rose on some day and has stayed high."""

from dataclasses import replace

from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import Rows, all_rows, on_rows, since_figures
from raybatch.report.schema import Measurements
from raybatch.report.wording import counted, percent

GOES_ON = 0.1  # the new rows need no more than to bear the rise out, with a chance below this


def warning(report: Measurements, rows: Rows) -> Finding | None:
    day = report["drift"][rows.dataset]["since"]
    if not day or rows.domain == "out" or rows.p_value is None or rows.p_value >= GOES_ON:
        return None
    days = [one for one in report["timeline"].get(rows.dataset, ()) if one["day"] >= day]
    figures: dict[str, float] = {"count": sum(one["flagged"] for one in days)}
    sentence = f"The flagged share of {rows.dataset} has been high since {day}"
    if (onset := report["drift"][rows.dataset].get("onset")) and onset["day"] == day:
        figures |= since_figures(onset)
        sentence += f": {onset['flagged']:,} of {counted(onset['scored'], 'row')}"
        sentence += f" ({percent(figures['share_since'])})"
        if onset["scored_before"]:
            sentence += f", against {percent(figures['share_before'])} before"
        if figures["count"] < onset["flagged"]:
            sentence += f". The corpus still holds {figures['count']:,} of them"
    export = all_rows(report, rows.dataset).export(report, "rise", "--flagged", "--since", day)
    finding = rows.finding(CHECK.name, "warning", f"{sentence}.", export, **figures)
    return replace(finding, since=day)


CHECK = Check("rise", on_rows(warning=warning), can_alert=False)
