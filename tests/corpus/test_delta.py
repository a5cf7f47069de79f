import base64
import json
import struct
import sys

import deltalake
import pyarrow as pa
import pytest

from raybatch.corpus import limits
from raybatch.errors import JobError
from tests.corpus.support import load, pairs, put, write

ROWS = {"id": [101, 102, 103], "text": ["a", "b", "c"]}


@pytest.fixture
def table(tmp_path):
    """Partitioned, and without 102, which its first file still holds."""
    rows = pa.table(ROWS | {"day": ["1 a/%", "1 a/%", "2"]})
    deltalake.write_deltalake(tmp_path / "my t", rows, partition_by="day")
    deltalake.DeltaTable(tmp_path / "my t").delete("id = 102")
    return tmp_path / "my t"


@pytest.mark.parametrize("path", ["my t", "", "my*", "**", "**/*.parquet", "my t/day=*/*.parquet"])
def test_deleted_rows_are_not_read_however_the_table_is_reached(table, path):
    found = load(table.parent / path, keep=("day",))
    assert pairs(found) == [(101, "a"), (103, "c")]
    assert found["keep.day"].to_pylist() == ["1 a/%", "2"]


def test_a_partitions_folder_gives_its_current_rows(table):
    assert pairs(load(next(table.glob("day=1*")))) == [(101, "a")]


def test_a_current_file_that_is_lost_is_named(table):
    next(table.glob("day=2/*")).unlink()
    with pytest.raises(JobError, match=r"Cannot open .*day=2"):
        load(table)


def test_a_damaged_log_is_refused(table):
    put(table / "_delta_log/00000000000000000001.json", "{")
    with pytest.raises(JobError, match="Cannot read the Delta table"):
        load(table)


def test_without_the_extra_a_table_is_refused_by_name(table, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(JobError, match=r"is a Delta table.*raybatch\[delta\]"):
        load(table)


def commit(folder, version, *actions):
    """As the Delta protocol gives it, for what `deltalake` does not write."""
    put(folder / f"_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))


def described(fields, partitions=(), **configuration):
    return {
        "metaData": {
            "id": "t",
            "format": {"provider": "parquet", "options": {}},
            "schemaString": json.dumps({"type": "struct", "fields": fields}),
            "partitionColumns": partitions,
            "configuration": configuration,
        }
    }


def column(name, kind, **metadata):
    return {"name": name, "type": kind, "nullable": True, "metadata": metadata}


def added(folder, name, **more):
    facts = {"size": (folder / name).stat().st_size, "modificationTime": 0, "dataChange": True}
    stats = json.dumps({"numRecords": 3})
    return {"add": {"path": name, "partitionValues": {}, "stats": stats} | facts | more}


def with_deletion_vectors(folder):
    write(folder / "a.parquet", ROWS)
    features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("deletionVectors",))
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features}
    fields = [column("id", "long"), column("text", "string")]
    commit(folder, 0, protocol, described(fields), added(folder, "a.parquet"))


def delete_by_vector(folder, row):
    """An inline vector: a roaring bitmap of one row, in Z85."""
    bitmap = struct.pack("<IQIIIHHIH", 1681511377, 1, 0, 12346, 1, 0, 0, 16, row)
    shared = "0123456789{}{}".format
    lower = "abcdefghijklmnopqrstuvwxyz"
    to_z85 = str.maketrans(
        shared(lower.upper(), lower) + "!#$%&()*+-;<=>?@^_`{|}~",
        shared(lower, lower.upper()) + ".-:+=^!/*?&<>()[]{}@%$#",
    )
    inline = base64.b85encode(bitmap, pad=True).decode().translate(to_z85)
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": 34, "cardinality": 1}
    removed = {"remove": {"path": "a.parquet", "dataChange": True}}
    commit(folder, 1, removed, added(folder, "a.parquet", deletionVector=vector))


@pytest.mark.parametrize(("row", "ids"), [(0, [102, 103]), (1, [101, 103]), (2, [101, 102])])
def test_a_deletion_vector_removes_its_rows(tmp_path, monkeypatch, row, ids):
    monkeypatch.setattr(limits, "BATCH_ROWS", 2)
    with_deletion_vectors(tmp_path / "my t")
    delete_by_vector(tmp_path / "my t", row)
    (tmp_path / "link").symlink_to(tmp_path / "my t")
    for name in ("my t", "link"):
        assert load(tmp_path / name)["id"].to_pylist() == ids


def test_mapped_columns_have_the_tables_names(tmp_path):
    def mapped(number, name, kind):
        keys = {"id": number, "physicalName": f"col-{number}"}
        return column(name, kind, **{f"delta.columnMapping.{k}": v for k, v in keys.items()})

    meta = {"type": "struct", "fields": [mapped(3, "k", "long")]}
    fields = [mapped(1, "text", "string"), mapped(2, "meta", meta), mapped(4, "day", "date")]
    write(tmp_path / "x7/a.parquet", {"col-1": list("abc"), "col-2": [{"col-3": 5}] * 3})
    commit(
        tmp_path,
        0,
        {"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}},
        described(fields, ["day"], **{"delta.columnMapping.mode": "name"}),
        added(tmp_path, "x7/a.parquet", partitionValues={"col-4": "2026-12-25"}),
    )
    row = load(tmp_path, keep=("meta", "day")).to_pylist()[2]
    assert (row["text"], row["keep.meta"], row["keep.day"]) == ("c", {"k": 5}, "2026-12-25")
