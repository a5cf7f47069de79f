"""A text's words. Rows are compared by their words' hashes, so that no text need be kept."""

import zlib
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

MOST_WORDS = 5  # that name a group
LONG_WORD, LONGEST_COUNTED = 6, 10  # letters
# In Chinese and Japanese, which have no spaces, each character stands for a word.
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|[^\W\p{Han}\p{Hiragana}\p{Katakana}]+")


class _Spacing(dict[int, str]):
    """A table for `str.translate`, after which white space alone sets a text's words apart."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        words = len(_WORD.findall(character * 2))
        self[code] = (" ", character, f" {character} ")[words]
        return self[code]


_SPACING = _Spacing()


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def words_of_all(texts: Iterable[str]) -> pa.LargeListArray:
    """As `words_of` each text, with no Python for each."""
    spaced = map(str.translate, map(str.lower, texts), repeat(_SPACING))
    pieces = pc.ascii_split_whitespace(pa.array(list(spaced), pa.large_string()))
    is_word = (
        np.asarray(pc.binary_length(pieces.values)) > 0
    )  # a space at an end gives an empty one
    offsets = np.append(0, is_word.cumsum())[np.asarray(pieces.offsets)]
    return pa.LargeListArray.from_arrays(offsets, pieces.values.filter(is_word))


def distinct_hashes(words: pa.LargeListArray) -> pa.LargeListArray:
    """The `hash_of` each row's words, once each and in ascending order."""
    coded = words.values.cast(pa.large_binary()).dictionary_encode()
    known = np.fromiter(map(zlib.crc32, np.asarray(coded.dictionary, object)), np.int64)
    pairs = np.sort(
        np.asarray(words.value_parent_indices()) << 32 | known[np.asarray(coded.indices)]
    )
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    offsets = np.searchsorted(pairs, np.arange(len(words) + 1) << 32)
    return pa.LargeListArray.from_arrays(offsets, pairs.astype(np.uint32))


def hash_of(word: str) -> int:
    return zlib.crc32(word.encode())


def long_words(texts: Iterable[str], known: Container[int]) -> list[int]:
    """The hashes of the words that say what texts in a foreign language are about.

    Their commonest words only tell the language, and in most languages those are short. So these
    are the long words that several texts have and that are not `known`, the longer the better.
    """
    counts = Counter(word for text in texts for word in dict.fromkeys(words_of(text)))
    shared = (word for word in counts if counts[word] > 1 and hash_of(word) not in known)
    words = [word for word in shared if len(word) >= LONG_WORD and word.isalpha()]
    words.sort(key=lambda word: -counts[word] * min(len(word), LONGEST_COUNTED) ** 2)
    return list(map(hash_of, words[:MOST_WORDS]))


def spelled(hashes: Sequence[int], texts: Iterable[str]) -> list[str]:
    """The words of `texts` that have these hashes, in their order."""
    known = {hash_of(word): word for text in texts for word in words_of(text)}
    return [known[number] for number in hashes if number in known]
