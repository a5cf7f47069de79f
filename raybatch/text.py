"""Users' text on its way to a terminal, a page or a spreadsheet."""

import re
import textwrap

# The words of groups are taken from an excerpt too, so raise their `VERSION` with this.
EXCERPT_CHARACTERS = 400
PAIR_SEPARATOR = " | "
_LONGEST_WORD = 30
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
# A spreadsheet runs a cell that begins with one of these signs, some also in their full width, and
# it may first trim what is invisible. Quotes before it count too, so that the guard can be taken
# off again.
_INVISIBLE = r"\s\x00-\x1f\u200b-\u200f\u2060\ufeff"
_FORMULA = re.compile(rf"['{_INVISIBLE}]*[=+\-@\uff1d\uff0b\uff0d\uff20]|'*[\t\r]")


def printable(text: str) -> str:
    """`text` with escape codes and changes of direction spelled out, so that they do nothing."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """As `printable`, with line breaks spelled out too."""
    return printable(text).replace("\n", r"\n")


def wrapped(text: str, columns: int) -> list[str]:
    """`printable` lines, which break between words and never within a path or backquotes."""
    wrapper = textwrap.TextWrapper(columns, break_long_words=False, break_on_hyphens=False)
    glued = re.sub("`[^`\n]*`", lambda code: code[0].replace(" ", "\0"), printable(text))
    lines = (part for line in glued.split("\n") for part in wrapper.wrap(line) or [""])
    return [line.replace("\0", " ") for line in lines]


def guarded(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unguarded(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def shortened(text: str, characters: int) -> str:
    return text if len(text) <= characters else text[: characters - 1] + "…"


def excerpt(text: str) -> str:
    """As much of a row's text as reports show."""
    return shortened(text, EXCERPT_CHARACTERS)


def excerpt_around(text: str, middle: int) -> str:
    """As long as an `excerpt`, from around this character. It starts with a word if it can."""
    start = min(middle - EXCERPT_CHARACTERS // 2, len(text) - EXCERPT_CHARACTERS + 1)
    if start <= 1:
        return excerpt(text)
    space = text.find(" ", start - 1, start + _LONGEST_WORD)
    return excerpt("…" + text[max(start, space + 1) :][:EXCERPT_CHARACTERS])


def with_pair(text: str, pair: str | None) -> str:
    """What a model reads that takes only one text."""
    return f"{text} {pair}" if pair else text


def joined(*texts: str | None) -> str:
    """A text and its pair as one text, as reports show them."""
    return PAIR_SEPARATOR.join(filter(None, texts))
