"""Nothing that the report holds or writes grows with the corpus."""

import tracemalloc

import pytest

from raybatch.report import findings
from tests.report.synthetic import Folder, Made


def test_four_times_the_rows_take_no_more_memory_and_give_the_same_figures(tmp_path, monkeypatch):
    monkeypatch.setattr(findings, "MOST_SAMPLED_ROWS", 5000)
    peaks = []
    for rows in (50, 10_000, 40_000):  # the first only imports what the report needs
        datasets = {"in": Made(rows, "in", references=True), "out": Made(rows, "out", shift=1)}
        folder = Folder(tmp_path / str(rows), datasets)
        tracemalloc.start()
        found = folder.findings()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
    assert found["detection"][0]["auroc"] == pytest.approx(0.760, abs=0.015)  # Φ(1/√2)
    assert found["quality"]["in"]["rows"] == found["datasets"]["in"]["rows"] == 40_000
    assert "from 5,000 evenly spaced rows" in found["notes"][0]
