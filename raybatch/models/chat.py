"""A prompt as a user's message in the tokenizer's chat template.

The template is rendered once, around a mark that stands for the text. So no text passes through
Jinja, and the template's words become part of the prompt, which no cut or permutation touches.
"""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, cast

from transformers import PreTrainedTokenizerBase

from raybatch.errors import JobError

_MARK = "\ue000Text\ue001"  # characters for private use, which no template holds
# Some templates print today's date, which would give a row new scores every day. A template can be
# given data but no function, so a macro takes the place of transformers' clock.
_DAY = datetime.datetime(2024, 7, 26)
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{_DAY:%{code}}')" for code in "aAbBdHIjmMpSyY")
    + " | replace('%-d', '26') }}{% endmacro %}\n"
)


@dataclass(frozen=True)
class Chat:
    parts: list[str]  # what stands before, between and after the places for the text
    trims_start: bool  # whether the template would strip white space from the text
    trims_end: bool
    control_tokens: frozenset[int]  # added tokens that it uses, special or not, as <think>

    @classmethod
    def around(cls, message: Sequence[str], tokenizer: PreTrainedTokenizerBase) -> Self:
        """`message` is split at the places for the text, as `parts` are."""
        name = tokenizer.name_or_path
        if not tokenizer.chat_template:
            raise JobError(f"{name} has no chat template. Remove `model.chat`.")
        parts, spaced = (
            _render(mark.join(message), tokenizer).split(_MARK) for mark in (_MARK, f" {_MARK} ")
        )
        if len(parts) != len(message):
            raise JobError(
                f"The chat template of {name} drops, repeats or rewrites a user's message. "
                "Remove `model.chat`, and write the template's words in `model.prompt`."
            )
        template = tokenizer.get_chat_template()
        control = frozenset(
            index
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and token.content in template
        )
        return cls(parts, spaced[0] == parts[0], spaced[-1] == parts[-1], control)

    def trim(self, text: str) -> str:
        text = text.lstrip() if self.trims_start else text
        return text.rstrip() if self.trims_end else text


def _render(message: str, tokenizer: PreTrainedTokenizerBase) -> str:
    try:
        rendered = tokenizer.apply_chat_template(
            [{"role": "user", "content": message}],
            tokenize=False,
            add_generation_prompt=True,
            chat_template=_STOPPED_CLOCK + tokenizer.get_chat_template(),
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise JobError(
            f"The chat template of {tokenizer.name_or_path} fails on one message from a user: "
            f"{error}. Remove `model.chat`, and write the template's words in `model.prompt`."
        ) from error
    return cast(str, rendered)
