"""Whether there is too little evidence for an all-clear, and how many rows would be enough."""

import math
from bisect import bisect_left

from raybatch.report.checks.rows import Rows, is_surprising, least_excess
from raybatch.report.schema import Measurements
from raybatch.report.stats.drift import flagged_p_value
from raybatch.report.wording import counted, percent, rate

BAD_NIGHT = 0.05  # an all-clear means that so large a share of unfamiliar rows would have shown
MOST_ROWS = 10**7


def doubt(report: Measurements, rows: Rows) -> str | None:
    """A sentence on what these rows leave open, if no check has found anything in them."""
    flag, distinct = report["flag"], rows.distinct
    normal = rate(flag["rate"])
    bad = max(flag["rate"] + BAD_NIGHT * (1 - flag["rate"]), least_excess(flag))
    if rows.flagged and rows.flagged_share >= least_excess(flag):
        high = f"That is high for a false-alarm rate of {normal}"
        if rows.flagged < (least := report["limits"]["min_flagged"]):
            return f"That is too few to alert on, as `alert.min_flagged` is {least:,}."
        if (share := distinct["flagged"] / max(1, distinct["texts"])) < least_excess(flag):
            return f"{high}, but they are copies of {counted(max(1, distinct['flagged']), 'text')}."
        return f"{high}, but it may be chance. {_needed(report, rows, min(share, bad))}"
    # A row that is familiar by rule is not among the distinct texts, but it is no unfamiliar one.
    texts = distinct["texts"] + rows.scored - rows.compared_rows
    if _would_show(report, bad, texts, flag["calibration_rows"]):
        return None
    return (
        f"That is too little evidence to tell {normal} from {percent(bad)}. "
        f"{_needed(report, rows, bad)}"
    )


def _would_show(report: Measurements, share: float, texts: int, calibration_rows: int) -> bool:
    flagged = math.floor(share * texts + 1e-9)
    p_value = flagged_p_value(flagged, texts, calibration_rows, report["flag"]["rate"])
    return is_surprising(report, p_value)


def _needed(report: Measurements, rows: Rows, share: float) -> str:
    """The smaller side is raised until a night with this flagged share would show."""
    texts, calibration_rows = rows.distinct["texts"], report["flag"]["calibration_rows"]

    def is_enough(count: int) -> bool:
        return _would_show(report, share, max(texts, count), max(calibration_rows, count))

    sizes = sorted({int(float(f"{1.1**n:.2g}")) for n in range(int(math.log(MOST_ROWS, 1.1)))})
    sizes = sizes[bisect_left(sizes, min(texts, calibration_rows) + 1) :]
    count = next(filter(is_enough, sizes), MOST_ROWS)
    noun = f"{'distinct ' * (texts < rows.scored)}{rows.new}row"
    sides = [(noun, texts), ("calibration row", calibration_rows)]
    lacking = [counted(count, noun) for noun, present in sides if present < count]
    return f"It would take about {' and '.join(lacking)} to tell."
