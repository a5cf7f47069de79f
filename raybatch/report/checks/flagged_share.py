"""More rows are flagged than the job's limit allows, or than is normal."""

from dataclasses import replace

from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import (
    Rows,
    is_surprising,
    least_excess,
    on_rows,
    share_of,
    since_figures,
)
from raybatch.report.schema import Measurements
from raybatch.report.stats.drift import flagged_p_value
from raybatch.report.wording import counted, rate, since_clause, with_late

# Copies of one odd text are no evidence of drift, but so many of them are a fault in themselves.
NOTABLE_FLOOD, GRAVE_FLOOD = 0.1, 0.5  # as shares of the rows


def alert(report: Measurements, rows: Rows) -> Finding | None:
    if not _has_enough_flags(report, rows):
        return None
    clause, export = f"{rows.flagged_clause()} as unfamiliar", _export(report, rows)
    finding = rows.over_limit(report, CHECK.name, clause, export, **_figures(report, rows))
    return finding and _dated(report, rows, finding)


def standard(report: Measurements, rows: Rows) -> Finding | None:
    is_drift = is_surprising(report, rows.p_value)
    return _excess(report, rows) if is_drift or _is_flood(report, rows, GRAVE_FLOOD) else None


def warning(report: Measurements, rows: Rows) -> Finding | None:
    return _excess(report, rows) if _is_flood(report, rows, NOTABLE_FLOOD) else None


def _excess(report: Measurements, rows: Rows) -> Finding | None:
    normal, is_slight = (
        rate(report["flag"]["rate"]),
        rows.flagged_share < least_excess(report["flag"]),
    )
    if rows.domain == "out" or not _has_enough_flags(report, rows) or is_slight:
        return None
    sentence = f"{rows.flagged_clause()} as unfamiliar, where up to {normal} is normal."
    if rows.distinct["copies"] >= 2 and not is_surprising(report, rows.p_value):
        sentence += f" They are copies of {counted(max(1, rows.distinct['flagged']), 'text')}."
    export, figures = _export(report, rows), _figures(report, rows)
    return _dated(report, rows, rows.finding(CHECK.name, "warning", sentence, export, **figures))


def _export(report: Measurements, rows: Rows) -> str:
    return rows.export(report, "flagged", "--flagged")


def _figures(report: Measurements, rows: Rows) -> dict[str, float]:
    chance = {} if rows.p_value is None else {"p_value": rows.p_value}
    return share_of(rows.flagged or 0, rows.scored) | {"rate": report["flag"]["rate"]} | chance


def _dated(report: Measurements, rows: Rows, finding: Finding) -> Finding:
    """With `time`, the check `rise` says since when."""
    drift = report["drift"][rows.dataset]
    finding = replace(finding, sentence=with_late(finding.sentence, drift.get("late")))
    if not (onset := drift.get("onset")):
        return finding
    since = f" The share has been high {since_clause(onset)}." * (onset["basis"] == "nights")
    figures = {**finding.figures, **since_figures(onset)}
    return replace(finding, sentence=finding.sentence + since, figures=figures, since=onset["day"])


def _has_enough_flags(report: Measurements, rows: Rows) -> bool:
    return (rows.flagged or 0) >= max(1, report["limits"]["min_flagged"])


def _is_flood(report: Measurements, rows: Rows, least_share: float) -> bool:
    if not rows.flagged or rows.flagged_share < least_share:
        return False
    calibration = report["flag"]["calibration_rows"], report["flag"]["rate"]
    return is_surprising(report, flagged_p_value(rows.flagged, rows.scored, *calibration))


CHECK = Check("flagged_share", on_rows(alert, standard, warning))
