"""The files that the oov commands write. Each appears whole or not at all."""

import json
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import files
from raybatch.errors import JobError


def check_output(path: str, *inputs: str) -> None:
    """Refuse, before any work is done, a path that is an input or cannot be written."""
    path = files.absolute(path, ".")
    if path in (files.absolute(source, ".") for source in inputs):
        raise JobError(f"-o {path} would overwrite the input. Choose another name.")
    if Path(path).is_dir():
        raise JobError(f"-o {path} is a folder. Name a file.")
    trial = files.sibling(path, f"{files.inner_path(path)}.{uuid.uuid4().hex[:8]}")
    try:
        files.publish(trial, b"", durable=False)
        files.remove(trial)
    except OSError as error:
        raise _unwritable(path, error) from error


def write_batches(path: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    """Write Parquet or JSON Lines, by the name's ending."""
    path = files.absolute(path, ".")
    suffix = Path(files.inner_path(path)).suffix.lower()
    if suffix not in (".parquet", ".jsonl"):
        raise JobError(f"-o {path}: give a name that ends in .parquet or .jsonl.")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "draft")
        if suffix == ".parquet":
            with pq.ParquetWriter(draft, schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
        else:
            with draft.open("w", encoding="utf-8") as lines:
                for row in (row for batch in batches for row in batch.to_pylist()):
                    print(json.dumps(row, ensure_ascii=False, default=str), file=lines)
        with pa.memory_map(str(draft)) as content:
            _publish(path, content.read_buffer())


def write_json(path: str, value: Any) -> None:
    """With characters as they are, not as escapes: these files are about characters."""
    text = json.dumps(value, indent=1, ensure_ascii=False)
    _publish(files.absolute(path, "."), f"{text}\n".encode(errors="backslashreplace"))


def _publish(path: str, content: bytes | pa.Buffer) -> None:
    try:
        files.publish(path, content)
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: str, error: OSError) -> JobError:
    return JobError(f"Cannot write {path}: {error}. Choose another place.")
