"""What a text looks like, whatever it is about: markup, code, a language, noise.

A form says nothing by itself. It is a reason only where the fit rows do not have it.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise

import regex

GIBBERISH, REPETITION, LANGUAGE = "gibberish", "repetition", "another language"
SYMBOLS = "mostly digits or symbols"

# The first that matches counts, since a traceback also holds code, and HTML may hold JSON.
_SYNTAX = {
    "a traceback": r"Traceback \(most recent|File \"[^\"]+\", line \d+|Exception in thread"
    r"|\bat [\w.$<>]+ ?\([^()]*:\d+\)|\b[A-Z]\w+(?:Error|Exception): |goroutine \d+ \[",
    "HTML or XML": r"</[a-zA-Z][\w:-]*>|<(?:[a-zA-Z][\w:-]* [\w:-]+=[\"']|!DOCTYPE|\?xml|br ?/?>)",
    "SQL": r"\b(?:SELECT\b.+\bFROM|INSERT INTO|DELETE FROM|UPDATE \S+ SET)\b"
    r"|\b(?:CREATE|DROP|ALTER) (?:TABLE|INDEX|VIEW)\b"
    r"|(?i:\bselect (?:\*|\w+\(|[\w.]+, ?\w).* from \w|\binsert into \w+ ?(?:\(|values)"
    r"|\b(?:select .+ from|delete from) \w+ where [\w.]+ ?[=<>]|\bupdate \w+ set \w+ ?=)",
    "JSON": r"\{\s*[\"'][^\"']+[\"']\s*:",
    "code": r"\b(?:def|function|fn|func) ?\w*\(.*\) ?(?:[:{]|->)|#include ?<|\) ?(?:\{|=>)|\w\(\);"
    r"|\b(?:const|let|var|int) \w+ ?= |\bfrom [\w.]+ import \w|\bimport \w+(?: as \w+$|\.\w|\n)"
    r"|\w ?[-+:]?= ?[\w.]+[(\[]|\w\.\w+\([^()]*\)|\);\s*(?:\}|$)|```|\w\(\w+\(",
    "mostly a link": r"^\W*(?:\S+\s+){0,2}https?://\S{12,}\s*$",
}
SYNTAX = {name: re.compile(pattern, re.DOTALL) for name, pattern in _SYNTAX.items()}
# Few texts have any of these, which spares the others the patterns above.
_MAY_HAVE_SYNTAX = re.compile(r"[<{(=`*]|[:;] |://|[A-Z]{4}|line \d|import |(?i:select )")

# Where CLD2's own name is not the usual one.
_LANGUAGES = {"Chineset": "Chinese", "Norwegian N": "Norwegian", "Laothian": "Lao"}
_NO_WORDS = regex.compile(r"[\p{C}\d]+")  # CLD2 refuses control characters
_SCRIPTS = dict.fromkeys(["CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA"], "CJK")

# Consonants that seldom meet, six in a row, no vowel at all, or digits between letters.
_UNSPEAKABLE = re.compile(
    r"q[^u]|[jvz][bcdfgjkmnpqstvwx]|[bcdfghkptw][qvxz]|[cfghkptw]j|[bdghkpw]f|[bfkpw][cg]|[fghkp]d"
    r"|[cfgpw][bkw]|x[bdgjkmnqrsvwz]|[b-df-hj-np-tv-xz]{6}|^[b-df-hj-np-tv-xz]{4,}$|[a-z]\d+[a-z]"
)


def forms_of(text: str, words: Sequence[str]) -> Iterator[str]:
    """The most telling first. `words` are the text's, in lower case."""
    if _MAY_HAVE_SYNTAX.search(text):
        yield from [name for name, pattern in SYNTAX.items() if pattern.search(text)][:1]
    if _repeats(text, words):
        yield REPETITION
    letters = "".join(filter(str.isalpha, text))
    if len(letters) < 0.4 * len("".join(text.split())):
        yield SYMBOLS
    elif letters:
        script = "Latin" if letters.isascii() else _script(letters)
        yield f"another script ({script})"
        if language := language_of(text):
            yield f"{LANGUAGE} ({language})"
        elif _is_noise(words):
            yield GIBBERISH
    if len(letters) >= 12 and letters.isupper():
        yield "all capitals"


def is_unspeakable(word: str) -> bool:
    return word.isascii() and bool(_UNSPEAKABLE.search(word))


def language_of(text: str) -> str | None:
    """By Compact Language Detector 2, if it is sure, and most of the text is in that language."""
    import pycld2

    is_sure, _, ((name, _, percent, _), *_) = pycld2.detect(_NO_WORDS.sub(" ", text), True)
    name = name.replace("_", " ").title()
    is_language = name != "Unknown" and not name.startswith("X ")  # such as Klingon
    return _LANGUAGES.get(name, name) if is_sure and is_language and percent >= 70 else None


def _is_noise(words: Sequence[str]) -> bool:
    return 2 * sum(len(word) for word in words if is_unspeakable(word)) > sum(map(len, words))


def _repeats(text: str, words: Sequence[str]) -> bool:
    """Of words, or of a few characters."""
    if len(words) >= 5 and len(set(words)) <= 0.34 * len(words):
        return True
    return len(text) >= 12 and len(set(pairwise(text))) <= min(6, len(text) / 4)


def _script(letters: str) -> str:
    return Counter(map(_script_of, letters)).most_common(1)[0][0]


@cache
def _script_of(letter: str) -> str:
    name = unicodedata.name(letter, "UNKNOWN").split()[0]
    return _SCRIPTS.get(name) or name.title()
