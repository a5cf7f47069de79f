"""A row's key: a hash of its content, and nothing of its file, position or id."""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

KEY = pa.binary(16)


def row_keys(
    texts: Sequence[str | None],
    permutation_seed: int | None = None,
    pairs: Sequence[str | None] | None = None,
) -> pa.Array:
    """Null for a null text. A permuted text is other content than the text itself."""
    salt = b"" if permutation_seed is None else f"p{permutation_seed}".encode()

    def key(text: str, pair: str | None) -> bytes:
        content = text.encode() + b"\xff" + pair.encode() if pair else text.encode()  # not UTF-8
        return hashlib.blake2b(content, digest_size=16, salt=salt).digest()

    rows = zip(texts, pairs or [None] * len(texts), strict=True)
    return pa.array([None if text is None else key(text, pair) for text, pair in rows], KEY)


def with_context(keys: pa.Array, *columns: Sequence[str | None]) -> pa.Array:
    """The keys of rows that may also have earlier messages or a logged answer.

    Only the second half changes, so rows with one text are still sampled and held out together.
    """

    def key(own: bytes | None, *context: str | None) -> bytes | None:
        if own is None or not any(context):
            return own
        return (
            own[:8] + hashlib.blake2b(json.dumps(context).encode(), digest_size=8, key=own).digest()
        )

    return pa.array([key(*row) for row in zip(keys.to_pylist(), *columns, strict=True)], KEY)


def as_numbers(keys: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """The first half of each key: a uniform number to partition and to sample by."""
    if isinstance(keys, pa.ChunkedArray):
        keys = keys.combine_chunks()
    if not len(keys):
        return np.empty(0, np.uint64)
    return np.frombuffer(keys.buffers()[1], "<u8", 2 * len(keys), 16 * keys.offset)[::2]
