"""A row's messages become the prompt around its last user message, within the window."""

import bisect
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raybatch.models.chat import ANY_MARK, MARK, Chat, Message, TemplateError
from raybatch.models.prompt import Prompt
from raybatch.models.text_tokenizer import TextTokenizer

_INSTRUCTIONS = ("system", "developer")
_TEXT_SHARE = 4  # other messages are cut before the text gets under this part of the window


@dataclass(frozen=True)
class _Turn:
    role: str
    content: str
    ids: list[int]  # of the content, as text
    is_quoted: bool  # whether `ids` must take the content's place in the template


def prompt_for(
    messages: str, text: str, prompt: Prompt, words: TextTokenizer
) -> tuple[Prompt, bool]:
    """The prompt for `text` among these messages, and whether any of the others lost something."""
    head, history, tail = _divide(messages)
    opening, closing = ([_read(m, words, prompt.window) for m in part] for part in (head, tail))
    turns = _latest(history, words, prompt.window)

    def without(dropped: int) -> Prompt:
        return _prompt_among([*opening, *turns[dropped:]], closing, prompt, words)

    def fits(candidate: Prompt) -> bool:
        return candidate.room > 0 and not candidate.fill([text])[0].truncated

    if len(turns) == len(history) and fits(whole := without(0)):
        return whole, False
    # What is kept starts with a user's message, as many templates demand.
    starts = [place for place, turn in enumerate(turns) if turn.role == "user"]
    first = bisect.bisect_left(starts, True, key=lambda start: fits(without(start)))
    if first < len(starts):
        return without(starts[first]), True

    shortest, places = without(len(turns)), len(prompt.message) - 1
    own = len(words.text_ids(" ", words.enough_of(text, prompt.window)))
    wanted = places * max(1, min(own, prompt.window // _TEXT_SHARE // places))
    if (excess := shortest.size + wanted - prompt.window) > 0:
        cut = _cut([*opening, *closing], excess)
        shortest = _prompt_among(cut[: len(opening)], cut[len(opening) :], prompt, words)
    if shortest.room < 1:
        raise TemplateError("leaves no room for the text; raise max_input_tokens")
    return shortest, bool(history) or excess > 0


def _divide(messages: str) -> tuple[list[Message], list[Message], list[Message]]:
    """The opening instructions, the turns up to the last user message, and those after it."""
    try:
        listed = [{"role": m["role"], "content": m["content"] or ""} for m in json.loads(messages)]
        last = max(place for place, message in enumerate(listed) if message["role"] == "user")
        # This raises for a value that is no string, or that holds a lone surrogate.
        "".join(value for message in listed for value in message.values()).encode()
    except (ValueError, TypeError, KeyError) as error:
        raise TemplateError("needs messages of a role and a text, and one from a user") from error
    first = next(n for n, message in enumerate(listed) if message["role"] not in _INSTRUCTIONS)
    end = len(listed) - (listed[-1]["role"] == "assistant")  # that is the answer
    return listed[:first], listed[first:last], listed[last + 1 : end]


def _latest(history: list[Message], words: TextTokenizer, window: int) -> list[_Turn]:
    """The last turns, as far back as could fit, so that a long history is not tokenised."""
    turns, room = [], window
    for message in reversed(history):
        turns.append(_read(message, words, window))
        if (room := room - len(turns[-1].ids)) < 0:
            break
    return turns[::-1]


def _read(message: Message, words: TextTokenizer, window: int) -> _Turn:
    def is_plain(text: str) -> bool:
        is_odd = words.spells_unknown(text) or ANY_MARK.search(text)
        return not is_odd and not words.count_special(words.encode(text))

    role, content = message["role"], words.enough_of(message["content"], window)
    if not is_plain(role):
        raise TemplateError("cannot take a role that spells a special token")
    is_whole = len(content) == len(message["content"])
    return _Turn(role, content, words.text_ids("\n", content), not (is_whole and is_plain(content)))


def _cut(turns: list[_Turn], excess: int) -> list[_Turn]:
    """With `excess` fewer tokens. The longest gives way first."""
    turns = list(turns)
    for place, turn in sorted(enumerate(turns), key=lambda pair: -len(pair[1].ids)):
        if excess > 0:
            turns[place] = replace(turn, ids=turn.ids[:-excess], is_quoted=True)
            excess -= len(turn.ids)
    return turns


def _prompt_among(
    before: Sequence[_Turn], after: Sequence[_Turn], prompt: Prompt, words: TextTokenizer
) -> Prompt:
    turns = {str(place): turn for place, turn in enumerate([*before, *after])}
    messages = [
        {"role": turn.role, "content": MARK.format(name) if turn.is_quoted else turn.content}
        for name, turn in turns.items()
    ]
    place = len(before)
    chat = Chat.around(messages[:place], prompt.message, messages[place:], prompt.tokenizer)
    quoted = {name: turn.ids for name, turn in turns.items() if turn.is_quoted}
    return prompt.within(replace(chat, quoted=quoted), words)
