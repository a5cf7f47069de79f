"""A year of nights with a tiny model and 30 days' retention: does night 365 cost what night 40 did?

    python -m benchmarks.year [--nights 365] [--early 40] [--days 30] [--rows 200] [--folder]

Each night has a new file of generated sentences, which `{date}` names. With `--folder` the job
reads the last week's files instead. All runs share this process, so imports are paid once.
The two nights are then run again in turns, from copies of the output, and the best times compared.
"""

import argparse
import logging
import shutil
import tempfile
import time
from dataclasses import astuple, dataclass, fields
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import raybatch
from tests.jobs import sentences, write
from tests.logs import write_rows
from tests.tiny import save_tiny

FIRST = date(2025, 1, 1)
WEEK = 7


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    files: int
    bytes: int


def play(
    root: Path, model: str, timed: tuple[int, int], days: int, rows: int, turns: int, folder: bool
) -> list[Cost]:
    """The costs of the two `timed` nights, of which the second is the last."""
    job = {
        "model": model,
        "fit": write(root / "fit.parquet", sentences(200, 0)),
        "calibration": write(root / "calibration.parquet", sentences(200, 1)),
        "alert": {"over": "new", "flagged_share": 0.2},
        "retain": {"scores_days": days, "store_days": days},
        "resources": {"executor": "local"},
    }
    (logs := root / "logs").mkdir()

    def run(night: int) -> dict[str, Any]:
        week = range(max(1, night - WEEK + 1), night + 1)
        paths = [str(logs / f"{FIRST + timedelta(n)}.jsonl") for n in week]
        path = paths if folder else str(logs / "{date}.jsonl")
        datasets = {"logs": {"path": path, "id": "id", "time": "at"}}
        return raybatch.run(job | {"datasets": datasets}, output, date=FIRST + timedelta(night))

    output = root / "out"
    for night in range(1, timed[1] + 1):
        day, texts = FIRST + timedelta(night), enumerate(sentences(rows, 1 + night))
        arrived = ({"id": f"{night}-{n}", "text": text, "at": str(day)} for n, text in texts)
        write_rows(logs / f"{day}.jsonl", arrived)
        if night in timed:
            shutil.copytree(output, root / f"before-{night}")
        run(night)

    costs: dict[int, list[Cost]] = {night: [] for night in timed}
    for night in timed * turns:
        shutil.rmtree(output)
        shutil.copytree(root / f"before-{night}", output)
        start, cpu_start = time.perf_counter(), time.process_time()
        report = run(night)
        seconds = time.perf_counter() - start, time.process_time() - cpu_start
        assert report["datasets"]["logs"]["computed"] == rows
        sizes = [path.stat().st_size for path in output.rglob("*") if path.is_file()]
        costs[night].append(Cost(*seconds, len(sizes), sum(sizes)))
    return [Cost(*map(min, zip(*map(astuple, own), strict=True))) for own in costs.values()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in {"nights": 365, "early": 40, "days": 30, "rows": 200, "turns": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--folder", action="store_true")
    given = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        model, timed = save_tiny(Path(scratch, "model"), "bert"), (given.early, given.nights)
        costs = play(Path(scratch), model, timed, given.days, given.rows, given.turns, given.folder)
    print(f"{'':12}{f'night {timed[0]}':>14}{f'night {timed[1]}':>14}{'ratio':>8}")
    for field, early, late in zip(fields(Cost), *map(astuple, costs), strict=True):
        print(f"{field.name:12}{round(early, 3):14,}{round(late, 3):14,}{late / early:8.2f}")


if __name__ == "__main__":
    main()
