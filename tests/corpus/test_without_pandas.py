import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.jobs import command, finish, locally, scores

NANOSECONDS = 1767225600123456789
MAIN = """
import sys
class Absent:
    def find_spec(self, name, path, target=None):
        return None if name == "pandas" else finder.find_spec(name, path, target)
    def __getattr__(self, name):
        return getattr(finder, name)
from importlib.machinery import PathFinder as finder
sys.meta_path[sys.meta_path.index(finder)] = Absent()
from raybatch.cli import main
main()
"""


@pytest.mark.slow
def test_ids_in_nanoseconds_need_no_pandas(job, tmp_path):
    ids = {
        "time": pa.array([NANOSECONDS], pa.timestamp("ns")),
        "zoned": pa.array([NANOSECONDS], pa.timestamp("ns", "UTC")),
        "span": pa.array([NANOSECONDS], pa.duration("ns")),
        "clock": pa.array([123456789], pa.time64("ns")),
        "far": pa.array([2**60], pa.timestamp("us")),
        "nested": pa.array([{"at": NANOSECONDS}], pa.struct({"at": pa.timestamp("ns")})),
    }
    for name, values in ids.items():
        path = tmp_path / f"{name}.parquet"
        parquet.write_table(pa.table({"id": values, "text": ["a lid"], "x": values}), path)
        job["datasets"][name] = {"path": str(path), "keep": ["x"]}
    result = finish([sys.executable, "-c", MAIN, *command(locally(job))[3:]])
    assert result.returncode == 0, result.stderr
    for name, values in ids.items():
        table = scores(job["output"], name)
        assert table["id"].chunk(0) == table["x"].chunk(0) == values
    assert "2026-01-01 00:00:00.123456789" in (tmp_path / "out/report.json").read_text()
