"""From the score files to the findings of `report.json`."""

from collections import Counter
from dataclasses import asdict
from itertools import product
from typing import Any

import numpy as np

from raybatch import files
from raybatch.detector.scorer import Scorer
from raybatch.job import Job
from raybatch.pipeline.scoring import Scored
from raybatch.report import drift
from raybatch.report.metrics import detection
from raybatch.report.summary import MOST_RANKED, Summariser, Summary
from raybatch.scores import conformal
from raybatch.store.lookup import Mapper
from raybatch.store.output import Output

PARTS_A_TASK = 64


def findings(
    job: Job, scorer: Scorer, scored: dict[str, Scored], output: Output, run: Mapper
) -> dict[str, Any]:
    summaries = {name: _summarise(job, name, scorer, found, run) for name, found in scored.items()}
    datasets = {
        name: {"domain": job.datasets[name].known_domain}
        | _figures(summary, scored[name].computed, scorer.can_flag)
        for name, summary in summaries.items()
    }
    flag = _flag(scorer)
    runs = drift.earlier_runs(output.path("history"))
    return {
        "scores": scorer.method.recipe.scores,
        "flag": flag,
        "datasets": datasets,
        "detection": _detection(job, scorer, summaries),
        "drift": {
            name: _drift(summary, scorer) | {"earlier": drift.trend(name, flag, runs)}
            for name, summary in summaries.items()
        },
        "alerts": _alerts(job, datasets),
        "notes": _notes(scorer, datasets),
    }


def publish_report(report: dict[str, Any], output: Output) -> None:
    files.publish_json(output.path("report.json"), report)


def _summarise(job: Job, name: str, scorer: Scorer, scored: Scored, run: Mapper) -> Summary:
    share = min(1, MOST_RANKED / max(1, scored.rows)) if job.datasets[name].known_domain else 0
    summarise = Summariser(scorer.method.recipe.scores, scorer.calibration, share)
    starts = range(0, len(scored.parts), PARTS_A_TASK)
    total = Summary()
    for summary in run(summarise, (scored.parts[s : s + PARTS_A_TASK] for s in starts)):
        total.add(summary)
    return total


def _figures(summary: Summary, computed: Counter[str], can_flag: bool) -> dict[str, Any]:
    counts = summary.counts
    scored = counts["rows"] - counts["failed"]
    return {
        "rows": counts["rows"],
        "failed": counts["failed"],
        "computed": computed["rows"],
        "reused": scored - (computed["rows"] - computed["failed"]),
        "truncated": counts["truncated"],
        "flagged": counts["flagged"] if can_flag else None,
        "flagged_of_computed": computed["flagged"] if can_flag else None,
        "flagged_share": counts["flagged"] / scored if can_flag and scored else None,
        "failed_share": counts["failed"] / counts["rows"] if counts["rows"] else None,
        "errors": dict(summary.reasons),
    }


def _flag(scorer: Scorer) -> dict[str, Any]:
    name, rate = scorer.method.flag_score, scorer.method.flag_rate
    return {
        "score": name,
        "rate": rate,
        "threshold": conformal.threshold(scorer.calibration[name], rate),
        "calibration_rows": scorer.calibration_rows,
    }


def _detection(job: Job, scorer: Scorer, summaries: dict[str, Summary]) -> list[dict[str, Any]]:
    recipe = scorer.method.recipe
    sides = (
        [n for n, d in job.datasets.items() if d.known_domain == side] for side in ("in", "out")
    )
    rows = []
    for inside, outside, score in product(*sides, recipe.scores):
        values = (np.concatenate(summaries[name].ranked[score]) for name in (inside, outside))
        metrics = detection(next(values), next(values), recipe.seed)
        rows.append({"in": inside, "out": outside, "score": score} | asdict(metrics))
    return rows


def _drift(summary: Summary, scorer: Scorer) -> dict[str, Any]:
    scored = summary.counts["rows"] - summary.counts["failed"]
    terms = summary.counts["flagged"], scored, scorer.calibration_rows, scorer.method.flag_rate
    return {
        "flagged_p_value": drift.flagged_p_value(*terms) if scored and scorer.can_flag else None,
        "scores": {
            name: drift.shift(standing, scorer.calibration[name])
            for name, standing in summary.standings.items()
            if scored
        },
    }


def _alerts(job: Job, datasets: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    limits = job.alert.model_dump(exclude_none=True) if job.alert else {}
    return [
        {"dataset": name, "kind": kind, "share": figures[kind], "limit": limit}
        for (name, figures), (kind, limit) in product(datasets.items(), limits.items())
        if figures["domain"] is None and (figures[kind] or 0) > limit
    ]


def _notes(scorer: Scorer, datasets: dict[str, dict[str, Any]]) -> list[str]:
    notes = [f"{name}: {note}" for name, d in scorer.densities.items() for note in d.notes]
    for role, counts in scorer.rows.items():
        if counts["failed"]:
            notes.append(
                f"{counts['failed']:,} of {counts['rows']:,} {role} rows could not be scored."
            )
    for name, figures in datasets.items():
        if figures["domain"] and figures["rows"] > MOST_RANKED:
            notes.append(f"The metrics of {name} are from {MOST_RANKED:,} evenly spaced rows.")
    return notes
