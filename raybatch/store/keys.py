"""A row's key: a hash of its content, and nothing of its file, position or id."""

import hashlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

KEY = pa.binary(16)


def row_keys(texts: Iterable[str | None], permutation_seed: int | None = None) -> pa.Array:
    """Null for a null text. A permuted text is other content than the text itself."""
    salt = b"" if permutation_seed is None else f"p{permutation_seed}".encode()
    return pa.array(
        [
            None
            if text is None
            else hashlib.blake2b(text.encode(), digest_size=16, salt=salt).digest()
            for text in texts
        ],
        KEY,
    )


def as_numbers(keys: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """The first half of each key: a uniform number to partition and to sample by."""
    if isinstance(keys, pa.ChunkedArray):
        keys = keys.combine_chunks()
    if not len(keys):
        return np.empty(0, np.uint64)
    return np.frombuffer(keys.buffers()[1], "<u8", 2 * len(keys), 16 * keys.offset)[::2]
