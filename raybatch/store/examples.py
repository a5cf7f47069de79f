"""The most unusual rows of each score file, and some fit rows, so that a report needs no corpus.

They hold users' text, so they lie apart from `scores/` and `detector/`, which people share.
"""

import pyarrow as pa

from raybatch import files
from raybatch.errors import DamagedError
from raybatch.store.output import Output
from raybatch.store.sidecars import Sidecar
from raybatch.store.tables import read_table, serialised

EXAMPLES = Sidecar("examples", format=1)
VERSION = 2  # of their content: raise it, and the next run writes the score files again
FIT_EXAMPLES = "fit_examples.arrow"


def write_examples(output: Output, part: str, examples: pa.Table) -> str:
    """Returns their checksum, for the score file to hold."""
    return EXAMPLES.write(output, part, examples)


def read_examples(output: Output, part: str) -> pa.Table | None:
    """None if they were deleted, or the score file is from before examples were kept."""
    try:
        return EXAMPLES.read(output, part)
    except FileNotFoundError:
        return None


def write_fit_examples(output: Output, detector: str, rows: pa.Table) -> None:
    """`detector` is the identity of the one in whose space their vectors lie."""
    content = serialised(rows.replace_schema_metadata({"detector": detector}))
    files.publish(output.path(FIT_EXAMPLES), content)


def read_fit_examples(output: Output, detector: str) -> pa.Table | None:
    """None if they are missing, damaged or another detector's."""
    try:
        rows = read_table(output.path(FIT_EXAMPLES))
    except (FileNotFoundError, DamagedError):
        return None
    return rows if (rows.schema.metadata or {}).get(b"detector") == detector.encode() else None
