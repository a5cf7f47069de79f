"""A run in one screen: the verdict, the findings with their commands, and what else has room."""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from itertools import chain, count, repeat
from pathlib import Path

from rich.text import Text

from raybatch import files
from raybatch.report.checks import is_of_the_fit
from raybatch.report.checks.finding import command
from raybatch.report.checks.rows import latest_rows, watched_datasets
from raybatch.report.render import console, terminal_rows
from raybatch.report.render.console import Lines, paragraph, to_copy
from raybatch.report.render.terminal_tables import datasets_table, optional_tables
from raybatch.report.schema import Finding, Report
from raybatch.report.wording import counted, percent, without_secrets
from raybatch.scores.answers import review_score

MOST_DATASETS = 5
FIRST_NOTES = 2
MOST_LOGGED_LINES = 6
LABELS = {"alert": "ALERT: ", "warning": "Warning: ", "note": "Note: ", "ok": "", "info": ""}
_STYLES = {"alert": "bold red", "warning": "bold yellow", "ok": "bold green", "info": "bold"}


class Rank(IntEnum):
    """The order in which parts get room."""

    ALWAYS = auto()
    FIRST_NOTE = auto()
    FIRST_OF_A_CHECK = auto()  # its gravest finding
    DATASETS = auto()
    FIRST_OF_A_DATASET = auto()
    FINDING = auto()
    COMMAND = auto()
    NOTE = auto()
    ROWS = auto()  # the first entry of each listing. Each later entry ranks one lower.


@dataclass(frozen=True, eq=False)
class Part:
    rank: int
    lines: Lines
    after: "Part | None" = None  # it is not shown without that one
    tells: Sequence[Finding] = ()


def print_report(report: Report, output: str, logged: Sequence[str] = ()) -> None:
    """A log gets all of the job's tables, and a terminal those that the findings leave room for.

    The lines that the run has `logged` on the screen stay in sight, if they are few.
    """
    if console.is_terminal():  # a log is read from elsewhere
        report, output = _with_short_paths(report), _from_here(output)
    watched = watched_datasets(report)
    watched.sort(key=lambda name: -latest_rows(report, name).flagged_share)
    all_tables = optional_tables(report)
    parts = [*_findings(report), *_agreement(report), *_datasets(report, watched)]
    parts += [*_rows(report, watched), *_notes(report, " ".join(logged))]
    if not any(finding["next_command"] for finding in _concerns(report)):
        parts += _next_step(report, watched)

    room = console.room() - min(MOST_LOGGED_LINES, console.height(map(Text, logged)))
    for ending_height in count(1):  # it depends on what is left out
        shown = _fitting(parts, room - ending_height)
        taken = console.height(chain(*(part.lines for part in shown if part.rank <= Rank.NOTE)))
        spare = room - ending_height - taken if console.is_terminal() else math.inf
        tables = _fitting_tables(all_tables, spare, is_the_result=not watched)
        shown = _fitting(shown, room - ending_height - console.height(tables), Rank.NOTE)
        told = [finding for part in shown for finding in part.tells]
        ending = _ending(report, output, [f for f in report["findings"] if f not in told])
        if console.height(ending) <= ending_height:
            break
    console.show([*tables, *(line for part in shown for line in part.lines), *ending])


def _with_short_paths(report: Report) -> Report:
    """So that most commands take one line."""
    short = report.copy()
    short["output"] = _from_here(report["output"])
    short["findings"] = [finding.copy() for finding in report["findings"]]
    for finding in short["findings"]:
        if words := shlex.split(finding["next_command"] or ""):
            words = [short["output"] if word == report["output"] else word for word in words]
            finding["next_command"] = shlex.join(words)
    return short


def _from_here(folder: str) -> str:
    if not Path(folder).is_relative_to(here := Path.cwd()):
        return folder
    relative = str(Path(folder).relative_to(here))
    return folder if relative.startswith(("-", "~")) else relative


def _fitting(parts: list[Part], room: int, up_to: Rank = Rank.ALWAYS) -> list[Part]:
    """In their order. Those of a rank `up_to` this one are kept even where there is no room."""
    kept: dict[Part | None, int] = {None: 0}
    for part in sorted(parts, key=lambda part: part.rank):
        height = console.height(part.lines)
        if part.after in kept and (part.rank <= up_to or height + sum(kept.values()) <= room):
            kept[part] = height
    return [part for part in parts if part in kept]


def _fitting_tables(tables: list[Lines], room: float, *, is_the_result: bool) -> Lines:
    """Where the first one `is_the_result` of the job, it is kept even if there is no room."""
    kept: Lines = []
    for lines in tables:
        if (is_the_result and not kept) or console.height(kept + lines) <= room:
            kept += lines
    return kept


def _concerns(report: Report) -> list[Finding]:
    return [finding for finding in report["findings"] if finding["severity"] != "note"]


def _findings(report: Report) -> Iterator[Part]:
    """The verdict and the findings, each above its command. The first command is always shown."""
    level, sentence = report["verdict"]["level"], report["verdict"]["sentence"]
    concerns = _concerns(report)
    # People search their logs for `ALERT: ` and the sentence, so there each alert has its line.
    in_verdict = [
        finding
        for finding in concerns
        if sentence.startswith(finding["sentence"])
        or (finding["sentence"] in sentence and finding["severity"] != "alert")
    ]
    label = LABELS[level] if in_verdict else ""
    verdict = Part(Rank.ALWAYS, paragraph(label + sentence, _STYLES[level]), tells=in_verdict)
    yield verdict
    commands, datasets, checks = set[str](), set[str | None](), set[str]()
    for finding in (*in_verdict, *(f for f in concerns if f not in in_verdict)):
        severity, next_command, part = finding["severity"], finding["next_command"], verdict
        if finding not in in_verdict:
            rank = Rank.FINDING if finding["dataset"] in datasets else Rank.FIRST_OF_A_DATASET
            rank = rank if finding["check"] in checks else Rank.FIRST_OF_A_CHECK
            if (next_command and not commands) or (
                severity == "alert" and not console.is_terminal()
            ):
                rank = Rank.ALWAYS
            lines = paragraph(LABELS[severity] + finding["sentence"])
            lines[0].stylize(_STYLES[severity], 0, len(LABELS[severity]))
            yield (part := Part(rank, lines, tells=[finding]))
        if next_command and next_command not in commands:
            yield Part(Rank.COMMAND if commands else Rank.ALWAYS, to_copy(next_command), part)
            commands.add(next_command)
        datasets.add(finding["dataset"])
        checks.add(finding["check"])


def _agreement(report: Report) -> Iterator[Part]:
    if agreement := report["cluster"]["agreement"]:
        sentence = (
            f"Spread and packed members agree: their scores differ by {agreement['difference']:.1e}"
            f", where {agreement['tolerance']:g} is allowed."
        )
        yield Part(Rank.ALWAYS, paragraph(sentence))


def _datasets(report: Report, watched: list[str]) -> Iterator[Part]:
    names = list(dict.fromkeys([*watched, *report["datasets"]]))
    most = MOST_DATASETS + (len(names) == MOST_DATASETS + 1)
    if lines := datasets_table(report, names[:most]):
        more = paragraph(f"and {len(names) - most} more datasets") if names[most:] else []
        only_compares = not watched and report["detection"] and console.is_terminal()
        yield Part(Rank.ROWS if only_compares else Rank.DATASETS, [Text(), *lines, *more])
    if prediction := report["error_prediction"]:
        left = dict(zip(prediction["set_aside"], prediction["wrong_left"], strict=True))[0.25]
        sentence = (
            f"Of {counted(prediction['rated_rows'], 'rated answer')}, "
            f"{percent(prediction['wrong_share'])} are wrong, and {percent(left)} without the "
            f"quarter that p_error ranks highest. Its AUROC is {prediction['auroc']:.2f}, where "
            "0.5 is chance."
        )
        yield Part(Rank.ROWS + 1, paragraph(sentence))
    for name in names[:MOST_DATASETS]:
        yield from (Part(Rank.ROWS + 1, lines) for lines in terminal_rows.remarks(report, name))


def _rows(report: Report, watched: list[str]) -> Iterator[Part]:
    for name in watched[:MOST_DATASETS]:
        for first, *others in terminal_rows.listings(report, name):
            yield (part := Part(Rank.ROWS, [Text(), *first]))
            for place, lines in enumerate(others, 1):
                yield (part := Part(Rank.ROWS + place, lines, part))


def _notes(report: Report, logged: str) -> Iterator[Part]:
    """Those on how the scores were fitted are the same every night, and so give way to the rows."""
    ranks = chain([Rank.FIRST_NOTE] * FIRST_NOTES, repeat(Rank.NOTE))
    yield Part(Rank.ALWAYS, [Text()])
    for note in (finding for finding in report["findings"] if finding["severity"] == "note"):
        if note["sentence"] in logged:
            yield Part(Rank.ALWAYS, [], tells=[note])
            continue
        rank = Rank.ROWS + 2 if is_of_the_fit(report, note) else next(ranks)
        yield (part := Part(rank, paragraph(LABELS["note"] + note["sentence"]), tells=[note]))
        if note["next_command"]:
            yield Part(max(rank, Rank.COMMAND), to_copy(note["next_command"]), part)


def _next_step(report: Report, watched: list[str]) -> Iterator[Part]:
    """For a run whose findings name no command."""
    if not report["datasets"]:
        return
    has_new = any(latest_rows(report, name).new for name in watched)
    options = ["--new"] * has_new
    words = f"To see the most unusual {'new ' * has_new}rows:"
    if score := review_score(report["scores"]):
        options += ["--sort", score]
        words = f"To see the {'new ' * has_new}answers to review first:"
    yield Part(
        Rank.ALWAYS, paragraph(words) + to_copy(command(report, "rows", *options, "--top", "20"))
    )
    if "`raybatch sample`" in report["verdict"]["sentence"]:
        sampling = command(report, "sample", *["--new"] * has_new, "-o", "rated.csv")
        yield Part(Rank.COMMAND, paragraph("To choose the rows to rate:") + to_copy(sampling))


def _ending(report: Report, output: str, untold: Sequence[Finding]) -> Lines:
    notes = sum(finding["severity"] == "note" for finding in untold)
    counts = {"more finding": len(untold) - notes, "more note": notes}
    more = " and ".join(counted(n, noun) for noun, n in counts.items() if n)
    rest = f"The rest, with {more}," if more else "The rest"
    page = files.join(without_secrets(output), "report.html")
    return paragraph(f"Done in {report['timing']['total_s']:.0f} s. {rest} is in {page}")
