"""Texts and their pairs become token ids, and a batch of those becomes tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from raybatch.errors import JobError
from raybatch.models.prompt import PLACEHOLDER, Prompt, permuted
from raybatch.models.windows import Window, divide
from raybatch.text import with_pair

Ids = list[int]


@dataclass(frozen=True)
class Input:
    ids: Ids
    types: Ids | None  # the segment of each token, for a model that reads them
    truncated: bool
    is_pair: bool
    has_text: bool  # a tokenizer may drop every character of a text
    answer: "Input | None" = None  # the logged one, for a model that reads it


@dataclass(frozen=True)
class Frame:
    """An input's special tokens, with None in the place of each text."""

    ids: list[int | None]
    types: Ids | None

    @classmethod
    def of(cls, tokenizer: PreTrainedTokenizerBase, texts: int) -> "Frame":
        """What the tokenizer puts around one text, or around two."""
        sample = tokenizer(*["a"] * texts, return_special_tokens_mask=True)
        own = [place for place, added in enumerate(sample["special_tokens_mask"]) if not added]
        starts = own[:: len(own) // texts]
        places = [p for p in range(len(sample["input_ids"])) if p in starts or p not in own]
        types = sample.get("token_type_ids")
        return cls(
            [None if place in starts else sample["input_ids"][place] for place in places],
            types and [types[place] for place in places],
        )

    @property
    def size(self) -> int:
        return len(self.ids) - self.ids.count(None)

    def within(self, length: int) -> slice:
        """The text's own places in an input of one text."""
        before = self.ids.index(None)
        return slice(before, before + length - self.size)

    def fill(self, texts: Sequence[Ids], truncated: bool) -> Input:
        waiting = iter(texts)
        pieces = [next(waiting) if token is None else [token] for token in self.ids]
        ids = [token for piece in pieces for token in piece]
        types = self.types and [
            kind for kind, piece in zip(self.types, pieces, strict=True) for _ in piece
        ]
        return Input(ids, types, truncated, is_pair=len(texts) == 2, has_text=any(texts))


class Reader:
    """Without a frame for pairs, a pair is joined to its text with a space."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        window: int,
        single: Frame,
        pair: Frame | None = None,
    ) -> None:
        self.tokenizer, self.window = tokenizer, window
        self.single, self._pair = single, pair
        if window < (pair.size + 2 if pair else single.size + 1):
            raise JobError(f"A window of {window} tokens leaves no room for the text. Raise it.")
        # `Prompt` keeps special tokens out of a text, and tokenises no more of it than can fit.
        wrapping = Frame.of(tokenizer, 1)
        self._prompt = Prompt(PLACEHOLDER, tokenizer, window + wrapping.size + 1)
        before = wrapping.ids.index(None)
        self._unwrapped = slice(before, before - wrapping.size or None)

    def read(
        self, texts: Sequence[str], pairs: Sequence[str | None], permute_seed: int | None = None
    ) -> list[Input]:
        rows = [self._sides(text, pair) for text, pair in zip(texts, pairs, strict=True)]
        flat = [text for row in rows for text in row]
        ids = (row.ids[self._unwrapped] for row in self._prompt.fill(flat))
        return [self._frame([next(ids) for _ in row], permute_seed) for row in rows]

    def windows(
        self, text: str, pair: str | None, permute_seed: int | None
    ) -> tuple[list[Window[Input]], bool]:
        """The inputs that cover the text, and whether some of it lies past the last.

        Each side of a pair is divided in turn, beside the head of the other.
        """
        sides = self._sides(text, pair)
        frame = self._pair if self._pair and len(sides) == 2 else self.single
        ids = [row.ids[self._unwrapped] for row in self._prompt.fill(sides)]
        heads, inputs, is_cut = _cut(ids, self.window - frame.size), list[Window[Input]](), False
        for side, head in enumerate(heads):
            windows, has_more = divide(sides[side], max(1, len(head)), self._prompt.words)
            offset, is_cut = side * (len(text) + 1), is_cut or has_more
            for window in windows[side:]:  # the two sides' heads are one input
                filled = [*heads[:side], window.content, *heads[side + 1 :]]
                row = frame.fill([permuted(x[:], permute_seed) for x in filled], truncated=False)
                inputs.append(Window(row, offset + window.start, offset + window.stop))
        return inputs, is_cut

    def _sides(self, text: str, pair: str | None) -> list[str]:
        return [text, pair] if self._pair and pair is not None else [with_pair(text, pair)]

    def _frame(self, texts: list[Ids], permute_seed: int | None) -> Input:
        frame = self._pair if self._pair and len(texts) == 2 else self.single
        kept = _cut(texts, self.window - frame.size)
        truncated = kept != texts
        return frame.fill([permuted(ids, permute_seed) for ids in kept], truncated)


def _cut(texts: list[Ids], room: int) -> list[Ids]:
    """The longer of two texts gives way first, as with the tokenizers' own truncation."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = map(len, texts)
    first = room - min(second, room // 2) if first > second else min(first, room // 2)
    return [texts[0][:first], texts[1][: room - first]]


def collate(rows: Sequence[Input], padding: int, device: torch.device) -> dict[str, Tensor]:
    """A model's arguments. Padding goes on the right, where it moves no token's position."""
    longest = max(len(row.ids) for row in rows)

    def padded(lists: list[Ids], value: int) -> Tensor:
        return torch.tensor([x + [value] * (longest - len(x)) for x in lists], device=device)

    batch = {
        "input_ids": padded([row.ids for row in rows], padding),
        "attention_mask": padded([[1] * len(row.ids) for row in rows], 0),
    }
    if types := [row.types for row in rows if row.types is not None]:
        batch["token_type_ids"] = padded(types, 0)
    return batch
