"""Each chart is read back by its own ticks, as a reader would."""

from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

from raybatch.report.render import charts
from raybatch.report.stats.distribution import distribution


class Image:
    def __init__(self, svg):
        self.svg = ElementTree.fromstring(svg)
        self.texts = {text.text: text for text in self.svg.findall("{*}text")}
        self.lines = [
            np.array([point.split(",") for point in line.get("points").split()], float).T
            for line in self.svg.findall("{*}polyline")
        ]

    def at(self, axis, *labels):
        return pytest.approx([float(self.texts[label].get(axis)) for label in labels], abs=0.11)


def histogram(edges, rows, logarithmic=False):
    usual = [1 / len(rows)] * len(rows)
    return {"edges": edges, "logarithmic": logarithmic, "rows": rows, "calibration": usual}


@pytest.mark.parametrize("edges", [[-1, 0, 1], [1, 100, 10_000]])
def test_bins_and_the_threshold_lie_at_their_ticks(edges):
    image = Image(charts.distribution(histogram(edges, [0.4, 0.6], edges[0] > 0), edges[1]))
    _, (x, y), (threshold, _) = image.lines
    assert x[::2] == image.at("x", *(f"{edge:,}" for edge in edges))
    assert y == image.at("y", "0%", "40%", "40%", "60%", "60%", "0%")
    assert threshold[:1] == image.at("x", str(edges[1]))


def test_a_narrow_logarithmic_axis_has_ticks():
    image = Image(charts.distribution(histogram([2.5, 3, 4], [0.5, 0.5], True), None))
    assert {"3", "3.5"} < set(image.texts)


@pytest.mark.parametrize("threshold", [None, -np.inf, 99])
def test_a_full_bin_is_cut_off_and_labelled_and_a_threshold_out_of_range_left_out(threshold):
    image = Image(charts.distribution(histogram(list(range(6)), [0, 0, 0, 0.07, 0.93]), threshold))
    _, (_, y) = image.lines
    assert y.min() == 0
    assert "93%" in image.texts


def test_runs_lie_at_their_dates_and_one_with_another_threshold_is_hollow_and_apart():
    shares = {1: 0.1, 2: 0.2, 3: 0.3, 5: 0.1}
    runs = [charts.Run(f"2026-01-0{d}", "2026-02-01T09:00Z", s, d != 3) for d, s in shares.items()]
    image = Image(charts.trend(runs, 0.1, 0.3))
    expected, limit, (x, y), alone = image.lines
    assert [expected[1, 0], limit[1, 0]] == image.at("y", "10%", "30%")
    assert (x, y) == (image.at("x", "1 Jan", "2 Jan"), image.at("y", "10%", "20%"))
    assert alone[0] == image.at("x", "5 Jan")
    hollow = [dot.get("fill") == charts.PAPER for dot in image.svg.findall("{*}circle")]
    assert hollow == [False, False, True, False]


def test_days_lie_at_their_dates_and_the_rise_is_marked():
    days = [{"day": f"2026-01-0{day}", "rows": 100, "flagged": 10 * day} for day in (1, 2, 4)]
    image = Image(charts.timeline(days, 0.01, "2026-01-02"))
    _, (rise, _), (x, y) = image.lines
    assert rise[:1] == image.at("x", "2 Jan")
    assert x == image.at("x", "1 Jan", "2 Jan", "4 Jan")
    assert y[1:] == image.at("y", "20%", "40%")


def test_a_run_without_rows_has_no_bar():
    sizes = {1: 2000, 2: 1000, 3: 0}
    runs = [charts.Run(f"2026-01-0{d}", "2026-02-01T09:00Z", None, True, sizes[d]) for d in sizes]
    image = Image(charts.volume(runs))
    assert [x.mean() for x, _ in image.lines] == image.at("x", "1 Jan", "2 Jan", "3 Jan")
    assert [y.min() for _, y in image.lines[:2]] == image.at("y", "2k", "1k")
    assert np.ptp(image.lines[2][1]) == 0


@pytest.mark.parametrize("days", [["2026-01-01"], ["0001-01-01", "9999-12-31"]])
def test_any_span_of_days_can_be_drawn(days):
    days = [{"day": day, "rows": 1, "flagged": 0} for day in days]
    assert Image(charts.timeline(days, 0.01, None)).lines


@pytest.mark.parametrize("value", [0, 100])
def test_a_flat_rejection_curve_lies_at_its_value(value):
    quality = {"value": value, "set_aside": [0, 0.25, 0.5], "curves": {"msp": [value] * 3}}
    image = Image(charts.rejection(quality, {"msp": charts.STROKES[0]}))
    assert image.lines[1][1] == image.at("y", *[str(value)] * 3)


def test_no_two_curves_differ_by_colour_alone():
    assert all(one.dashes != other.dashes for one, other in combinations(charts.STROKES, 2))


@pytest.mark.parametrize(
    "values", [[1e12, np.inf, 2.0], [-np.inf, 0.0, np.nan], [1.5] * 9, np.logspace(-9, 9, 50)]
)
def test_a_histogram_counts_every_scored_row_and_leaves_room_for_the_usual_ones(values):
    histogram = distribution(np.array(values), np.linspace(1, 2, 100), 1.99)
    assert sum(histogram["rows"]) == pytest.approx(1, abs=1e-4)
    assert np.count_nonzero(histogram["calibration"]) >= 5
    assert histogram["edges"][0] < 1.99 < histogram["edges"][-1]
    assert charts.distribution(histogram, 1.99).startswith("<svg")


def test_rows_that_all_score_the_same_have_no_histogram():
    assert distribution(np.zeros(9), np.zeros(99), 0.0) is None
