"""A logged answer becomes the tokens that the model would have written, and tokens become text.

A decoder-only model gets a space between its prompt and the answer, unless white space, punctuation
or a script without spaces meets there.
"""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raybatch.models.outputs import opened_by
from raybatch.models.prompt import Prompt
from raybatch.models.reasoning import answer_start
from raybatch.models.text_tokenizer import TextTokenizer

MOST_TOKENS = 2048  # of an answer; attention over all of it at once grows with its square
_TAKE_NO_SPACE = ".,;:!?)]}"  # before them
_LOOK_AHEAD = 8  # characters, for the white space before a token


@dataclass(frozen=True)
class Logged:
    output: str
    ids: list[int]  # of the text alone; more than MOST_TOKENS, but not all, if it is longer
    opening: Sequence[int] = ()  # what the tokenizer puts before a target
    end_of_turn: int | None = None  # a chat template's
    reasoning: Sequence[int] = ()  # what the model is fed first, so that its reasoning is over


class Targets:
    """For a decoder of its own."""

    def __init__(self, tokenizer: Any) -> None:
        # A multilingual tokenizer has one set of subwords, and no target side without `tgt_lang`.
        has_side = not hasattr(tokenizer, "src_lang") or bool(tokenizer.tgt_lang)
        self._words, self._opening = TextTokenizer(tokenizer, target=has_side), []
        if has_side:
            wrapped = tokenizer(text_target="a")["input_ids"]
            self._opening = wrapped[: wrapped.index(self._words.encode("a")[0])]

    def read(self, output: str, written: str) -> Logged:
        """`written` is the output as the model wrote it, before any patching was undone."""
        ids = self._words.text_ids("", self._words.enough_of(written, MOST_TOKENS))
        return Logged(output, ids, self._opening)


def continuation(
    output: str, written: str, prompt: Prompt, ids: list[int], *, may_reason: bool
) -> Logged:
    """As `Targets.read`, for an answer that continues the input `ids`."""
    words, end = prompt.words, None
    reasoning = _empty_reasoning(prompt, ids) if may_reason else ""
    last, first = (reasoning or str(prompt.tokenizer.decode(ids[-2:])))[-1:], written[:1]
    if prompt.chat:
        before, after = prompt.chat.reply
        space = before[len(before.rstrip()) :]
        end = next((token for token in words.encode(after) if token in words.special), None)
    else:  # logs strip that space, and so does SentencePiece's decoding
        is_word = first and first not in _TAKE_NO_SPACE and not _is_wide(first)
        space = " " if is_word and last not in "([{" and not _is_wide(last) else ""
    if first and not first.isspace() and not last.isspace():
        written = space + written
    # After a line break a tokenizer adds no space of its own, as it may at the start of a text.
    own = words.text_ids("\n", words.enough_of(written, MOST_TOKENS))
    fed = words.after("\n", reasoning) if reasoning else ()
    return Logged(output, own, end_of_turn=end, reasoning=fed)


def _empty_reasoning(prompt: Prompt, ids: list[int]) -> str:
    """What must follow the prompt for the model to read a logged answer as its answer.

    That is what the template writes before an answer, or the closing of a mark that it opened.
    """
    opened, endings = opened_by(ids, prompt.tokenizer), []
    if prompt.chat and prompt.chat.reply[0].startswith(prompt.chat.parts[-1]):
        endings.append(prompt.chat.reply[0].removeprefix(prompt.chat.parts[-1]))
    if opened:
        endings.append(f"\n{opened[0]}/{opened[1:].strip()}\n\n")
    return next((e for e in endings if answer_start(f"{opened}{e}a") == len(opened + e)), "")


def boundaries(pieces: Sequence[str], text: str) -> list[int]:
    """Where each token starts in `text`, and where the last ends. `pieces` are them, decoded alone.

    Joined, the pieces may lack spaces, unknown characters and those that span tokens. White space
    goes to the token after it, and anything else to the last token that was not found.
    """
    starts, cursor, astray = [], 0, False
    for piece in pieces:
        word = piece.strip("\ufffd")
        if word.strip():
            word = word.strip()
            found = text.find(word, cursor, None if astray else cursor + _LOOK_AHEAD + len(word))
        else:
            found = cursor if word and text.startswith(word, cursor) else -1
        astray = found < 0
        starts.append(cursor if astray else cursor + len(text[cursor:found].rstrip()))
        cursor = cursor if astray else found + len(word)
    return [0, *[*starts, cursor][1:]]


def _is_wide(character: str) -> bool:
    """Of a script that is written without spaces."""
    return unicodedata.east_asian_width(character) in "WF"
