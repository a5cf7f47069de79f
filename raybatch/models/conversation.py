"""A row's messages become the prompt around its last user message, within the window.

A long conversation first loses its oldest turns after the system message, and then the end of the
last user message. Its other messages are cut only if they would leave that message less than a
quarter of the window. A final assistant message is dropped, because it is the answer.
"""

import bisect
import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raybatch.models.chat import ANY_MARK, MARK, Chat, TemplateError
from raybatch.models.prompt import Prompt
from raybatch.models.text_tokenizer import TextTokenizer

_INSTRUCTIONS = ("system", "developer")
_TEXT_SHARE = 4  # other messages are cut before the text gets under this part of the window


@dataclass(frozen=True)
class _Part:
    """A message, or one tool call of the message before it, whose content is the arguments."""

    role: str
    content: str
    call_id: str = ""  # of the call that it makes or answers
    tool: str | None = None  # the name that it calls


@dataclass(frozen=True)
class _Turn:
    part: _Part  # with no more of its content than could fit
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
    starts = [place for place, turn in enumerate(turns) if turn.part.role == "user"]
    first = bisect.bisect_left(starts, True, key=lambda start: fits(without(start)))
    if first < len(starts):
        return without(starts[first]), True

    shortest, places = without(len(turns)), len(prompt.message) - 1
    own = len(words.text_ids(" ", words.enough_of(text, prompt.window)))
    wanted = places * max(1, min(own, prompt.window // _TEXT_SHARE // places))
    if (excess := shortest.size + wanted - prompt.window) > 0:
        # Arguments that are cut are no object, and the template spells them at another length.
        closing = [replace(turn, is_quoted=True) if turn.part.tool else turn for turn in closing]
        respelled = _prompt_among(opening, closing, prompt, words).size - shortest.size
        cut = _cut([*opening, *closing], excess + respelled)
        shortest = _prompt_among(cut[: len(opening)], cut[len(opening) :], prompt, words)
    if shortest.room < 1:
        raise TemplateError("leaves no room for the text; raise max_input_tokens")
    return shortest, bool(history) or excess > 0


def _divide(messages: str) -> tuple[list[_Part], list[_Part], list[_Part]]:
    """The opening instructions, the turns up to the last user message, and those after it."""
    try:
        listed = json.loads(messages)
        if listed and listed[-1]["role"] == "assistant":
            listed.pop()  # that is the answer
        parts = [part for message in listed for part in _parts(message)]
        last = max(place for place, part in enumerate(parts) if part.role == "user")
        # This raises for a value that is no string, or that holds a lone surrogate.
        "".join(p.role + p.content + p.call_id + (p.tool or "") for p in parts).encode()
    except (ValueError, TypeError, KeyError) as error:
        raise TemplateError("needs messages of a role and a text, and one from a user") from error
    first = next(n for n, part in enumerate(parts) if part.role not in _INSTRUCTIONS)
    return parts[:first], parts[first:last], parts[last + 1 :]


def _parts(message: dict[str, Any]) -> list[_Part]:
    parts = [_Part(message["role"], message["content"] or "", message.get("tool_call_id", ""))]
    for call in message.get("tool_calls", ()):
        function = call["function"]
        parts.append(
            _Part("assistant", function["arguments"], call.get("id", ""), function["name"])
        )
    return parts


def _latest(history: list[_Part], words: TextTokenizer, window: int) -> list[_Turn]:
    """The last turns, as far back as could fit, so that a long history is not tokenised."""
    turns, room = [], window
    for message in reversed(history):
        turns.append(_read(message, words, window))
        if (room := room - len(turns[-1].ids)) < 0:
            break
    return turns[::-1]


def _read(part: _Part, words: TextTokenizer, window: int) -> _Turn:
    def is_plain(text: str) -> bool:
        is_odd = words.spells_unknown(text) or ANY_MARK.search(text)
        return not is_odd and not words.count_special(words.encode(text))

    content = words.enough_of(part.content, window)
    if not all(map(is_plain, filter(None, (part.role, part.call_id, part.tool)))):
        raise TemplateError("cannot take a role, a tool or an id that spells a special token")
    # The template writes arguments as JSON of its own, which undoes any escapes.
    is_safe = is_plain(content) and (part.tool is None or is_plain(_respelled(content)))
    is_quoted = not (len(content) == len(part.content) and is_safe)
    return _Turn(replace(part, content=content), words.text_ids("\n", content), is_quoted)


def _arguments(content: str) -> dict[str, Any]:
    """Templates take an object."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(arguments := json.loads(content or "{}"), dict):
            return arguments
    return {"input": content}


def _respelled(content: str) -> str:
    spelled = json.dumps(_arguments(content), ensure_ascii=False)
    return spelled.encode(errors="replace").decode()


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
    earlier, later = _messages(before, 0), _messages(after, len(before))
    chat = Chat.around(earlier, prompt.message, later, prompt.tokenizer, prompt.chat_arguments)
    quoted = {name: turn.ids for name, turn in turns.items() if turn.is_quoted}
    return prompt.within(replace(chat, quoted=quoted), words)


def _messages(turns: Sequence[_Turn], first: int) -> list[dict[str, Any]]:
    """As chat templates take them. The marks of the quoted ones are numbered from `first`."""
    messages: list[dict[str, Any]] = []
    for place, turn in enumerate(turns, first):
        part = turn.part
        content = MARK.format(place) if turn.is_quoted else part.content
        if part.tool is None:
            answered = {"tool_call_id": part.call_id} if part.call_id else {}
            messages.append({"role": part.role, "content": content, **answered})
        else:
            function = {"name": part.tool, "arguments": _arguments(content)}
            call = {"id": part.call_id} if part.call_id else {}
            calls = messages[-1].setdefault("tool_calls", [])
            calls.append(call | {"type": "function", "function": function})
    return messages
