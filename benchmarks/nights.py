"""Thirty nights of a growing corpus, each by the command: does a night cost more as it grows?

    python -m benchmarks.nights --data DIR [--model NAME] [--rows 500] [--nights 30]

Each night adds a file of CLINC150's requests. A number makes each text a new one. The second and
the last night are then run again in turns, from copies of the folder, and the best times compared.
"""

import argparse
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raybatch


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=500, help="Of each night.")
    parser.add_argument("--nights", type=int, default=30)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    pool = pq.read_table(options.data / "clinc150/train.parquet")["text"].to_pylist()
    draw, numbers = np.random.default_rng(0), iter(range(10**9))

    def write(path: Path, count: int, night: int = 0) -> str:
        texts = [f"{pool[n]} {next(numbers)}" for n in draw.integers(len(pool), size=count)]
        day, apps = date(2026, 1, 1) + timedelta(night), draw.choice(["web", "ios"], count)
        pq.write_table(pa.table({"text": texts, "day": [day] * count, "app": apps}), path)
        return str(path)

    with tempfile.TemporaryDirectory() as scratch:
        folder, logs = Path(scratch), []
        job = {"model": options.model, "fit": write(folder / "fit.parquet", 3000)}
        job |= {"alert": {"over": "new", "flagged_share": 0.1}, "resources": {"executor": "local"}}
        timed = (2, options.nights)
        for night in range(1, options.nights + 1):
            logs.append(write(folder / f"{night}.parquet", options.rows, night))
            job["datasets"] = {"logs": {"path": logs, "time": "day", "by": ["app"]}}
            if night in timed:
                shutil.copytree(folder / "out", folder / f"before-{night}")
                (folder / f"job-{night}.json").write_text(json.dumps(job))
            raybatch.run(job, folder / "out")

        seconds: dict[int, list[float]] = {night: [] for night in timed}
        for night in timed * options.turns:
            shutil.rmtree(folder / "out")
            shutil.copytree(folder / f"before-{night}", folder / "out")
            os.sync()
            command = ["raybatch", "run", folder / f"job-{night}.json", "-o", folder / "out"]
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
            seconds[night].append(time.perf_counter() - start)
    for night, times in seconds.items():
        print(f"night {night}:", *(f"{value:.1f}" for value in times), "s")
    print(f"ratio of the best: {min(seconds[timed[1]]) / min(seconds[2]):.2f}")


if __name__ == "__main__":
    main()
