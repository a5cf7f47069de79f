"""When a row arrived: a timestamp, a date, ISO 8601 text, or a count of time units since 1970."""

import contextlib
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TIME = pa.timestamp("us", "UTC")
_LATEST_S = 1e11  # the year 5138 in seconds, and 1973 in the next finer unit


def in_utc(values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Null for a value that is no time. One with no zone is taken to be in UTC."""
    if pa.types.is_integer(values.type) and 19_000_101 <= (pc.max(values).as_py() or 0) < 10**8:
        values = values.cast(pa.string())  # dates such as 20260301, and not the seconds of 1970
    kind = values.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        found = values.cast(TIME, safe=False)
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        found = _counted(values.cast(pa.float64(), safe=False).to_numpy())
    elif pa.types.is_string(kind):
        found = _counted(np.array([_number(text) for text in values.to_pylist()], float))
    else:
        found = pa.nulls(len(values), TIME)
    seconds = pc.divide(found.cast(pa.int64()), 10**6)
    is_known = pc.and_(pc.greater(seconds, 0), pc.less(seconds, int(_LATEST_S)))  # 0 means "none"
    return pa.chunked_array(pc.if_else(is_known, found, pa.scalar(None, TIME)), TIME)


def _counted(numbers: np.ndarray) -> pa.Array:
    """Each in the coarsest of seconds, milli-, micro- and nanoseconds that gives a likely year."""
    is_time = (numbers > 0) & (numbers < _LATEST_S * 1e9)
    numbers = np.where(is_time, numbers, 1)
    finer = sum(numbers >= _LATEST_S * 1000**step for step in range(3))
    return pa.array(np.rint(numbers * 1e6 / 1000.0**finer).astype(np.int64), TIME, mask=~is_time)


def _number(text: str | None) -> float:
    text = (text or "").strip()
    with contextlib.suppress(ValueError):
        if not (len(text) == 8 and text.isdigit()):  # ISO's date with no dashes
            return float(text)
    try:
        moment = datetime.fromisoformat(text.upper().removesuffix(" UTC"))
    except ValueError:
        return np.nan
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return seconds if seconds < _LATEST_S else np.nan
