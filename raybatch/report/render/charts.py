"""The page's charts, as inline SVG.

Only numbers and our own words go into them; titles, legends and colours are the page's. No two
things differ by colour alone. matplotlib was measurably slower: half a second to import, and
40 ms a chart where this takes under 1 ms.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from itertools import groupby
from typing import NamedTuple

import jinja2
import numpy as np
from numpy.typing import ArrayLike

from raybatch.report.schema import Day, Distribution, ErrorPrediction, Quality, RocCurve
from raybatch.report.wording import percent, rate

BLUE, VERMILION, GREEN, PURPLE, INK, GREY, WASH, PAPER, RISE = (
    f"var(--{name})"
    for name in ("blue", "vermilion", "green", "purple", "ink", "grey", "wash", "paper", "rise")
)
FEW_ROWS = 10  # a share of fewer has a hollow dot
MOST_DOTS = 62
DAY = 86_400


@dataclass(frozen=True)
class Stroke:
    colour: str
    dashes: tuple[float, ...] = ()  # in widths of the line
    width: float = 1.4


STROKES = (
    Stroke(BLUE, width=2.4),  # the wider, so that it shows where a broken line lies on it
    Stroke(VERMILION, (4, 1.5)),
    Stroke(GREEN, (1, 1.2)),
    Stroke(INK, (5, 1.5, 1, 1.5)),
    Stroke(PURPLE, (9, 2)),
    Stroke(VERMILION, (1, 3), 2),
    Stroke(GREEN, (5, 1.5, 1, 1.5, 1, 1.5)),
    Stroke(INK, (2.5, 3.5)),
)
_LIMIT, _BASELINE = Stroke(VERMILION, (4, 2), 1.3), Stroke(GREY, width=0.8)
_CHANGE = Stroke(GREEN, width=2)


class Run(NamedTuple):
    date: str  # that it was for
    ended: str
    flagged_share: float | None
    comparable: bool
    rows: int = 0

    @property
    def time(self) -> float:
        """In seconds since 1970. A run for another date, such as a backfill, stands at that."""
        is_own = self.ended.startswith(self.date)
        return datetime.fromisoformat(self.ended).timestamp() if is_own else _midnight(self.date)


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Mapping[float, str]
    title: str = ""

    def fraction(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


@dataclass
class Chart:
    """Takes the axes' units, and keeps points from the plot's top left corner for `chart.svg`."""

    x: Axis
    y: Axis
    width: int = 256
    height: int = 93
    paths: list[tuple[str, Stroke | None, str]] = field(default_factory=list)
    dots: list[tuple[float, float, str]] = field(default_factory=list)
    labels: list[tuple[float, float, str]] = field(default_factory=list)

    def place(self, x: float, y: float) -> tuple[float, float]:
        across, down = self.x.fraction(x), 1 - self.y.fraction(y)
        return round(self.width * across, 1), round(self.height * down, 1)

    def path(self, x: ArrayLike, y: ArrayLike, stroke: Stroke | None, fill: str = "none") -> None:
        corners = map(self.place, *(side.tolist() for side in np.broadcast_arrays(x, y)))
        self.paths.append((" ".join(f"{x:g},{y:g}" for x, y in corners), stroke, fill))

    def level(self, y: float, stroke: Stroke) -> None:
        self.path([self.x.low, self.x.high], y, stroke)

    def svg(self, name: str) -> str:
        """`name` is for those who cannot see it."""
        return " ".join(_template().render(vars(self), place=self.place, name=name).split())


def distribution(histogram: Distribution, threshold: float | None) -> str:
    scale = np.log10 if histogram["logarithmic"] else np.asarray
    edges, rows, usual = (
        scale(histogram["edges"]).tolist(),
        histogram["rows"],
        histogram["calibration"],
    )
    low, high = edges[0], edges[-1]
    ticks = _log_ticks(low, high) if histogram["logarithmic"] else _ticks(low, high, 7, _number)
    # One full bin must not flatten the rest: it is cut off, and says how full it is.
    usual_peak = max(usual or rows)
    top = 1.08 * min(max(*rows, usual_peak), 2.5 * usual_peak)
    margin = (high - low) / 100
    chart = Chart(Axis(low - margin, high + margin, ticks), _share_axis(top))

    def bars(heights: list[float], stroke: Stroke | None, fill: str) -> None:
        outline = [0, *np.repeat(heights, 2).clip(max=top), 0]
        chart.path(np.repeat(edges, 2), outline, stroke, fill)

    if usual:
        bars(usual, None, GREY)
    bars(rows, Stroke(BLUE), WASH)
    if max(rows) > top:
        fullest = rows.index(max(rows))
        middle = (edges[fullest] + edges[fullest + 1]) / 2
        chart.labels.append((*chart.place(middle, top), f"{max(rows):.0%}"))
    if threshold is not None and chart.x.low <= scale(threshold) <= chart.x.high:
        chart.path(scale(threshold), [0, top], _LIMIT)
    return chart.svg("Histogram of the dataset's scores")


def trend(
    runs: Sequence[Run], expected: float, limit: float | None, changes: Sequence[str] = ()
) -> str:
    """`runs` all have a flagged share. `changes` are the dates on which the model changed."""
    times, shares = [run.time for run in runs], [run.flagged_share or 0 for run in runs]
    chart = _over_time(sorted(times), [*shares, limit or 0], expected)
    _mark(chart, changes)
    if limit is not None:
        chart.level(limit, _LIMIT)
    for comparable, group in groupby(range(len(runs)), lambda place: runs[place].comparable):
        points = [(times[place], shares[place]) for place in group]
        if comparable:
            chart.path([time for time, _ in points], [share for _, share in points], Stroke(BLUE))
        chart.dots += [(*chart.place(*point), BLUE if comparable else PAPER) for point in points]
    chart.labels.append((*chart.place(times[-1], shares[-1]), percent(shares[-1])))
    return chart.svg(f"The flagged share in the last {len(runs)} runs")


def volume(runs: Sequence[Run]) -> str:
    """A bar for the rows of each run. `runs` ends with the present one."""
    top = 1.15 * max(1, *(run.rows for run in runs))
    places = range(len(runs) - 1, -1, -(1 + len(runs) // 6))
    across = Axis(-0.6, len(runs) - 0.4, {n: _day(_midnight(runs[n].date)) for n in places})
    ticks = {rows: label for rows, label in _ticks(0, top, 4, _count).items() if not rows % 1}
    chart = Chart(across, Axis(0, top, ticks))
    for place, run in enumerate(runs):
        chart.path(place + np.repeat([-0.3, 0.3], 2), [0, run.rows, run.rows, 0], None, BLUE)
    chart.labels.append((*chart.place(len(runs) - 1, runs[-1].rows), f"{runs[-1].rows:,}"))
    return chart.svg(f"The number of rows in the last {len(runs)} runs")


def timeline(
    days: Sequence[Day], expected: float, since: str | None, changes: Sequence[str] = ()
) -> str:
    times = [_midnight(day["day"]) for day in days]
    shares = [day["flagged"] / day["rows"] for day in days]
    chart = _over_time(times, shares, expected)
    _mark(chart, changes)
    if since and _midnight(since) >= times[0]:
        stretch = np.repeat([_midnight(since), chart.x.high], 2)
        chart.path(stretch, [0, chart.y.high, chart.y.high, 0], None, RISE)
    chart.path(times, shares, Stroke(BLUE))
    for time, share, day in zip(times, shares, days, strict=True):
        if len(days) <= MOST_DOTS or day["rows"] < FEW_ROWS:
            chart.dots.append(
                (*chart.place(time, share), PAPER if day["rows"] < FEW_ROWS else BLUE)
            )
    chart.labels.append((*chart.place(times[-1], shares[-1]), percent(shares[-1])))
    return chart.svg("The flagged share by day")


def roc(curves: Sequence[RocCurve], strokes: Mapping[str, Stroke]) -> str:
    ticks = {0: "0", 0.5: "50%", 1: "100%"}
    chart = Chart(Axis(-0.03, 1, ticks, "false alarms"), Axis(0, 1.03, ticks, "caught"), 118, 115)
    chart.path([0, 1], [0, 1], _BASELINE)
    by_score = {curve["score"]: curve for curve in curves}
    for score, stroke in strokes.items():
        if curve := by_score.get(score):
            chart.path(curve["fpr"], curve["tpr"], stroke)
    return chart.svg("ROC curves")


def rejection(quality: Quality, strokes: Mapping[str, Stroke]) -> str:
    shares, overall = quality["set_aside"], quality["value"] or 0
    values = [overall, *(value for score in strokes for value in quality["curves"][score])]
    margin = max(0.05 * (max(values) - min(values)), 0.5)
    low, high = max(0, min(values) - margin), max(values) + margin
    ticks = {share: rate(share) for share in shares[::2]}
    across = Axis(-0.05 * shares[-1], 1.05 * shares[-1], ticks, "rows set aside")
    chart = Chart(across, Axis(low, high, _ticks(low, high, 4, _number)), width=176)
    chart.level(overall, _BASELINE)
    for score, stroke in strokes.items():
        chart.path(shares, quality["curves"][score], stroke)
    return chart.svg("Quality as rows are set aside")


def calibration(prediction: ErrorPrediction) -> str:
    """A bin with too few rows to show its share has a hollow dot."""
    ticks = {0: "0", 0.5: "50%", 1: "100%"}
    chart = Chart(
        Axis(-0.03, 1.03, ticks, "predicted"), Axis(-0.03, 1.03, ticks, "wrong"), width=176
    )
    chart.path([0, 1], [0, 1], _BASELINE)
    for bin_ in prediction["calibration"]:
        fill = BLUE if bin_["rows"] >= FEW_ROWS else PAPER
        chart.dots.append((*chart.place(bin_["p_error"], bin_["wrong_share"]), fill))
    return chart.svg("The share of wrong answers at each level of p_error")


def wrong_left(prediction: ErrorPrediction) -> str:
    shares, left = prediction["set_aside"], prediction["wrong_left"]
    ticks = {share: rate(share) for share in shares[::2]}
    across = Axis(-0.05 * shares[-1], 1.05 * shares[-1], ticks, "rows set aside")
    chart = Chart(across, _share_axis(1.1 * max(left)), width=176)
    chart.level(left[0], _BASELINE)
    chart.path(shares, left, STROKES[0])
    return chart.svg("The share of wrong answers as rows are set aside")


def _over_time(times: Sequence[float], shares: Sequence[float], expected: float) -> Chart:
    """`times` are in seconds since 1970, in order."""
    first, last = times[0], times[-1]
    if last - first < DAY and first % DAY:
        ticks = {mark: f"{datetime.fromtimestamp(mark, UTC):%H:%M}" for mark in (first, last)}
    else:
        days = range(int(last // DAY), math.ceil(first / DAY) - 1, -1)
        ticks = {DAY * day: _day(DAY * day, len(days)) for day in days[:: 1 + len(days) // 6]}
    margin = 0.05 * (last - first) or 1
    top = 1.15 * max(*shares, expected)
    chart = Chart(Axis(first - margin, last + margin, ticks), _share_axis(top))
    chart.level(expected, Stroke(INK, (1, 2), 1))
    return chart


def _mark(chart: Chart, dates: Sequence[str]) -> None:
    """The model's changes. One that lies outside the chart is marked at its edge."""
    for day in dates:
        time = min(max(_midnight(day), chart.x.low), chart.x.high)
        chart.path(time, [0, chart.y.high], _CHANGE)


def _midnight(day: str) -> float:
    return DAY * (date.fromisoformat(day) - date(1970, 1, 1)).days


def _day(time: float, days_shown: int = 0) -> str:
    day = datetime.fromtimestamp(time, UTC)
    return f"{day:%b %Y}" if days_shown > 366 else f"{day.day} {day:%b}"


def _count(rows: float) -> str:
    """Short enough for the margin of a chart."""
    return f"{rows / 1e6:g}M" if rows >= 1e6 else f"{rows / 1e3:g}k" if rows >= 1e3 else f"{rows:g}"


def _share_axis(top: float) -> Axis:
    return Axis(0, top, _ticks(0, top, 4, rate))


def _ticks(low: float, high: float, most: int, label: Callable[[float], str]) -> dict[float, str]:
    """At a round step, which cuts the range into no more than `most` parts."""
    least = (high - low) / most
    power = 10.0 ** math.floor(math.log10(least))
    step = next((n * power for n in (1, 2, 5) if n * power >= least), 10 * power)
    multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
    return {n * step: label(n * step) for n in multiples}


def _log_ticks(low: float, high: float) -> dict[float, str]:
    """For an axis of logarithms. A range with few round powers gets evenly spaced values."""
    powers = range(math.floor(low), math.ceil(high) + 1)
    values = [n * 10.0**power for power in powers for n in ((1, 2, 5) if high - low < 2 else (1,))]
    values = [value for value in values if low <= math.log10(value) <= high]
    if len(values) < 2:
        values = list(_ticks(10**low, 10**high, 4, _number))
    return {math.log10(value): _number(value) for value in values[:: 1 + len(values) // 7]}


def _number(value: float) -> str:
    return f"{value:,.6g}"


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("raybatch.report.render")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template("chart.svg")
