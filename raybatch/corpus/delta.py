"""Delta tables: `deltalake` says which Parquet files and rows are current, and Arrow reads them.

Its own scan gives rows in no fixed order, and would read the whole table after every commit.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import parse_qsl, unquote

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.corpus.columnar import ParquetReader
from raybatch.corpus.layout import Columns, CorpusFile, DeltaFile, Layout, Survey
from raybatch.corpus.types import with_fields
from raybatch.errors import JobError, RunError


def current_files(folder: str) -> dict[str, DeltaFile]:
    """The files of the table's latest version, by their paths within `folder`."""
    try:
        import deltalake
    except ImportError as error:
        raise JobError(
            f"{folder} is a Delta table, whose files hold deleted rows too. "
            "To read it, install the extra: pip install 'raybatch[delta]'."
        ) from error
    uri, options = _location(folder)
    try:
        table = deltalake.DeltaTable(uri, storage_options=options)
        added, schema = pa.table(table.get_add_actions()), pa.schema(table.schema().to_arrow())
        deleted = {
            unquote(path.as_py()).removeprefix(unquote(table.table_uri)): _deleted_rows(kept)
            for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors())
            for path, kept in zip(batch["filepath"], batch["selection_vector"], strict=True)
        }
    except (deltalake.exceptions.DeltaError, pa.ArrowException) as error:
        raise JobError(f"Cannot read the Delta table {folder}: {error}") from error
    except OSError as error:  # the store failed, not the table, so another try may work
        raise RunError(f"Cannot read the Delta table {folder}: {error}") from error
    names = [unquote(path) for path in added["path"].to_pylist()]
    if any(name.startswith("/") or ":/" in name for name in names) or deleted.keys() - set(names):
        raise JobError(
            f"The Delta table {folder} has files outside its folder, as a shallow clone does. "
            "Export it to Parquet."
        )
    is_mapped = table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none"
    flat = added.flatten()
    partitions = {
        column: flat[f"partition.{column}"].cast(pa.string()).to_pylist()
        for column in (table.metadata().partition_columns if names else ())
    }
    return {
        name: DeltaFile(
            {column: values[place] for column, values in partitions.items()},
            deleted.get(name, np.empty(0, np.int64)),
            schema if is_mapped else None,
        )
        for place, name in enumerate(names)
    }


def stamp(file: CorpusFile) -> str:
    """What changes a file's rows while its bytes stay the same; as a rule, nothing."""
    if not file.delta or not (len(file.delta.deleted) or file.delta.mapped):
        return ""
    mapped = file.delta.mapped.serialize().to_pybytes() if file.delta.mapped else b""
    return "-" + files.digest(file.delta.deleted.tobytes().hex(), mapped.hex())


class MappedReader:
    """A file of a table with column mapping, under the names that the table's columns have now."""

    def __init__(self, file: CorpusFile, layout: Layout) -> None:
        assert file.delta and file.delta.mapped
        self._reader = ParquetReader(file, layout)
        stored = (f for f in file.delta.mapped if _physical(f).name in self._reader.names)
        self._fields = {field.name: field for field in stored}
        self.names = list(self._fields)

    def survey(self, picked: Mapping[str, str], rows: int | None) -> Survey:
        return Survey({column: [self._fields[name].type] for column, name in picked.items()})

    def batches(self, picked: Mapping[str, str], schema: pa.Schema) -> Iterator[Columns]:
        stored = {column: _physical(self._fields[name]) for column, name in picked.items()}
        for columns in self._reader.batches({c: f.name for c, f in stored.items()}, schema):
            yield {
                column: values.cast(stored[column].type).view(self._fields[picked[column]].type)
                for column, values in columns.items()
            }


def _physical(field: pa.Field) -> pa.Field:
    name = (field.metadata or {}).get(b"delta.columnMapping.physicalName", field.name)
    return pa.field(name, with_fields(field.type, _physical), field.nullable)


def _deleted_rows(kept: pa.ListScalar) -> np.ndarray:
    return np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))


def _location(folder: str) -> tuple[str, dict[str, str]]:
    """The folder as `deltalake` takes it, at the endpoint and in the region that Arrow uses."""
    if not files.is_uri(folder):
        return Path(folder).absolute().as_uri(), {}
    uri, _, query = folder.partition("?")
    if not uri.startswith("s3://"):
        return uri, {}
    given, options = dict(parse_qsl(query)), {"AWS_REGION": files.locate(folder)[0].region}
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint := given.get("endpoint_override", endpoint):
        url = endpoint if "://" in endpoint else f"{given.get('scheme', 'https')}://{endpoint}"
        options |= {"AWS_ENDPOINT_URL": url, "AWS_ALLOW_HTTP": str(url.startswith("http:")).lower()}
    return uri, options
