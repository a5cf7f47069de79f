"""A slice's value: as the report holds it, and as `raybatch rows --slice` takes it."""

import json
import math
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raybatch.text import one_line, shortened

CHARACTERS = 100


def whole_values(column: pa.Array | pa.ChunkedArray) -> list[Any]:
    """Numbers, booleans, null or texts, so that JSON can hold them."""
    if pa.types.is_temporal(column.type) and not pa.types.is_interval(column.type):
        column = pc.cast(column, pa.string())
    return list(map(_plain, column.to_pylist()))


def shown(value: Any) -> Any:
    return shortened(value, CHARACTERS) if isinstance(value, str) else value


def slice_option(column: str, value: Any) -> str:
    """The argument of `--slice`, not yet quoted for a shell."""
    return f"{column}={spelled_value(value)}"


def spelled_value(value: Any) -> str:
    """A text as it is. Any other value is JSON, as is a text that could be misread."""
    value = _plain(value)
    if isinstance(value, str) and value not in ("", "null") and not value.startswith('"'):
        return value if one_line(value) == value else json.dumps(value)
    return json.dumps(value)


def is_spelled_by(value: Any, spelling: str) -> bool:
    """Whether a user means this one of `whole_values`. A spelling that ends in `…` is a start."""
    if value is None or spelling in ("", "null"):
        return spelling in ("", "null") if value is None else value == spelling == ""
    if isinstance(value, bool):
        return spelling.lower() == json.dumps(value)
    with suppress(ValueError):
        if not isinstance(value, str):
            # A whole number may be too long for a float.
            return bool(value == (int if spelling.lstrip("-").isdecimal() else float)(spelling))
        if spelling.startswith('"'):
            spelling = json.loads(spelling)
    return isinstance(value, str) and spelling in (value, shortened(value, max(1, len(spelling))))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int) else str(value)
