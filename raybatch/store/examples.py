"""The most unusual rows of each score file, kept so that a report needs no corpus.

They hold users' text, so they lie apart from `scores/`, which people share.
"""

import pyarrow as pa

from raybatch.store.output import Output
from raybatch.store.sidecars import Sidecar

EXAMPLES = Sidecar("examples", format=1)


def write_examples(output: Output, part: str, examples: pa.Table) -> str:
    """Returns their checksum, for the score file to hold."""
    return EXAMPLES.write(output, part, examples)


def read_examples(output: Output, part: str) -> pa.Table | None:
    """None if they were deleted, or the score file is from before examples were kept."""
    try:
        return EXAMPLES.read(output, part)
    except FileNotFoundError:
        return None
