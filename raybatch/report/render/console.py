"""Lines and tables on standard output. Users' text is never taken for markup or escape codes."""

import math
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raybatch.text import one_line, printable, wrapped

COLUMNS, LINES = 80, 24  # of the screen that a log is taken to be read on
MOST_LINES = 40
_LOG_COLUMNS = 400

Lines = list[Text]


def say(line: str = "", style: str = "") -> None:
    show(paragraph(line, style))


def say_command(words: str, command: str) -> None:
    show([*paragraph(words), *to_copy(command)])


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1
) -> None:
    show([*table(header, rows, text_columns=text_columns), Text()])


def show(lines: Iterable[Text]) -> None:
    console = _console()
    for line in lines:
        console.print(line, soft_wrap=True)


def paragraph(words: str, style: str = "") -> Lines:
    """A terminal gets it wrapped. A log gets one line, in which a sentence can be searched for."""
    lines = wrapped(words, width()) if is_terminal() else printable(words).split("\n")
    return [Text(line, style) for line in lines]


def to_copy(command: str, indent: str = "  ") -> Lines:
    """On a line of its own and with no break in it, however long it is."""
    return [Text(indent + one_line(command), "cyan")]


def clipped(label: str, text: str, lines: Literal[1, 2] = 1) -> Lines:
    """The text ends the line, so that one that runs right to left moves nothing else."""
    line, columns = one_line(f"{label} {' '.join(text.split())}"), width()
    if lines == 1 or not is_terminal():
        parts, columns = [Text(line)], lines * columns
    else:
        indent = " " * (len(label) - len(label.lstrip()) + 2)
        first, *rest = textwrap.wrap(line, columns, break_on_hyphens=False)
        parts = [Text(first), *[Text(indent + line[len(first) :].lstrip())] * bool(rest)]
    for part in parts:
        part.truncate(columns, overflow="ellipsis")
    return parts


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    text_columns: int = 1,
    is_ruled: bool = True,
) -> Lines:
    rule = box.SIMPLE_HEAD if is_ruled else None
    grid = Table(box=rule, show_edge=False, pad_edge=False, collapse_padding=is_ruled)
    for position, name in enumerate(header):
        justify: Literal["left", "right"] = "left" if position < text_columns else "right"
        grid.add_column(Text(_cell(name)), justify=justify, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(_cell(value)) for value in row))
    rendered = _console().render_lines(grid, pad=False)
    return [Text.assemble(*((part.text, part.style or "") for part in line)) for line in rendered]


def is_terminal() -> bool:
    return sys.stdout.isatty()


def width() -> int:
    return _console().width if is_terminal() else COLUMNS


def room() -> int:
    """The lines of one screen, less one for the prompt."""
    return (max(LINES, min(MOST_LINES, _console().height)) if is_terminal() else LINES) - 1


def height(lines: Iterable[Text]) -> int:
    """What they take of the screen, which folds a line that is too long for it."""
    columns = width()
    return sum(max(1, math.ceil(line.cell_len / columns)) for line in lines)


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _console() -> Console:
    # A log has no width to fit, and a wrapped name could not be searched for.
    return Console(highlight=False, width=None if is_terminal() else _LOG_COLUMNS)
