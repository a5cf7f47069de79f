"""`report.html`: one file that asks for nothing from anywhere, and reads without its script."""

import base64
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from importlib import resources
from itertools import groupby
from typing import Any, TypeVar, cast

import jinja2

from raybatch.config.schema import OTHER_MODELS
from raybatch.report import wording
from raybatch.report.checks import is_of_the_fit
from raybatch.report.checks.finding import command
from raybatch.report.checks.rows import Rows, all_rows, latest_rows, new_rows, watched_datasets
from raybatch.report.explain.unsupported import least_supported
from raybatch.report.measure import MOST_CURVES
from raybatch.report.render import charts, filters
from raybatch.report.schema import Example, Finding, Report, RocCurve, Slice
from raybatch.report.stats import comparison
from raybatch.scores import column_names, describe
from raybatch.scores.answers import review_score
from raybatch.text import printable, shortened

K = TypeVar("K")

MOST_BYTES = 1_950_000  # 2 MB, less room to say that examples were left out
MOST_ROC_CHARTS = 24
SETTING_CHARACTERS = 300
UNSUPPORTED = 0.5  # the score from which a sentence is marked within its answer
OF_UNFAMILIAR_ROWS = ("flagged_share", "mean_percentile", "group_share", "slices", "rise")
_MODEL_KEYS = ("model", *OTHER_MODELS)


def render(report: Report, manifest: Mapping[str, Any]) -> str:
    job, datasets = manifest["job"], report["datasets"]
    watched = watched_datasets(report)
    concerns = [finding for finding in report["findings"] if finding["severity"] != "note"]
    notes = [finding for finding in report["findings"] if finding["severity"] == "note"]
    troubled = [finding["dataset"] for finding in concerns]
    watched.sort(key=[*troubled, *watched].index)
    labelled = [name for name in datasets if name not in watched]
    flag = report["flag"]
    as_run = {"scores": report["scores"], "flag": {"score": flag["score"], "rate": flag["rate"]}}
    models = (job[key]["name"] for key in _MODEL_KEYS if job.get(key))
    review = review_score(report["scores"])
    charted = comparison.charted_scores(report, len(charts.STROKES))
    draw = functools.partial(
        _environment().get_template("page.html").render,
        report=report,
        flag=flag,
        job=job,
        watched=watched,
        labelled=labelled,
        concerns=concerns,
        notes=[note for note in notes if not is_of_the_fit(report, note)],
        fit_notes=[note for note in notes if is_of_the_fit(report, note)],
        troubled=troubled,
        having=_having(report, [*watched, *labelled]),
        week_before=str(date.fromisoformat(report["date"]) - timedelta(7)),
        lead=_lead(report, concerns),
        whole=[all_rows(report, name) for name in watched or labelled],
        latest=[latest_rows(report, name) for name in watched or labelled],
        lead_model=wording.without_secrets(next(models, "logged answers")),
        review_score=review,
        models={wording.without_secrets(name): facts for name, facts in manifest["models"].items()},
        versions=manifest["versions"],
        settings=list(_settings(job | as_run)),
        roc_pairs=_roc_pairs(report["roc"]),
        most_roc_charts=MOST_ROC_CHARTS,
        strokes=dict(zip(charted, charts.STROKES, strict=False)),
        script=_script(),
    )
    # Each row is drawn on its own, so that its size is known.
    items: Any = _environment().get_template("items.html").make_module({"report": report})
    drawn: dict[tuple[str, str], list[str]] = {}
    for name in (*watched, *labelled):
        has_new = bool(new_rows(report, name))
        flagged, unusual, answers, least = (
            cast(Any, report).get(field, {}).get(name, ())  # an older report lacks the last
            for field in ("flagged_rows", "examples", "review", "least_supported")
        )
        drawn[name, "flagged"] = [items.flagged_row(row, has_new) for row in flagged]
        drawn[name, "unusual"] = [items.example(row, flag["score"]) for row in unusual]
        drawn[name, "answers"] = [items.example(row, review, True) for row in answers]
        drawn[name, "sentences"] = [items.sentence(*pair) for pair in least_supported(least)]
    page = draw(drawn=drawn)
    if (excess := len(page.encode()) - MOST_BYTES) > 0:
        page = draw(drawn=_fewer(drawn, excess))
    return page


def with_timing(page: str, report: Report) -> str:
    template = _environment().get_template("timing.html")
    timing = template.render(timing=report["timing"], precision=report["precision"])
    return page.replace("<!-- timing -->", timing.strip())


def _having(report: Report, names: Sequence[str]) -> dict[str, list[str]]:
    """By section of the page, those of the datasets that have something to show in it."""
    sections: dict[str, Mapping[str, Any]] = {
        "groups": report["groups"],
        "answers": report["review"],
        "slices": {} if report["flag"]["threshold"] is None else report["slices"],
        "flagged": report["flagged_rows"],
    }
    return {section: list(filter(lists.get, names)) for section, lists in sections.items()}


def _lead(report: Report, concerns: Sequence[Finding]) -> Finding | None:
    """The finding whose rows the verdict offers: that of the one slice at fault, if any."""
    # A converted folder keeps its run's verdict, which today's findings may not bear out.
    if not concerns or report["verdict"]["level"] not in ("alert", "warning"):
        return None
    of_dataset = [f for f in concerns if f["dataset"] == concerns[0]["dataset"]]
    of_slices = [finding for finding in of_dataset if "slice" in finding]
    if of_slices and of_dataset[0]["check"] in OF_UNFAMILIAR_ROWS:
        worst = _slice_of(report, of_slices[0])
        if worst and (worst["stands_out"] or len(of_slices) == 1):
            return of_slices[0]
    return of_dataset[0]


def _slice_of(report: Report, finding: Finding) -> Slice | None:
    """The figures of the slice that a finding names."""
    named, slices = finding.get("slice"), _rows_of(report, finding).slices
    return next((one for one in slices if named and named.items() <= one.items()), None)


def _rows_of(report: Report, finding: Finding) -> Rows:
    rows = latest_rows if "new_rows" in finding["figures"] else all_rows
    return rows(report, finding["dataset"] or "")


def _fewer(examples: Mapping[K, list[str]], excess: int) -> dict[K, list[str]]:
    """Less `excess` bytes, off the longest lists, the last datasets' first. Each keeps one."""
    kept = {name: list(items) for name, items in reversed(list(examples.items()))}
    while excess > 0 and len(longest := max(kept.values(), key=len)) > 1:
        excess -= len(longest.pop().encode())
    return kept


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raybatch.report.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        optimized=False,  # the optimizer takes longer than it saves
        trim_blocks=True,
        lstrip_blocks=True,
        # Escaping stops markup; this stops what a browser would obey in plain text.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.globals |= {
        "charts": charts,
        "filters": filters,
        "command_of": command,
        "comparison": comparison,
        "all_rows": all_rows,
        "latest_rows": latest_rows,
        "rows_of": _rows_of,
        "slice_of": _slice_of,
        "run_moment": wording.run_moment,
        "OF_UNFAMILIAR_ROWS": OF_UNFAMILIAR_ROWS,
        "UNSUPPORTED": UNSUPPORTED,
        "metric_names": wording.METRICS,
        "column_names": column_names,
        "describe": describe,
        "gain_sentence": wording.gain_sentence,
        "marked": _marked,
        "marked_answer": _marked_answer,
        "runs_so_far": _runs_so_far,
        "new_rows": new_rows,
        "changes_since": _changes_since,
        "strokes_for": _strokes_for,
        "watches_new": _watches_new,
        "quality_gain": wording.quality_gain,
    }
    environment.filters |= {
        "count": "{:,}".format,
        "counted": wording.counted,
        "percent": wording.percent,
        "percentile": wording.percentile,
        "rate": wording.rate,
        "interval": wording.interval,
        "token_label": wording.token_label,
        "number": wording.number,
        "code_point": wording.code_point,
        "shortened": shortened,
        "moment": wording.moment,
        "deviations": wording.deviations,
        "json": functools.partial(json.dumps, separators=(",", ":")),
    }
    return environment


def _marked(text: str, lost: str | None) -> Iterator[tuple[bool, str]]:
    """The text in stretches, each with whether its characters are lost."""
    for is_lost, characters in groupby(text, set(lost or "").__contains__):
        yield is_lost, "".join(characters)


def _marked_answer(example: Example) -> Iterator[tuple[str, str]]:
    """Its output in stretches, each with the class of its mark, or none."""
    output, marks = example["output"] or "", dict[int, str]()
    for sentence in example.get("unsupported", ()):
        if sentence["score"] >= UNSUPPORTED:
            marks |= dict.fromkeys(range(sentence["start"], sentence["end"]), "unsupported")
    for token in example.get("doubtful", ()):
        if (start := token["start"]) is not None:
            marks |= dict.fromkeys(range(start, start + len(token["token"] or "")), "doubtful")
    for mark, stretch in groupby(enumerate(output), lambda place: marks.get(place[0], "")):
        yield mark, "".join(character for _, character in stretch)


def _runs_so_far(report: Report, name: str) -> list[charts.Run]:
    """Up to this one, with the rows that the alerts watch."""

    def point(run: Any, figures: Any, comparable: bool) -> charts.Run:
        rows = figures["new"] if _watches_new(report, name) else figures
        return charts.Run(
            run["date"], run["ended"], rows["flagged_share"], comparable, rows["rows"]
        )

    earlier = (point(run, run, run["comparable"]) for run in report["drift"][name]["earlier"])
    return [*earlier, point(report, report["datasets"][name], True)]


def _changes_since(report: Report, day: str) -> list[str]:
    """The dates on which the model changed, from that day to the report's."""
    dates = (change["date"] for change in report["model_changes"])
    return sorted({changed for changed in dates if day <= changed <= report["date"]})


def _watches_new(report: Report, name: str) -> bool:
    is_whole = report["datasets"][name]["domain"] or report["arrivals"][name]["static"]
    return report["limits"]["over"] == "new" and not is_whole


@functools.cache
def _script() -> tuple[str, str]:
    """The script, which is the same in every page, and its hash for the page's policy."""
    source = (resources.files("raybatch.report.render") / "templates/page.js").read_text("utf-8")
    return source, base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _strokes_for(
    ranked: Sequence[str], strokes: Mapping[str, charts.Stroke], flag_score: str
) -> dict[str, charts.Stroke]:
    """For one chart: of the page's `strokes`, those of its best scores."""
    chosen = comparison.leading([s for s in ranked if s in strokes], flag_score, MOST_CURVES)
    return {score: stroke for score, stroke in strokes.items() if score in chosen}


def _roc_pairs(curves: Sequence[RocCurve]) -> list[list[RocCurve]]:
    return [list(pair) for _, pair in groupby(curves, lambda c: (c["in"], c["out"]))]


def _settings(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Dotted keys, as `--set` takes them."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{key}.")
        elif value not in (None, []):
            values = value if isinstance(value, list) else [value]
            texts = (str(v).lower() if isinstance(v, bool) else str(v) for v in values)
            yield (
                prefix + key,
                shortened(", ".join(map(wording.without_secrets, texts)), SETTING_CHARACTERS),
            )
