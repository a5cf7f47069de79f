"""Has a dataset moved? Its scores against the calibration rows', and against earlier runs."""

import logging
import math
from collections.abc import Sequence
from typing import TypedDict, cast

import numpy as np

from raybatch import files
from raybatch.report.context import PercentileHistogram
from raybatch.report.schema import DatasetHistory, EarlierRun, Flag, Report, Shift
from raybatch.store.checksums import verified, with_checksum

log = logging.getLogger("raybatch")

FORMAT = 1
RUNS_SHOWN = 30


class RunHistory(TypedDict):
    """A file of `history/`."""

    format: int
    run: str
    ended: str
    flag: Flag
    datasets: dict[str, DatasetHistory]


def shift(found: PercentileHistogram, calibration: PercentileHistogram) -> Shift:
    """One score against the calibration rows. Without drift the mean percentile is 0.5."""
    rows, calibration_rows = int(found.counts.sum()), int(calibration.counts.sum())
    gaps = found.counts.cumsum() / rows - calibration.counts.cumsum() / calibration_rows
    distance = float(np.abs(gaps).max())
    effective_rows = rows * calibration_rows / (rows + calibration_rows)
    return {
        "mean_percentile": found.total / rows,
        "ks": distance,
        "ks_p_value": kolmogorov_tail(distance * math.sqrt(effective_rows)),
    }


def flagged_p_value(flagged: int, rows: int, calibration_rows: int, rate: float) -> float:
    """The chance of so many flags, or more, if the rows were drawn like the calibration rows.

    The threshold is itself a draw, the k-th highest calibration score. A flag is a row above it,
    so there are at least `flagged` if the highest `flagged + k - 1` scores of both sets together
    hold that many of the dataset's: a hypergeometric tail.
    """
    if not flagged:
        return 1.0
    k = np.count_nonzero(np.arange(1, calibration_rows + 1) / (1 + calibration_rows) <= rate)
    return hypergeometric_cdf(int(k) - 1, calibration_rows, rows, draws=flagged + int(k) - 1)


# scipy has these two, and takes longer to import than the rest of a report takes to make.
def kolmogorov_tail(x: float) -> float:
    """P(K > x) = 2 Σ_j (-1)^(j-1) exp(-2 j² x²)."""
    if x < 0.17:  # where the series is slow, and its sum rounds to 1
        return 1.0
    return min(1.0, 2 * math.fsum(-((-1) ** j) * math.exp(-2 * (j * x) ** 2) for j in range(1, 30)))


def hypergeometric_cdf(most: int, good: int, bad: int, draws: int) -> float:
    """The chance of at `most` good items among `draws` without replacement.

    From the ratios P(n + 1) / P(n), since factorials of a large corpus would lose the digits.
    """
    counts = np.arange(max(0, draws - bad), min(good, draws) + 1, dtype=float)
    n = counts[:-1]
    ratios = (good - n) * (draws - n) / ((n + 1) * (bad - draws + n + 1))
    logs = np.append(0, np.log(ratios).cumsum())
    weights = np.exp(logs - logs.max())
    return min(1.0, float(weights[counts <= most].sum() / weights.sum()))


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
            new=figures["new"],
        )
    files.publish_json(files.join(folder, f"{report['run']}.json"), with_checksum(history))


def earlier_runs(folder: str, apart_from: str | None) -> list[RunHistory]:
    """The latest, oldest first, without the run `apart_from`."""
    names = [entry.base_name for entry in files.entries(folder)]
    names = [name for name in names if name.endswith(".json") and name != f"{apart_from}.json"]
    runs = []
    for path in (files.join(folder, name) for name in names[-RUNS_SHOWN:]):
        try:
            run = verified(files.read_json(path))
            runs.append(cast(RunHistory, {key: run[key] for key in RunHistory.__annotations__}))
        except (ValueError, KeyError, TypeError):
            log.warning("%s is damaged, so that run is left out of the drift. Delete it.", path)
    return runs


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
