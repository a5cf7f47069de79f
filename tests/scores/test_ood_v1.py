"""A detector that was saved with version 1 of `ood` names a score of its own."""

import json
import pickle
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raybatch
from tests.jobs import assert_same

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1"


@pytest.mark.parametrize("recorded", [1, 2])  # a copy that a later release made records its own
def test_it_keeps_its_columns_and_numbers_and_a_copy_records_version_1(tmp_path, recorded):
    folder = shutil.copytree(FORMAT_1 / "out" / "detector", tmp_path / "saved")
    index = json.loads((folder / "detector.json").read_text())
    (folder / "detector.json").write_text(json.dumps(index | {"versions": {"ood": recorded}}))
    texts = [json.loads(row)["text"] for row in (FORMAT_1 / "new.jsonl").read_text().splitlines()]

    detector = pickle.loads(pickle.dumps(raybatch.Detector.load(folder, model=FORMAT_1 / "model")))
    detector.save(tmp_path / "copy")

    stored = pq.read_table(FORMAT_1 / "out" / "scores" / "new")
    assert_same(detector.score(texts).drop_columns("id"), stored.drop_columns("id"), 1e-3)
    assert json.loads((tmp_path / "copy" / "detector.json").read_text())["versions"]["ood"] == 1
