"""The folders that earlier commits wrote. `fixtures/old_folders/make.py` says what each holds."""

import json
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import raybatch
from raybatch.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
FINISHED = ["nightly", "chats", "logged", "backfilled", "early", "continued"]
TEXTS = ("text", "text_pair", "messages", "reason", "nearest")
OF_THE_TEXT = (*TEXTS, "output", "embedding_enc")  # which d813e8d did not retain

# Reasons that d813e8d gave, and that are too often wrong to be given now.
WITHDRAWN = {
    "a new topic",
    "everyday words that the fit rows rarely use",
    "input far from the fit rows",
    "no fit row is like it",
    "unfamiliar word order",
    "unusual punctuation or sentence form",
    "unusual style for its length",
}


def unpack(name, root):
    with tarfile.open(FIXTURES / "old_folders" / f"{name}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    shutil.copytree(FIXTURES / "format1" / "model", root / "model")
    # The expected scores are those of the rows' heads, which was then the default.
    job, model = root / "job.yaml", "model:\n"
    job.write_text(job.read_text().replace(model, f"{model}  long_inputs: head\n", 1))
    return root


def call(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def read_json(path):
    return json.loads(path.read_text())


def rows(root, *options):
    call("rows", root / "out", *options, "-o", root / "rows.parquet")
    return pq.read_table(root / "rows.parquet").to_pylist()


def expected_rows(root, name):
    return pq.read_table(root / "expected" / f"{name}.parquet").to_pylist()


def without(listed, *columns):
    return [{k: v for k, v in row.items() if k not in columns} for row in listed]


def is_withheld(reason, old_reason, dataset):
    """The rule for shuffled words is stricter too, but those of a permuted dataset are certain."""
    is_a_guess = old_reason == "shuffled words" and dataset != "shuffled"
    return not reason and (old_reason in WITHDRAWN or is_a_guess)


def assert_alike(listed, expected):
    """The same rows in any order, with the rounding of another CPU."""

    def in_order(some):
        return sorted(some, key=lambda row: [str(row.get(k)) for k in ("dataset", "date", "id")])

    for row, other in zip(in_order(listed), in_order(expected), strict=True):
        near = {k: pytest.approx(v, 1e-3, 1e-3) for k, v in other.items() if isinstance(v, float)}
        assert row == other | near, (row, other)


def run_next_night(root):
    shutil.rmtree(root / "corpus")
    (root / "next_corpus").rename(root / "corpus")
    return raybatch.run(root / "job.yaml", date=(root / "expected/next/date.txt").read_text())


def files_in(root):
    """The output folder's, by name."""
    paths = filter(Path.is_file, (root / "out").rglob("*"))
    return {path.relative_to(root / "out").as_posix(): path.read_bytes() for path in paths}
