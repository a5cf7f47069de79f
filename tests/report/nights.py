"""A nightly job of a tiny model, whose log goes wrong in one app. What went wrong is known here."""

import random
import shutil
from pathlib import Path

import raybatch
from tests.jobs import locally, numbers, sentences, small_job, write
from tests.logs import write_rows

BAD_APP, BAD_SINCE = "Ann's phone $HOME", "2026-03-08"
APPS = ("web", "mail", BAD_APP)
CLEAR, TONIGHT, OUTAGE, CHANGED, BACKFILL = (f"2026-03-{day:02}" for day in (6, 9, 10, 11, 4))


def log_of(day, rows):
    """The odd rows of the 8th are of one kind, and those of the 9th of another."""
    date, draw = f"2026-03-{day:02}", random.Random(day)
    odd = numbers(rows, day)
    if date == TONIGHT:
        odd = [f"<b>zebra zzz zzz {n} ZZZ" for n in draw.sample(range(1000), rows)]
    texts = sentences(rows, 10 + day)
    return [
        {"id": 1000 * day + n, "at": f"{date}T12:00:00Z", "app": app, "odd": is_odd}
        | {"text": (odd if is_odd else texts)[n]}
        for n in range(rows)
        for app in [APPS[n % 3]]
        for is_odd in [app == BAD_APP and date >= BAD_SINCE and n % 10 > 0]
    ]


LOG = {day: log_of(day, 390 if day > 7 else 75) for day in range(2, 10)}


def run_nights(folder: Path, model: str) -> dict[str, Path]:
    """Each date's page. The last run in `folder`/out is tonight's. Later ones use a copy."""
    job = locally(small_job(folder, model)) | {"scores": ["ood"], "shard_rows": 512, "alert": {}}
    job["flag"] = {"rate": 0.01}
    job["fit"]["path"] = write(folder / "fit.parquet", sentences(300, 1))
    job["calibration"]["path"] = write(folder / "dev.parquet", sentences(499, 2))
    job["datasets"] = {"traffic": {"path": str(folder / "logs"), "time": "at", "by": ["app"]}}
    (folder / "logs").mkdir()
    for date, days in (("2026-03-03", (2, 3)), (CLEAR, (4, 5, 6)), (TONIGHT, (7, 8, 9))):
        for day in days:
            write_rows(folder / f"logs/{day}.jsonl", LOG[day])
        raybatch.run(job, date=date)

    job["output"] = str(shutil.copytree(folder / "out", folder / "later"))
    raybatch.run(job, date=OUTAGE)
    for day in (7, 8, 9):
        (folder / f"logs/{day}.jsonl").unlink()
    write_rows(folder / "logs/11.jsonl", [row for row in log_of(11, 75) if not row["odd"]])
    job["model"]["prompt"] = "tell: {text}"
    raybatch.run(job, date=CHANGED)
    for day in (5, 6, 11):
        (folder / f"logs/{day}.jsonl").unlink()
    raybatch.run(job, date=BACKFILL)
    dates = CLEAR, TONIGHT, OUTAGE, CHANGED, BACKFILL
    return {date: folder / f"later/reports/{date}.html" for date in dates}
