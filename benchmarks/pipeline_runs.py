"""Running the real command for a benchmark, and watching its time and memory from outside."""

import contextlib
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq


@dataclass(frozen=True)
class Run:
    seconds: float  # from the command to its exit
    driver_gb: float  # peak resident memory
    actor_gb: float  # the same, of the largest actor
    stored_bytes: int
    report: dict

    @property
    def score_s(self) -> float:
        return self.report["timing"]["score_s"]

    @property
    def computed(self) -> int:
        return sum(dataset["computed"] for dataset in self.report["datasets"].values())


def run(job: dict, output: Path) -> Run:
    path = output.with_suffix(".json")
    path.write_text(json.dumps(job))
    command = [sys.executable, "-m", "raybatch", "run", str(path), "-o", str(output)]
    started, driver, actor = time.monotonic(), 0.0, 0.0
    with (
        output.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
    ):
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                driver = max(driver, _peak_gb(process.pid))
                for child in psutil.Process(process.pid).children(recursive=True):
                    if child.name().startswith("ray::Member"):
                        actor = max(actor, _peak_gb(child.pid))
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
    seconds = time.monotonic() - started
    if process.returncode:
        sys.exit(output.with_suffix(".log").read_text())
    stored = sum(file.stat().st_size for file in output.rglob("*") if file.is_file())
    return Run(seconds, driver, actor, stored, json.loads((output / "report.json").read_text()))


def write_corpus(folder: Path, texts: list[str], files: int = 1) -> str:
    folder.mkdir(exist_ok=True)
    table, size = pa.table({"text": texts}), len(texts) // files
    for number in range(files):
        pq.write_table(table.slice(number * size, size), folder / f"{number:04}.parquet")
    return str(folder)


def _peak_gb(pid: int) -> float:
    """Linux keeps the high-water mark, so a peak between two looks is not missed."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e9
