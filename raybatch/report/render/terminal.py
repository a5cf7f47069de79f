"""A run in one screen: the verdict, the findings with their commands, and what else has room."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from rich.text import Text

from raybatch import files
from raybatch.report.checks.finding import command
from raybatch.report.checks.rows import latest_rows, watched_datasets
from raybatch.report.render import console, terminal_rows
from raybatch.report.render.console import Lines, paragraph, to_copy
from raybatch.report.render.terminal_tables import asked_for, datasets_table
from raybatch.report.schema import Finding, Report
from raybatch.report.wording import counted, percent, without_secrets
from raybatch.scores.answers import review_score

MOST_DATASETS = 5
FIRST_NOTES = 2
MOST_WARNING_LINES = 6
_LABELS = {"alert": "ALERT: ", "warning": "Warning: ", "note": "Note: ", "ok": "", "info": ""}
_STYLES = {"alert": "bold red", "warning": "bold yellow", "ok": "bold green", "info": "bold"}


class Rank(IntEnum):
    """The order in which parts get room."""

    ALWAYS = auto()
    FIRST_NOTE = auto()
    FIRST_OF_A_CHECK = auto()  # its gravest finding
    DATASETS = auto()
    FIRST_OF_A_DATASET = auto()
    FINDING = auto()
    NOTE = auto()
    COMMAND = auto()
    ROWS = auto()  # the first entry of each listing. Each later entry ranks one lower.


@dataclass(frozen=True, eq=False)
class Part:
    rank: int
    lines: Lines
    after: "Part | None" = None  # it is not shown without that one
    tells: Sequence[Finding] = ()


def print_report(report: Report, output: str, warnings: Sequence[str] = ()) -> None:
    """Tables that the job asks for come first and whole, so that the verdict stays in sight.

    So do the `warnings` that the run has left on the screen, if they are few.
    """
    watched = watched_datasets(report)
    watched.sort(key=lambda name: -latest_rows(report, name).flagged_share)
    tables = asked_for(report)
    parts = [*_findings(report), *_datasets(report, watched), *_rows(report, watched)]
    parts += _notes(report)
    if not any(finding["next_command"] for finding in _concerns(report)):
        parts += _next_step(report, watched)

    room = console.room() - console.height(_ending(report, output, report["findings"]))
    room -= min(MOST_WARNING_LINES, console.height(map(Text, warnings)))
    shown = _fitting(parts, room)
    if tables:  # they take the room of the rows, and never that of a finding
        shown = _fitting(shown, room - console.height(tables), up_to=Rank.COMMAND)
    told = [finding for part in shown for finding in part.tells]
    untold = [finding for finding in report["findings"] if finding not in told]
    lines = (line for part in shown for line in part.lines)
    console.show([*tables, *lines, *_ending(report, output, untold)])


def _fitting(parts: list[Part], room: int, up_to: Rank = Rank.ALWAYS) -> list[Part]:
    """In their order. Those of a rank `up_to` this one are kept even where there is no room."""
    kept: dict[Part | None, int] = {None: 0}
    for part in sorted(parts, key=lambda part: part.rank):
        height = console.height(part.lines)
        if part.after in kept and (part.rank <= up_to or height + sum(kept.values()) <= room):
            kept[part] = height
    return [part for part in parts if part in kept]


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
    label = _LABELS[level] if in_verdict else ""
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
            lines = paragraph(_LABELS[severity] + finding["sentence"])
            lines[0].stylize(_STYLES[severity], 0, len(_LABELS[severity]))
            yield (part := Part(rank, lines, tells=[finding]))
        if next_command and next_command not in commands:
            yield Part(Rank.COMMAND if commands else Rank.ALWAYS, to_copy(next_command), part)
            commands.add(next_command)
        datasets.add(finding["dataset"])
        checks.add(finding["check"])


def _datasets(report: Report, watched: list[str]) -> Iterator[Part]:
    names = list(dict.fromkeys([*watched, *report["datasets"]]))
    most = MOST_DATASETS + (len(names) == MOST_DATASETS + 1)
    if lines := datasets_table(report, names[:most]):
        more = paragraph(f"and {len(names) - most} more datasets") if names[most:] else []
        yield Part(Rank.DATASETS, [Text(), *lines, *more])
    if prediction := report["error_prediction"]:
        left = dict(zip(prediction["set_aside"], prediction["wrong_left"], strict=True))[0.25]
        sentence = (
            f"Of {counted(prediction['rated_rows'], 'rated answer')}, "
            f"{percent(prediction['wrong_share'])} are wrong, and {percent(left)} without the "
            f"quarter that p_error ranks highest (AUROC {prediction['auroc']:.2f})."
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


def _notes(report: Report) -> Iterator[Part]:
    notes = [finding for finding in report["findings"] if finding["severity"] == "note"]
    yield Part(Rank.ALWAYS, [Text()])
    for place, note in enumerate(notes):
        lines = paragraph(_LABELS["note"] + note["sentence"])
        part = Part(Rank.FIRST_NOTE if place < FIRST_NOTES else Rank.NOTE, lines, tells=[note])
        yield part
        if note["next_command"]:
            yield Part(Rank.COMMAND, to_copy(note["next_command"]), part)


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


def _ending(report: Report, output: str, untold: Sequence[Finding]) -> Lines:
    notes = sum(finding["severity"] == "note" for finding in untold)
    counts = {"more finding": len(untold) - notes, "more note": notes}
    more = " and ".join(counted(count, noun) for noun, count in counts.items() if count)
    rest = f"The rest, with {more}," if more else "The rest"
    page = files.join(without_secrets(output), "report.html")
    return paragraph(f"Done in {report['timing']['total_s']:.0f} s. {rest} is in {page}")
