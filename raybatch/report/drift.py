"""Has a dataset moved? Its scores against the calibration rows', and against earlier runs."""

import math
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from raybatch import files
from raybatch.passes import FloatArray
from raybatch.report.schema import DatasetHistory, EarlierRun, Flag, Report, Shift
from raybatch.report.summary import Standing

FORMAT = 1
RUNS_SHOWN = 30


class RunHistory(TypedDict):
    """A file of `history/`."""

    format: int
    run: str
    ended: str
    flag: Flag
    datasets: dict[str, DatasetHistory]


def shift(standing: Standing, calibration: FloatArray) -> Shift:
    """One score against the calibration rows. Without drift the mean percentile is 0.5."""
    from scipy.special import kolmogorov

    rows = int(standing.histogram.sum())
    expected = Standing.of(calibration, calibration).histogram
    gaps = standing.histogram.cumsum() / rows - expected.cumsum() / len(calibration)
    distance = float(np.abs(gaps).max())
    effective_rows = rows * len(calibration) / (rows + len(calibration))
    return {
        "mean_percentile": standing.total / rows,
        "ks": distance,
        "ks_p_value": float(kolmogorov(distance * math.sqrt(effective_rows))),
    }


def flagged_p_value(flagged: int, rows: int, calibration_rows: int, rate: float) -> float:
    """The chance of so many flags, or more, if the rows were drawn like the calibration rows.

    The threshold is itself a draw, the k-th highest calibration score. A flag is a row above it,
    so there are at least `flagged` if the highest `flagged + k - 1` scores of both sets together
    hold that many of the dataset's: a hypergeometric tail.
    """
    from scipy.stats import hypergeom

    if not flagged:
        return 1.0
    k = np.count_nonzero(np.arange(1, calibration_rows + 1) / (1 + calibration_rows) <= rate)
    return float(hypergeom.cdf(k - 1, rows + calibration_rows, calibration_rows, flagged + k - 1))


def record_run(folder: str, report: Report) -> None:
    """Leave the few figures that later runs compare themselves with."""
    history = RunHistory(
        format=FORMAT, run=report["run"], ended=report["ended"], flag=report["flag"], datasets={}
    )
    for name, figures in report["datasets"].items():
        shifts = report["drift"][name]["scores"]
        history["datasets"][name] = DatasetHistory(
            rows=figures["rows"],
            failed=figures["failed"],
            computed=figures["computed"],
            flagged_share=figures["flagged_share"],
            mean_percentile={score: shifts[score]["mean_percentile"] for score in shifts},
        )
    files.publish_json(files.join(folder, f"{report['run']}.json"), history)


def earlier_runs(folder: str, apart_from: str | None) -> list[RunHistory]:
    """The latest, oldest first, without the run `apart_from`."""
    names = [entry.base_name for entry in files.entries(folder)]
    names = [name for name in names if name.endswith(".json") and name != f"{apart_from}.json"]
    return [files.read_json(files.join(folder, name)) for name in names[-RUNS_SHOWN:]]


def trend(dataset: str, flag: Flag, runs: Sequence[RunHistory]) -> list[EarlierRun]:
    """A dataset's figures in earlier runs, and whether each flagged by tonight's threshold."""

    def same_threshold(other: Flag) -> bool:
        ours, theirs = flag["threshold"], other["threshold"]
        if ours is None or theirs is None or flag["score"] != other["score"]:
            return False
        return math.isclose(ours, theirs, rel_tol=1e-3)

    return [
        {"run": run["run"], "ended": run["ended"], "comparable": same_threshold(run["flag"]), **own}
        for run in runs
        if (own := run["datasets"].get(dataset))
    ]
