"""The page's charts, each an SVG image in a `data:` URI.

Only numbers and our own words go into them; titles and legends are the page's. No two things
differ by colour alone.
"""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from raybatch.report import Report
from raybatch.report.wording import percent, rate

# From Okabe and Ito's palette for the colour-blind.
BLUE, VERMILION, GREEN, INK, GREY = "#0072b2", "#d55e00", "#009e73", "#1c2430", "#c9cfd8"
_WIDE, _SQUARE = (4.2, 1.75), (2.4, 2.2)  # inches
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, which is a tenth of the size
    "svg.hashsalt": "raybatch",  # the same findings give the same page
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3b0",
    "xtick.color": "#566070",
    "ytick.color": "#566070",
    "axes.labelcolor": "#566070",
    "text.color": "#566070",
}


@dataclass(frozen=True)
class Stroke:
    colour: str
    dashes: tuple[float, ...]


STROKES = (
    Stroke(BLUE, ()),
    Stroke(VERMILION, (4, 1.5)),
    Stroke(GREEN, (1, 1.2)),
    Stroke(INK, (5, 1.5, 1, 1.5)),
)


def _chart(size: tuple[float, float], left: float, bottom: float) -> Callable[..., Any]:
    """Turns a function that draws on axes into one that gives the image. Margins are in inches.

    They are fixed because matplotlib's own layout draws everything twice.
    """

    def decorate(draw: Callable[..., None]) -> Callable[..., str]:
        @wraps(draw)
        def image(*arguments: Any) -> str:
            with mpl.rc_context():
                mpl.rcdefaults()  # whatever the caller's own style is
                mpl.rcParams.update(_STYLE)
                figure, (width, height) = Figure(size), size
                corner = left / width, bottom / height
                extent = 1 - (left + 0.2) / width, 1 - (bottom + 0.18) / height
                draw(figure.add_axes((*corner, *extent)), *arguments)
                svg = io.BytesIO()
                unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
                figure.savefig(svg, format="svg", transparent=True, metadata=unsigned)
            lean = b" ".join(svg.getvalue()[svg.getvalue().index(b"<svg") :].split())
            return "data:image/svg+xml;base64," + base64.b64encode(lean).decode()

        return image

    return decorate


@_chart(_WIDE, left=0.45, bottom=0.28)
def distribution(axes: Axes, found: Report, threshold: float | None) -> None:
    place = np.log10 if found["logarithmic"] else np.asarray
    edges, rows, usual = place(found["edges"]), found["rows"], found["calibration"]
    corners = np.repeat(edges, 2)
    if usual:
        axes.fill_between(corners, _outline(usual), color=GREY, linewidth=0)
    axes.fill_between(corners, _outline(rows), color=BLUE, alpha=0.16, linewidth=0)
    axes.plot(corners, _outline(rows), color=BLUE, linewidth=1.4, solid_joinstyle="miter")
    # One full bin must not flatten the rest: it is cut off, and says how full it is.
    usual_peak = max(usual or rows)
    top = 1.08 * min(max(*rows, usual_peak), 2.5 * usual_peak)
    if max(rows) > top:
        fullest = int(np.argmax(rows))
        axes.text(
            edges[fullest : fullest + 2].mean(),
            top * 1.02,
            f"{max(rows):.0%}",
            ha="center",
            color=BLUE,
        )
    if threshold is not None and np.isfinite(threshold):
        axes.axvline(float(place(threshold)), color=VERMILION, linewidth=1.3, dashes=(4, 2))
    margin = (edges[-1] - edges[0]) / 100
    axes.set(xlim=(edges[0] - margin, edges[-1] + margin), ylim=(0, top))
    if found["logarithmic"]:
        _round_powers(axes, edges[0], edges[-1])
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
    _shares_up_the_side(axes)


@_chart(_WIDE, left=0.45, bottom=0.28)
def trend(axes: Axes, runs: Sequence[Report], expected: float, limit: float | None) -> None:
    """`runs` ends with the present one."""
    shares = np.array([run["flagged_share"] for run in runs])
    comparable = np.array([run["comparable"] for run in runs])
    places = np.arange(len(runs))
    axes.axhline(expected, color=INK, linewidth=1, dashes=(1, 2))
    if limit is not None:
        axes.axhline(limit, color=VERMILION, linewidth=1.3, dashes=(4, 2))
    dots: dict[str, Any] = {"marker": "o", "markersize": 4, "color": BLUE, "clip_on": False}
    axes.plot(places, np.where(comparable, shares, np.nan), linewidth=1.4, **dots)
    axes.plot(
        places[~comparable], shares[~comparable], linewidth=0, markerfacecolor="white", **dots
    )
    top = 1.15 * max(shares.max(), expected, limit or 0)
    axes.text(places[-1], shares[-1] + top / 20, percent(shares[-1]), ha="center", color=BLUE)
    labelled = np.unique(np.linspace(0, len(runs) - 1, 4).round().astype(int))
    one_day = runs[0]["ended"][:10] == runs[-1]["ended"][:10]
    when = slice(11, 16) if one_day else slice(5, 10)
    axes.set_xticks(labelled, [runs[place]["ended"][when] for place in labelled])
    axes.set(xlim=(-0.04 * len(runs), 1.04 * len(runs) - 1), ylim=(0, top))
    _shares_up_the_side(axes)


@_chart(_SQUARE, left=0.56, bottom=0.42)
def roc(axes: Axes, curves: Sequence[Report], strokes: Mapping[str, Stroke]) -> None:
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
    for curve in curves:
        _line(axes, curve["fpr"], curve["tpr"], strokes[curve["score"]])
    axes.set(xlim=(-0.03, 1), ylim=(0, 1.03))
    axes.set_xticks([0, 0.5, 1], ["0", "50%", "100%"])
    axes.set_yticks([0, 0.5, 1], ["0", "50%", "100%"])
    axes.set_xlabel("false alarms", labelpad=2)
    axes.set_ylabel("caught", labelpad=-4)


@_chart((3.1, 1.9), left=0.45, bottom=0.42)
def rejection(axes: Axes, quality: Report, strokes: Mapping[str, Stroke]) -> None:
    shares = quality["set_aside"]
    axes.axhline(quality["value"], color=GREY, linewidth=0.8)
    for score, stroke in strokes.items():
        _line(axes, shares, quality["curves"][score], stroke)
    axes.set_xticks(shares[::2], [rate(share) for share in shares[::2]])
    axes.set_xlabel("rows set aside", labelpad=2)
    axes.set_ylim(bottom=max(0, axes.get_ylim()[0]))
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))


def _outline(heights: Sequence[float]) -> np.ndarray:
    """Of a histogram, two corners an edge. matplotlib's `stairs` is several times slower."""
    return np.pad(np.repeat(heights, 2), 1)


def _line(axes: Axes, x: Sequence[float], y: Sequence[float], stroke: Stroke) -> None:
    style = (0, stroke.dashes) if stroke.dashes else "solid"
    # The solid line is the wider, so that it shows where a broken one lies on it.
    width, layer = (1.4, 3) if stroke.dashes else (2.4, 2)
    axes.plot(x, y, c=stroke.colour, ls=style, lw=width, zorder=layer, clip_on=False)


def _shares_up_the_side(axes: Axes) -> None:
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda share, _: rate(share)))


def _round_powers(axes: Axes, low: float, high: float) -> None:
    """Ticks for an axis of logarithms. matplotlib's own log scale is several times slower."""
    powers = np.arange(np.floor(low), np.ceil(high) + 1)
    ticks = np.add.outer(powers, np.log10([1, 2, 5] if high - low < 2 else [1])).ravel()
    ticks = ticks[(low <= ticks) & (ticks <= high)]
    ticks = ticks[:: 1 + len(ticks) // 7]
    axes.set_xticks(ticks, [f"{10**tick:,.6g}" for tick in ticks])
