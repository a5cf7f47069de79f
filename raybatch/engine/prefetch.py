"""Tokenising ahead of time, in another thread, so that a GPU does not wait for it."""

import threading
from collections import ChainMap, deque
from collections.abc import Sequence

from raybatch.models.prompt import Prompt, Row

Key = tuple[str, int | None]  # a text, and the seed that permutes it


class Prefetcher:
    """A prompt that remembers its last two preparations: the shard at work, and the next."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._prepared: deque[dict[Key, Row]] = deque(maxlen=2)
        self._tokenising = threading.Lock()  # a tokenizer keeps each call's options in itself

    def prepare(self, texts: Sequence[str], seed: int | None) -> None:
        self._prepared.append(self._tokenise(texts, seed))

    def fill(self, texts: Sequence[str], seed: int | None) -> list[Row]:
        rows = ChainMap({}, *self._prepared.copy())
        if new := [text for text in texts if (text, seed) not in rows]:
            rows.update(self._tokenise(new, seed))
        return [rows[text, seed] for text in texts]

    def _tokenise(self, texts: Sequence[str], seed: int | None) -> dict[Key, Row]:
        with self._tokenising:
            rows = self._prompt.fill(texts, seed)
        return {(text, seed): row for text, row in zip(texts, rows, strict=True)}
