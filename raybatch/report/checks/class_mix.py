"""A classifier's predictions are spread over its classes otherwise than they usually are."""

from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import LEAST_SHIFT, Rows, is_surprising, on_rows
from raybatch.report.schema import Measurements
from raybatch.report.stats.comparison import telling_classes
from raybatch.report.stats.slice_values import slice_option
from raybatch.report.wording import percent
from raybatch.text import shortened


def warning(report: Measurements, rows: Rows) -> Finding | None:
    if not (mix := rows.classes) or rows.domain == "out":
        return None
    if (distance := mix["distance"] or 0) < LEAST_SHIFT or not is_surprising(
        report, mix["p_value"]
    ):
        return None
    moved = telling_classes(mix)[0]
    sentence = (
        f"The mix of predicted classes in {rows.dataset} has drifted. "
        f"{shortened(moved['name'], 40)} moved most: it has {percent(moved['share'])} of the "
        f"{rows.new}rows, against {percent(moved['expected'] or 0)} usually."
    )
    export = rows.export(report, "class", "--slice", slice_option("prediction", moved["name"]))
    figures = {"count": moved["rows"], "share": moved["share"], "expected": moved["expected"] or 0}
    return rows.finding(CHECK.name, "warning", sentence, export, **figures, distance=distance)


CHECK = Check("class_mix", on_rows(warning=warning), can_alert=False)
