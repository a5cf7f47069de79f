"""Rows as a file or for a terminal. Users' text stays text in each."""

import csv
import json
import logging
import math
import re
import tempfile
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import files
from raybatch.errors import JobError, access_error
from raybatch.report.explain.unsupported import BESIDE_SPANS, sentences_of
from raybatch.report.wording import number
from raybatch.text import guarded, one_line

log = logging.getLogger("raybatch")

EXCEL_CHARACTERS = 32_767  # of a cell
ROW_GROUP_BYTES = 16 << 20
BATCH_ROWS = 4096  # that become Python objects at a time
_TEXTS = ("text", "text_pair", "passage", "output", "reason", "nearest", "error")


def spelled(value: Any) -> str | None:
    if isinstance(value, bool | list | dict):
        return _json(value)
    return None if value is None else str(_plain(value))


def suffix_of(path: str) -> str:
    if (suffix := Path(files.inner_path(path)).suffix.lower()) not in _WRITERS:
        raise JobError(f"-o {path}: give a name that ends in .csv, .jsonl or .parquet.")
    return suffix


def write(path: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    """The file appears whole or not at all."""
    writer = _WRITERS[suffix_of(path)]
    try:
        beside = None if files.is_uri(path) else Path(path).parent
        if beside:
            beside.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=beside) as folder:
            writer(draft := Path(folder, "draft"), schema, tables)
            if beside:
                draft.replace(path)
            else:
                with pa.memory_map(str(draft)) as content:
                    files.publish(path, content.read_buffer())
    except (PermissionError, IsADirectoryError, NotADirectoryError, FileExistsError) as error:
        raise access_error(f"Cannot write {path}", error) from error


def readable(
    tables: Iterable[pa.Table], figures: Iterable[str], columns: int | None
) -> Iterator[str]:
    """A paragraph for each row. No text can pass for another line, or steer the terminal."""
    shown = [name for name in ("dataset", "id", *figures) if name not in (*_TEXTS, "flagged")]
    for row in _rows(tables):
        values = {name: row[name] for name in shown if row.get(name) is not None}
        words = (f"{n} {number(v) if isinstance(v, float) else v}" for n, v in values.items())
        head = "  ".join(
            one_line(figure).replace(" ", "\0")  # so that no line ends within it
            for figure in (*words, *["flagged"] * bool(row["flagged"]))
        )
        lines = [f"  {name}: {row[name]}" for name in _TEXTS if row.get(name)]
        if row.keys() >= set(BESIDE_SPANS):
            for sentence in sentences_of(row["unsupported"], *(row[name] for name in BESIDE_SPANS)):
                lines.append(f"  unsupported {sentence['score']:.2f}: {sentence['text']}")
                lines.append(f"    evidence: {sentence['evidence']}")
        folded = (_folded(line, columns) for line in (head, *map(one_line, lines)))
        yield "\n".join(folded).replace("\0", " ") + "\n"


def _folded(line: str, columns: int | None) -> str:
    if not columns:
        return line
    return textwrap.fill(line, columns, subsequent_indent=" " * 6, break_on_hyphens=False)


def _parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with pq.ParquetWriter(path, schema, compression="zstd") as writer:
        held = schema.empty_table()
        for table in tables:
            if held.nbytes > ROW_GROUP_BYTES:
                writer.write_table(held)
                held = schema.empty_table()
            held = pa.concat_tables([held, table])
        writer.write_table(held)


def _jsonl(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(_json(row) + "\n" for row in _rows(tables))


def _csv(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    # Without a byte order mark, Excel reads the file in the machine's code page.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(guarded, schema.names))
        longest = 0
        for row in _rows(tables):
            writer.writerow(cells := list(map(_cell, row.values())))
            longest = max(longest, *(len(cell) if isinstance(cell, str) else 0 for cell in cells))
    if longest > EXCEL_CHARACTERS:
        log.warning(
            "A cell has %s characters, and Excel breaks the row of one that has over %s. Leave "
            "such rows out, or write another format.",
            *(f"{longest:,}", f"{EXCEL_CHARACTERS:,}"),
        )


_WRITERS = {".csv": _csv, ".jsonl": _jsonl, ".parquet": _parquet}


def _rows(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    for table in tables:
        for batch in table.to_batches(BATCH_ROWS):
            yield from batch.to_pylist()


def _cell(value: Any) -> Any:
    if isinstance(value, str | bytes):
        return guarded(_plain(value))
    return value if isinstance(value, float) else spelled(value)


def _json(value: Any) -> str:
    text = json.dumps(_plain(value), ensure_ascii=False, default=str)
    # Python's `splitlines` and some editors would end a line at these.
    return re.sub("[\x85\u2028\u2029]", lambda match: json.dumps(match[0])[1:-1], text)


def _plain(value: Any) -> Any:
    """JSON has no NaN, no infinity, no bytes and no dates."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.isoformat() if hasattr(value, "isoformat") else value
