"""Texts become token ids: prompted, cut to the model's window, and permuted if asked."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from transformers import PreTrainedTokenizerBase

from raybatch.errors import JobError
from raybatch.models.chat import Chat

PLACEHOLDER = "{text}"
MOST_WINDOWS = 256  # of one row
_CHARACTERS_A_TOKEN = 8  # generous, so that the first piece of a long text usually fills the window
_UNSETTLED_TOKENS = 32  # the last tokens of a piece may change with the characters that follow


@dataclass(frozen=True)
class Row:
    ids: list[int]
    truncated: bool


class Prompt:
    """An ordinary row is tokenised whole, so its ids are the tokenizer's own.

    A row that must be cut or permuted, or that spells a special token, is put together from the
    ids of the prompt's parts and of the text, so that only the text is touched.
    """

    def __init__(
        self, template: str, tokenizer: PreTrainedTokenizerBase, window: int, *, chat: bool = False
    ) -> None:
        self.tokenizer, self._window = tokenizer, window
        self._parts = template.split(PLACEHOLDER)
        if len(self._parts) == 1:
            raise JobError(
                f"The prompt {template!r} has no {PLACEHOLDER}. Say where the text goes."
            )
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._special = (added | set(tokenizer.all_special_ids)) - {tokenizer.unk_token_id}
        self._chat = Chat.around(self._parts, tokenizer) if chat else None
        if self._chat:
            self._parts = self._chat.parts
            self._special |= self._chat.control_tokens - {tokenizer.unk_token_id}
        self._part_ids = self._tokenise_parts()
        fixed = [token for ids in self._part_ids for token in ids]
        self._special_count = self._count_special(fixed)
        self._room = (window - len(fixed)) // (len(self._parts) - 1)
        if self._room < 1:
            raise JobError(
                f"The prompt takes {len(fixed)} of the window's {window} tokens, which leaves no "
                "room for the text. Shorten the prompt or raise `max_input_tokens`."
            )

    def fill(self, texts: Sequence[str], permute_seed: int | None = None) -> list[Row]:
        texts = [self._enough_of(self._chat.trim(text) if self._chat else text) for text in texts]
        if permute_seed is not None or not texts:
            return [self._assemble(text, permute_seed) for text in texts]
        filled = [text.join(self._parts) for text in texts]
        whole = self.tokenizer(filled, add_special_tokens=not self._chat, verbose=False)
        return [
            Row(ids, truncated=False) if self._is_ordinary(text, ids) else self._assemble(text)
            for text, ids in zip(texts, whole["input_ids"], strict=True)
        ]

    def later_windows(self, text: str, permute_seed: int | None) -> tuple[list[list[int]], bool]:
        """The inputs that cover what `fill` cuts off, and whether they reach the text's end.

        They are as few as can be, and overlap evenly so that each is full.
        """
        text = self._enough_of(self._chat.trim(text) if self._chat else text, MOST_WINDOWS)
        whole = self._text_ids(self._parts[0], text)
        own = whole[: MOST_WINDOWS * self._room]
        gaps, windows = math.ceil(len(own) / self._room) - 1, []
        for number in range(1, gaps + 1):
            start = number * (len(own) - self._room) // gaps
            piece = _permuted(own[start : start + self._room], permute_seed)
            first, *others = self._part_ids
            windows.append(first + [token for after in others for token in piece + after])
        return windows, len(own) == len(whole)

    def _enough_of(self, text: str, windows: int = 1) -> str:
        """The text, or a start of it that overfills the windows."""
        tokens = windows * self._window + _UNSETTLED_TOKENS
        size = tokens * _CHARACTERS_A_TOKEN
        while size < len(text) and len(self._encode(text[:size], as_text=True)) <= tokens:
            size *= 4
        return text[:size]

    def _is_ordinary(self, text: str, ids: list[int]) -> bool:
        spells_unknown = self.tokenizer.unk_token and self.tokenizer.unk_token in text
        spells_special = self._count_special(ids) != self._special_count
        return len(ids) <= self._window and not spells_special and not spells_unknown

    def _assemble(self, text: str, permute_seed: int | None = None) -> Row:
        ids, truncated = list(self._part_ids[0]), False
        for before, after in zip(self._parts[:-1], self._part_ids[1:], strict=True):
            own = self._text_ids(before, text)
            truncated |= len(own) > self._room
            ids += _permuted(own[: self._room], permute_seed) + after
        return Row(ids, truncated)

    def _text_ids(self, before: str, text: str) -> list[int]:
        context = before.removesuffix(" ")
        own = self._continue(context, before[len(context) :] + text, as_text=True)
        return self._spell_out_special(own)

    def _tokenise_parts(self) -> list[list[int]]:
        """The ids around each place for the text, with the tokens that open and close an input."""
        # A space before the text belongs to the text's first subword.
        first, *others = [part.removesuffix(" ") for part in self._parts[:-1]] + self._parts[-1:]
        parts = [self._encode(first), *(self._continue("a", part) for part in others)]
        if self._chat:  # a chat template writes those tokens itself
            return parts
        bare, wrapped = self._encode("a"), self.tokenizer.encode("a")
        start = wrapped.index(bare[0])
        parts[0] = wrapped[:start] + parts[0]
        parts[-1] = parts[-1] + wrapped[start + len(bare) :]
        return parts

    def _continue(self, context: str, text: str, *, as_text: bool = False) -> list[int]:
        """The ids of `text` where it follows `context`, or alone if a subword would span both."""
        head, both = (self._encode(piece, as_text=as_text) for piece in (context, context + text))
        if both[: len(head)] == head:
            return both[len(head) :]
        return self._encode(text, as_text=as_text)

    def _encode(self, text: str, *, as_text: bool = False) -> list[int]:
        return self.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )

    def _spell_out_special(self, ids: list[int]) -> list[int]:
        """`split_special_tokens` misses a chat's `<think>`, and T5's `</s>`, a subword too."""
        spelled: list[int] = []
        for token in ids:
            if token in self._special:
                for character in self.tokenizer.convert_ids_to_tokens(token):
                    spelled += self._spell(character)
            else:
                spelled.append(token)
        return spelled

    def _spell(self, character: str) -> list[int]:
        if "!" <= character <= "~":  # its own token in any vocabulary; encoding may add a space
            return [cast(int, self.tokenizer.convert_tokens_to_ids(character))]
        return self._encode(character, as_text=True)

    def _count_special(self, ids: list[int]) -> int:
        return sum(token in self._special for token in ids)


def _permuted(ids: list[int], seed: int | None) -> list[int]:
    if seed is not None:
        random.Random(repr((seed, ids))).shuffle(ids)
    return ids
