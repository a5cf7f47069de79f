"""From the stored rows to the statistics of `report.json`."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from typing import Any, cast

import pyarrow as pa

from raybatch.config import Dataset, Job
from raybatch.config.schema.monitoring import limits_of
from raybatch.passes import FloatArray
from raybatch.report import schema
from raybatch.report.checks.rows import bad_slices, judged_rows, least_excess, level
from raybatch.report.context import ReportContext
from raybatch.report.explain import examples
from raybatch.report.explain.explanations import Explainer
from raybatch.report.explain.nearest import FitExamples
from raybatch.report.onsets import add_onsets
from raybatch.report.stats import (
    distinct,
    drift,
    errors,
    history,
    missing,
    quality,
    sampling,
    slices,
    timeline,
    weighted,
)
from raybatch.report.stats.classes import class_mix
from raybatch.report.stats.comparison import leading, mean_aurocs
from raybatch.report.stats.distribution import distribution
from raybatch.report.stats.groups import described
from raybatch.report.stats.metrics import detection, roc_points
from raybatch.report.stats.summary import Summariser, Summary
from raybatch.report.wording import counted, without_secrets
from raybatch.scores.answers import WORST_SENTENCE
from raybatch.store.arrivals import Arrivals, read_arrivals
from raybatch.store.catalog import Catalog
from raybatch.store.data_files import DataFile, read_file
from raybatch.store.groups import read_groups
from raybatch.store.shuffle import Mapper, in_tasks
from raybatch.store.tables import GROUP_ROWS, ROWS
from raybatch.text import EXCERPT_CHARACTERS

# Whatever needs rows in order (AUROC, curves, histograms) works on an evenly spaced sample.
MOST_SAMPLED_ROWS = 1_000_000  # of a dataset
MOST_SAMPLED_VALUES = 50_000_000  # over all datasets, scores and terms of the metric: 400 MB
MOST_CURVES = 4  # in one chart
MOST_LOST = 20
RUNS_FOR_A_SCHEDULE = 3


def measure(
    job: Job,
    context: ReportContext,
    catalog: Catalog,
    run: Mapper,
    date: str,
    same_runs: Collection[str],
) -> schema.Measurements:
    """`same_runs` are those in the history that are this run, or earlier tries of it."""
    searches, arrivals, rated = read_groups(catalog).searches, read_arrivals(catalog), context.rated
    summarisers, summaries, notes = _summarise(job, context, catalog, run)
    datasets = {
        name: _figures(job.datasets[name], s, catalog.state["computed"][name], context)
        for name, s in summaries.items()
    }
    sums = {n: s.p_error for n, s in summaries.items() if s.p_error is not None}
    latest = sums | {
        name: terms for name, s in summaries.items() if (terms := _of_new(s)) is not None
    }
    overlaps = {name: s.overlap for name, s in summaries.items() if s.overlap}

    def expected_wrong(name: str, summary: Summary | None) -> schema.ExpectedWrong | None:
        """Of all of a dataset's rows, or of its new ones."""
        if not (rated and summary) or "no_estimate" in datasets[name]:
            return None
        if (terms := summary.p_error) is None or not terms[0]:
            return None
        if summary.overlap:
            return weighted.expected_wrong(terms, summary.overlap, name, overlaps, rated)
        return errors.expected_wrong(terms, rated)

    if rated:
        out_of_domain = [name for name in datasets if datasets[name]["domain"] == "out"]
        for name, reason in sampling.no_estimates(sums, rated, out_of_domain, overlaps).items():
            datasets[name]["no_estimate"] = reason
        for name, figures in datasets.items():
            figures["expected_wrong"] = expected_wrong(name, summaries[name])
    flag: schema.Flag = {
        "score": context.flag_score,
        "rate": context.flag_rate,
        "threshold": context.threshold,
        "calibration_rows": context.calibration_rows,
    }
    criteria = slices.Criteria(flag, level(datasets), least_excess(flag))
    runs = history.earlier_runs(catalog, date, same_runs)
    earlier = {name: history.trend(name, flag, runs) for name in summaries}
    new = {name: summary.new or Summary() for name, summary in summaries.items()}
    pairs = _detection(job, context, summaries)
    members = {file.partition: read_file(file) for file in catalog.files(GROUP_ROWS)}
    groups = {
        name: described(
            search,
            members.get(name),
            (new if search.night else summaries)[name],
            job.report.examples,
        )
        for name, search in searches.items()
    }
    fit_examples = FitExamples.read(catalog)
    plain, permuted = (
        Explainer(replace(context, is_permuted=p), fit_examples) for p in (False, True)
    )
    explain = {name: permuted if job.datasets[name].permute else plain for name in summaries}

    def to_review(score: str) -> dict[str, list[schema.Example]]:
        """Of the new rows if any was scored. A dataset with a domain is judged as a whole."""
        return {
            name: explain[name].examples(stored, score, job.report.examples)
            for name, summary in summaries.items()
            if (stored := (not datasets[name]["domain"] and new[name].examples) or summary.examples)
        }

    report: schema.Measurements = {
        "output": without_secrets(catalog.output.root),
        "scores": context.scores,
        "parts": context.parts,
        "flag": flag,
        "datasets": datasets,
        "detection": pairs,
        "drift": {
            name: _drift(summary, datasets[name], context, flag, earlier[name])
            for name, summary in summaries.items()
        },
        "notes": notes,
        "quality": {
            name: _quality(job.metric, context, summary)
            for name, summary in summaries.items()
            if summary.quality is not None
        },
        "lost_characters": {name: _lost(s) for name, s in summaries.items() if s.lost},
        "examples": {
            n: explain[n].examples(
                s.examples, flag["score"], job.report.examples, EXCERPT_CHARACTERS
            )
            for n, s in summaries.items()
            if s.examples
        },
        "flagged_rows": {},
        "failed_rows": {name: rows for name, s in summaries.items() if (rows := _failed_rows(s))},
        "groups": groups,
        "roc": _roc(pairs, context, summaries),
        "limits": limits_of(job.alert),
        "arrivals": {
            name: _arrivals(
                new[name],
                arrivals.get(name),
                earlier[name],
                datasets[name],
                expected_wrong(name, new[name]),
                context,
                criteria,
            )
            for name in summaries
        },
        "timeline": {
            n: timeline.timeline(_dated(s)) for n, s in summaries.items() if job.datasets[n].time
        },
        "slices": {n: _slices(s, criteria) for n, s in summaries.items() if job.datasets[n].by},
        "model_changes": cast(list[schema.ModelChange], catalog.state.get("model_changes", [])),
        "error_prediction": errors.error_prediction(rated) if rated else None,
        "outside_rated": errors.far_outside(latest, rated) if rated else {},
        "review": to_review(context.review_score) if context.review_score else {},
        "least_supported": to_review(WORST_SENTENCE) if "ungrounded" in context.scores else {},
        "classes": {n: mix for n, s in summaries.items() if (mix := _class_mix(s, context))},
    }
    add_onsets(report, {name: s.by for name, s in summarisers.items()}, catalog, run, date)
    for name, summary in summaries.items():
        if listed := summary.flagged:
            bad, stored = bad_slices(judged_rows(report, name)), catalog.current(ROWS, name)
            is_cut = len(listed) >= summarisers[name].flagged
            if bad and (is_cut or not examples.has_rows_of(listed, bad)):
                listed = _with_rows_of(bad, listed, summarisers[name], stored, run)
            report["flagged_rows"][name] = explain[name].flagged_rows(listed)
    return report


def _with_rows_of(
    bad: Sequence[schema.Slice],
    listed: pa.Table,
    summariser: Summariser,
    stored: Sequence[DataFile],
    run: Mapper,
) -> pa.Table:
    """The list of flagged rows, of which up to half is shared among the bad slices."""
    score, most = summariser.context.flag_score, summariser.flagged
    names = [(slices.stored(one["column"]), one["value"]) for one in bad[:most]]
    each = max(1, most // (2 * len(names)))
    first: dict[tuple[str, Any], pa.Table | None] = dict.fromkeys(names)
    for of_task in run(partial(summariser.flagged_in, names, each), list(in_tasks(stored))):
        first |= {n: examples.merge_flagged([first[n], of_task[n]], score, each) for n in of_task}
    return examples.with_rows_of_slices(listed, list(filter(None, first.values())), score, most)


def _summarise(
    job: Job, context: ReportContext, catalog: Catalog, run: Mapper
) -> tuple[dict[str, Summariser], dict[str, Summary], list[str]]:
    """Each dataset's summariser and summary, and notes on what they lack."""
    read = {name: job.datasets[dataset.permute or name] for name, dataset in job.datasets.items()}
    compared = [name for name in read if job.datasets[name].known_domain or read[name].reference]
    sampled = {name: context.scores if name in compared else [context.flag_score] for name in read}
    terms = quality.term_count(job.metric) * sum(bool(d.reference) for d in read.values())
    values_a_row = sum(map(len, sampled.values())) + terms
    most = min(MOST_SAMPLED_ROWS, MOST_SAMPLED_VALUES // (values_a_row or 1))
    summarisers, arrivals = {}, read_arrivals(catalog)
    tasks: list[tuple[str, Sequence[DataFile]]] = []
    for name, dataset in job.datasets.items():
        current = catalog.current(ROWS, name)
        summarisers[name] = Summariser(
            context,
            arrivals.get(name),
            job.report.examples,
            job.metric,
            sampled[name],
            min(1, most / max(1, sum(file.rows for file in current))),
            list(dict.fromkeys(dataset.by)),
            examples.most_flagged(job.report.examples, len(job.datasets)),
        )
        tasks += ((name, some_files) for some_files in in_tasks(current))
    # One call for all datasets, so that small ones do not wait for each other.
    summaries = {name: Summary(new=Summary()) for name in job.datasets}
    for name, summary in run(partial(_summarise_files, summarisers), tasks):
        summarisers[name].add(summaries[name], summary)

    notes = []
    for name, total in summaries.items():
        if total.counts["rows"] > most and name in compared:
            notes.append(f"The AUROCs and curves of {name} are from {most:,} evenly spaced rows.")
        if unpatched := total.counts["unpatched"]:
            notes.append(
                f"In {counted(unpatched, 'row')} of {name} a lost character had no substitute, "
                "and went to the model as it was. The column `unpatched` has them."
            )
        if job.datasets[name].time and None in total.days:
            notes.append(
                f"{total.days[None][0]:,} of the rows of {name} have no time that can be read, and "
                "are not in its timeline. If they are spelt in an unusual way, set `time_format`."
            )
        notes += slices.notes(name, total.slices, total.pruned)
    return summarisers, summaries, notes


def _summarise_files(
    summarisers: dict[str, Summariser], task: tuple[str, Sequence[DataFile]]
) -> tuple[str, Summary]:
    name, some_files = task
    return name, summarisers[name](some_files)


def _figures(
    dataset: Dataset, summary: Summary, computed: Mapping[str, int], context: ReportContext
) -> schema.DatasetFigures:
    counts, can_flag = summary.counts, context.threshold is not None
    scored = counts["rows"] - counts["failed"]
    new = (summary.new or Summary()).counts
    new_scored = new["rows"] - new["failed"]
    # Rows may have been erased since the run counted those that it computed.
    computed_scored = min(computed["rows"] - computed["failed"], scored)
    figures: schema.DatasetFigures = {
        "domain": dataset.known_domain,
        "rows": counts["rows"],
        "failed": counts["failed"],
        "computed": min(computed["rows"], counts["rows"]),
        "reused": scored - computed_scored,
        "truncated": counts["truncated"],
        "flagged": counts["flagged"] if can_flag else None,
        "flagged_of_computed": min(computed["flagged"], counts["flagged"]) if can_flag else None,
        "flagged_share": counts["flagged"] / scored if can_flag and scored else None,
        "failed_share": counts["failed"] / counts["rows"] if counts["rows"] else None,
        "errors": dict(summary.reasons),
        "missing": missing.figures(summary.missing, bool(dataset.logprobs)),
        "new": {
            "rows": new["rows"],
            "flagged": new["flagged"] if can_flag else None,
            "flagged_share": new["flagged"] / new_scored if can_flag and new_scored else None,
        },
    }
    if context.rated:
        figures["outside_rated"] = counts["outside_rated"]
    return figures


def _of_new(summary: Summary) -> FloatArray | None:
    """The terms of the new rows' `p_error`, if any of them has one."""
    terms = summary.new.p_error if summary.new else None
    return terms if terms is not None and terms[0] else None


def _detection(
    job: Job, context: ReportContext, summaries: dict[str, Summary]
) -> list[schema.DetectionRow]:
    sides = (
        [n for n, d in job.datasets.items() if d.known_domain == side] for side in ("in", "out")
    )
    rows = []
    for inside, outside, score in product(*sides, context.scores):
        values = summaries[inside].sampled(score), summaries[outside].sampled(score)
        metrics = asdict(detection(*values, context.seed))
        row = {"in": inside, "out": outside, "score": score} | metrics
        rows.append(cast(schema.DetectionRow, row))
    return rows


def _roc(
    pairs: list[schema.DetectionRow], context: ReportContext, summaries: dict[str, Summary]
) -> list[schema.RocCurve]:
    drawn = leading(list(mean_aurocs(pairs)), context.flag_score, MOST_CURVES)
    curves: list[schema.RocCurve] = []
    for row in pairs:
        inside, outside, score = row["in"], row["out"], row["score"]
        if score in drawn and row["auroc"] is not None:
            points = roc_points(summaries[inside].sampled(score), summaries[outside].sampled(score))
            curves.append({"in": inside, "out": outside, "score": score, **points})
    return curves


def _drift(
    summary: Summary,
    figures: schema.DatasetFigures,
    context: ReportContext,
    flag: schema.Flag,
    earlier: list[schema.EarlierRun],
) -> schema.Drift:
    score, texts = context.flag_score, _distinct(summary, context)
    computed = figures["rows"] - figures["failed"] - figures["reused"]
    of_computed = _chance(figures["flagged_of_computed"], computed, context)
    return {
        "flagged_p_value": _chance_of_texts(summary, context),
        "distinct": texts,
        "groups": _group_sizes(summary),
        "flagged_of_computed_p_value": of_computed and of_computed ** (1 / texts["copies"]),
        "scores": _shifts(summary, context),
        "compared_rows": _compared_rows(summary, context),
        "distribution": distribution(
            summary.sampled(score),
            context.calibration_of(score),
            context.threshold,
            linear=score == "p_error",
        ),
        "earlier": earlier,
        "since": timeline.rise_began(_dated(summary), flag),
        "onset": None,
    }


def _arrivals(
    new: Summary,
    night: Arrivals | None,
    earlier: list[schema.EarlierRun],
    dataset: schema.DatasetFigures,
    expected_wrong: schema.ExpectedWrong | None,
    context: ReportContext,
    criteria: slices.Criteria,
) -> schema.Arrivals:
    shifts, is_idle = _shifts(new, context), bool(night and night.is_idle)
    grew = bool(night and night.since and new.counts["rows"])
    # A second run on the same rows is a retry, unless the job is known to run about this often.
    is_due = bool(night and not night.is_early and len(earlier) >= RUNS_FOR_A_SCHEDULE)
    is_missed = not grew or (is_idle and is_due)
    return {
        "since": night.since if night else None,
        "since_date": night.since_date if night else None,
        "idle_since": night.seen if night and is_idle else None,
        "idle_date": night.seen_date if night and is_idle else None,
        "latest_date": night.latest.date if night and night.latest else None,
        "overdue": is_missed and history.has_been_growing(earlier, grew_tonight=grew),
        "static": bool(night and night.is_static),
        "failed": new.counts["failed"],
        "errors": dict(new.reasons),
        "missing": missing.figures(new.missing, bool(dataset["missing"]["filled"])),
        "truncated": new.counts["truncated"],
        "flagged_p_value": _chance_of_texts(new, context),
        "distinct": _distinct(new, context),
        "scores": shifts,
        "shift": shifts.get(context.flag_score),
        "compared_rows": _compared_rows(new, context),
        "expected_wrong": expected_wrong,
        "groups": _group_sizes(new),
        "slices": _slices(new, criteria),
        "classes": _class_mix(new, context),
    }


def _shifts(summary: Summary, context: ReportContext) -> dict[str, schema.Shift]:
    return {
        name: drift.shift(total / rows, texts[name].to_numpy(), context.calibration_of(name))
        for name, (rows, total) in ((n, sums.tolist()) for n, sums in summary.percentiles.items())
        if (texts := summary.distinct_rows(name))
    }


def _compared_rows(summary: Summary, context: ReportContext) -> int:
    return int(summary.percentiles.get(context.flag_score, [0])[0])


def _group_sizes(summary: Summary) -> dict[str, int]:
    return {str(number): rows for number, rows in sorted(summary.groups.items())}


def _class_mix(summary: Summary, context: ReportContext) -> schema.ClassMix | None:
    if not summary.classes:
        return None
    texts = summary.distinct_rows()
    of_texts = Counter(texts["prediction"].drop_null().to_pylist() if texts else ())
    return class_mix(summary.classes, of_texts, context.usual_classes)


def _slices(summary: Summary, criteria: slices.Criteria) -> list[schema.Slice]:
    pieces = {column: summary.distinct.get(slices.stored(column)) for column in summary.slices}
    texts = {column: distinct.merged(sample) for column, sample in pieces.items() if sample}
    scored, flagged = summary.counts["rows"] - summary.counts["failed"], summary.counts["flagged"]
    return slices.slices(summary.slices, texts, scored, flagged, criteria)


def _dated(summary: Summary) -> timeline.Counts:
    return {day: counts for day, counts in summary.days.items() if day is not None}


def _distinct(summary: Summary, context: ReportContext) -> schema.Distinct:
    return distinct.figures(summary.distinct_rows(context.flag_score))


def _chance_of_texts(summary: Summary, context: ReportContext) -> float | None:
    texts, scored = _distinct(summary, context), summary.counts["rows"] - summary.counts["failed"]
    return _chance(texts["flagged"], texts["texts"] or scored, context)


def _chance(flagged: int | None, rows: int, context: ReportContext) -> float | None:
    if context.threshold is None or not rows:
        return None
    return drift.flagged_p_value(flagged or 0, rows, context.calibration_rows, context.flag_rate)


def _quality(metric: str, context: ReportContext, summary: Summary) -> schema.Quality:
    assert summary.quality is not None
    rows, terms = int(summary.quality[0]), summary.sampled("terms")
    return {
        "metric": metric,
        "value": quality.value(metric, summary.quality) if rows else None,
        "rows": rows,
        "without_reference": summary.counts["rows"] - summary.counts["failed"] - rows,
        "set_aside": quality.SET_ASIDE,
        "curves": {
            score: quality.rejection_curve(metric, terms, summary.sampled(score))
            for score in (context.scores if terms.any() else ())
        },
    }


def _failed_rows(summary: Summary) -> list[schema.FailedRow]:
    return [{"id": id_, "error": kind} for kind, ids in summary.failed.items() for id_ in ids]


def _lost(summary: Summary) -> schema.LostCharacters:
    commonest = sorted(summary.lost.items(), key=lambda item: (-item[1], item[0]))[:MOST_LOST]
    return {
        "rows": summary.counts["lost"],
        "distinct": len(summary.lost),
        "commonest": [
            {"character": character, "name": unicodedata.name(character, ""), "rows": rows}
            for character, rows in commonest
        ],
    }
