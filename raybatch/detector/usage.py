"""How the fit rows write: their words and pairs of words as hashes, their forms and lengths."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from raybatch.detector.forms import GIBBERISH, LANGUAGE, SYMBOLS, SYNTAX, forms_of, language_of
from raybatch.groups.words import hash_of, words_of

VERSION = 2  # raise it whenever the same rows would give other arrays
USUAL_SHARE = 0.002  # of the fit rows, from which a form is theirs, and no pattern's misfire
LANGUAGE_SHARE = 0.02  # from which a language is theirs: short texts are often taken for another
TOLD_SHARE = 0.3  # of the fit rows must have a language that can be told, for another to be new
FOREIGN_WORDS = 0.4  # the least share of a foreign text's words that the fit rows lack
EDGE = 0  # stands for the word before a text's first, and after its last
_FORM = "form."
_NO_PROSE = {*SYNTAX, SYMBOLS, GIBBERISH}


@dataclass(frozen=True)
class Usage:
    words: frozenset[int]
    pairs: frozenset[int]
    forms: Mapping[str, float]  # the share of the rows that has each, if it is usual
    lengths: tuple[float, float]  # in words: few rows are shorter than one or longer than the other

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self | None:
        if "words" not in arrays:
            return None
        shares = {n.removeprefix(_FORM): v for n, v in arrays.items() if n.startswith(_FORM)}
        forms = {name: share.item() for name, share in shares.items() if share >= USUAL_SHARE}
        words, pairs = (frozenset(arrays[name].tolist()) for name in ("words", "pairs"))
        return cls(words, pairs, forms, tuple(arrays["lengths"].tolist()))

    def unknown_share(self, words: Sequence[str]) -> float:
        return sum(hash_of(word) not in self.words for word in words) / max(1, len(words))

    def foreign_language(self, texts: Sequence[str]) -> str | None:
        """The language of most of these texts, if it is none of the fit rows'.

        Code, numbers and noise have no language, and neither have keywords that the fit rows use.
        """
        forms = [set(forms_of(text, words_of(text))) for text in texts]
        prose = [t for t, of in zip(texts, forms, strict=True) if of.isdisjoint(_NO_PROSE)]
        text = "\n".join(prose)
        if 2 * len(prose) <= len(texts) or not (language := language_of(text)):
            return None
        is_usual = self.forms.get(f"{LANGUAGE} ({language})", 0) >= LANGUAGE_SHARE
        told = sum(share for form, share in self.forms.items() if form.startswith(LANGUAGE))
        scripts = {form for form in forms_of(text, []) if form.startswith("another script")}
        is_told_apart = told >= TOLD_SHARE or scripts - self.forms.keys()
        is_unknown = self.unknown_share(words_of(text)) >= FOREIGN_WORDS
        return language if is_told_apart and is_unknown and not is_usual else None


def learn(texts: Sequence[str]) -> dict[str, np.ndarray]:
    """The arrays that a detector saves. They hold no readable text."""
    words, pairs, forms, lengths = set[int](), set[int](), Counter[str](), []
    for text in texts:
        spelled = words_of(text)
        words.update(hashes := list(map(hash_of, spelled)))
        pairs.update(pairs_of(hashes))
        forms.update(forms_of(text, spelled))
        lengths.append(len(spelled))
    arrays: dict[str, np.ndarray] = {
        "words": np.array(sorted(words), np.uint32),
        "pairs": np.array(sorted(pairs), np.uint32),
        "lengths": np.quantile(lengths, [USUAL_SHARE, 1 - USUAL_SHARE]),
    }
    return arrays | {_FORM + name: np.array(rows / len(texts)) for name, rows in forms.items()}


def pairs_of(hashes: Iterable[int]) -> list[int]:
    return [pair(*both) for both in pairwise([EDGE, *hashes, EDGE])]


def pair(first: int, second: int) -> int:
    return (first * 0x9E3779B1 + second) & 0xFFFFFFFF
