"""The scores of all rows have shifted, which the share of flags may miss."""

from raybatch.report.checks import flagged_share
from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import LEAST_SHIFT, Rows, is_surprising, on_rows
from raybatch.report.schema import Measurements
from raybatch.report.wording import percentile
from raybatch.scores import SCORES


def alert(report: Measurements, rows: Rows) -> Finding | None:
    limit, score = report["limits"].get(CHECK.name), report["flag"]["score"]
    if limit is None or rows.compared_rows < max(1, report["limits"]["min_flagged"]):
        return None
    if (mean := rows.shifts[score]["mean_percentile"]) <= limit:
        return None
    sentence = f"{_drifted(rows, score)}, above the limit of {100 * limit:g}."
    export = rows.export(report, "drifted")
    return rows.finding(
        CHECK.name, "alert", sentence, export, count=rows.rows, share=mean, limit=limit
    )


def warning(report: Measurements, rows: Rows) -> Finding | None:
    if rows.domain == "out" or flagged_share.standard(report, rows):  # the flags already show it
        return None
    shifted = {
        score: shift
        for score, shift in rows.shifts.items()
        if shift["ks"] >= LEAST_SHIFT
        and _can_be_drift(score, shift["mean_percentile"], report["flag"]["score"])
        and is_surprising(report, shift["ks_p_value"] * len(rows.shifts))
    }
    if not shifted:
        return None
    score = max(shifted, key=lambda name: (name == report["flag"]["score"], shifted[name]["ks"]))
    sentence, mean = f"{_drifted(rows, score)}.", shifted[score]["mean_percentile"]
    order = [] if score == report["flag"]["score"] else ["--sort", score]
    figures = {"count": rows.rows, "share": mean, "ks": shifted[score]["ks"]}
    export = rows.export(report, "drifted", *order)
    return rows.finding(CHECK.name, "warning", sentence, export, **figures)


def _can_be_drift(name: str, mean_percentile: float, flag_score: str) -> bool:
    score = SCORES[name]
    if score.of_answer:
        return True
    # The classifier may then have been trained on the calibration rows, which shifts its scores.
    if SCORES[flag_score].ignores_classifier and not score.ignores_classifier:
        return False
    # Rows that repeat the fit rows are more familiar than any calibration row, and no drift.
    return mean_percentile > 0.5 or not (score.fit or score.made_from)


def _drifted(rows: Rows, score: str) -> str:
    mean, opening = rows.shifts[score]["mean_percentile"], f"{rows.dataset} has drifted"
    if abs(mean - 0.5) < 0.05:
        unlike = "are spread unlike the calibration rows'"
        return f"{opening}: the {score} scores of its {rows.new}rows {unlike}"
    return (
        f"{opening}: by {score} its {rows.new}rows are {'less' if mean > 0.5 else 'more'} familiar "
        f"than the calibration rows, at percentile {percentile(mean)} on average instead of 50"
    )


CHECK = Check("mean_percentile", on_rows(alert, warning=warning))
