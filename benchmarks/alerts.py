"""How often the standard checks fire on ordinary nights and on bad ones.

    python -m benchmarks.alerts --data DIR [--output DIR] [--nights 100] [CORPUS ...]

Each night is a whole run of a job with `alert: {}` on a new file of 1,000 rows with no ids, after
30 ordinary nights. Every fourth class is unseen, unless it has a fifth of the rows. The job fits on
5,000 rows of the other classes, and the nights are drawn from the rest of them. With repeats, the
fit rows and the nights are both drawn with replacement by Zipf's law, and five texts of each night
come in bursts of up to 40 copies besides. `--output` keeps the model's results for the next time.
"""

import argparse
import datetime
import itertools
import json
import logging
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raybatch
from raybatch.report import Report

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CORPORA = ["clinc150", "rostd", "stackoverflow"]
FOREIGN = ["wmt14_fr/test.parquet", "xquad_es/dev.parquet"]
FIT_ROWS, NIGHT_ROWS, HISTORY = 5000, 1000, 30
FOREIGN_ROWS, CLASS_ROWS, UNREADABLE_ROWS = 50, 40, 100

Night = Callable[..., Report]


def unseen_classes(classes: np.ndarray) -> list[str]:
    """Every fourth class of the rows, unless it has a fifth of them."""
    return [name for name in sorted(set(classes))[3::4] if np.mean(classes == name) < 0.2]


def nightly_job(folder: Path, fit: Sequence[str]) -> Night:
    """A function that runs the next night on some texts, or with None on no new file.

    A trial takes the place of the latest night, so that the nights before it stay ordinary.
    """
    logs, date = folder / "logs", datetime.date(2024, 1, 1)
    logs.mkdir()
    pq.write_table(pa.table({"text": fit}), folder / "fit.parquet")
    job = {"model": MODEL, "fit": str(folder / "fit.parquet"), "datasets": {"logs": str(logs)}}
    job |= {"alert": {}, "precision": "float32", "resources": {"executor": "local"}}
    job |= {"retain": {"scores_days": 1}}  # the logs hold the last 30 nights

    def night(texts: Sequence[str | None] | None, *, is_trial: bool = False) -> Report:
        nonlocal date
        if not is_trial:
            date += datetime.timedelta(1)
        if texts is not None:
            lines = ('{"text": "cut o' if t is None else json.dumps({"text": t}) for t in texts)
            (logs / f"{date}.jsonl").write_text("".join(line + "\n" for line in lines))
        for old in sorted(logs.iterdir())[: -HISTORY - 1]:
            old.unlink()
        return raybatch.run(job, folder / "out", date=date)

    return night


def embedded(folder: Path, texts: Sequence[str], copy: Path) -> None:
    """Give the job in `copy` a folder that has the model's results for all of the texts."""
    job = {"model": MODEL, "precision": "float32", "resources": {"executor": "local"}}
    corpora = {"fit": {"table": texts[:1000]}, "datasets": {"all": {"table": texts}}}
    raybatch.run(job | corpora | {"groups": False}, folder)
    shutil.copytree(folder, copy / "out")


def fired(report: Report, check: str | None = None) -> bool:
    return any(check in (None, alert["kind"]) for alert in report["alerts"])


def names_class(report: Report, texts: Sequence[str]) -> bool:
    """Whether an alert names a group, and most of that group's examples are among `texts`."""
    alerts = (
        f for f in report["findings"] if (f["check"], f["severity"]) == ("group_share", "alert")
    )
    named = {finding["figures"]["group"] for finding in alerts}
    groups = (group for group in report["groups"]["logs"] if group["id"] in named)
    return any(np.isin(group["texts"], texts).mean() > 0.5 for group in groups)


def play(data: Path, corpus: str, kept: Path, scratch: Path, nights: int, seed: int) -> None:
    random = np.random.default_rng(seed)
    splits = (pq.read_table(data / corpus / f"{split}.parquet") for split in ("train", "test"))
    rows = pa.concat_tables(splits).to_pydict()
    texts, classes = np.array(rows["text"], object), np.array(rows["label_name"])
    foreign = [pq.read_table(data / name)["text"][:500].to_pylist() for name in FOREIGN]
    unseen = unseen_classes(classes)
    known = random.permutation(texts[~np.isin(classes, unseen)])
    played, alerts = Counter[str](), Counter[str]()

    def start(name: str, fit: Sequence[str], ordinary: Callable[[], list[str]]) -> Night:
        (folder := scratch / f"{corpus} {name}").mkdir()
        embedded(kept / corpus, [*texts, *itertools.chain(*foreign)], folder)
        night = nightly_job(folder, fit)
        for _ in range(HISTORY):
            night(ordinary())
        for _ in range(nights):
            count(name, fired(night(ordinary())))
        return night

    def count(kind: str, is_alert: bool) -> None:
        played[kind] += 1
        alerts[kind] += is_alert

    def usual(size: int = NIGHT_ROWS) -> list[str]:
        return random.choice(known[FIT_ROWS:], size, replace=False).tolist()

    def by_zipf(size: int) -> list[str]:
        weights = 1 / np.arange(1, len(known) + 1)
        return random.choice(known, size, p=weights / weights.sum()).tolist()

    def with_bursts() -> list[str]:
        bursts = np.repeat(usual(5), random.integers(2, 41, 5)).tolist()
        return by_zipf(NIGHT_ROWS - len(bursts)) + bursts

    start("ordinary, with repeats", by_zipf(FIT_ROWS), with_bursts)
    night = start("ordinary", known[:FIT_ROWS].tolist(), usual)
    for number in range(nights // 2):
        of_class = texts[classes == unseen[number % len(unseen)]]
        new = random.choice(of_class, CLASS_ROWS, replace=False).tolist()
        count(
            "an unseen class, named",
            names_class(night(usual(NIGHT_ROWS - CLASS_ROWS) + new, is_trial=True), new),
        )
    for number in range(nights // 5):
        new = random.choice(foreign[number % 2], FOREIGN_ROWS, replace=False).tolist()
        count(
            "another language", fired(night(usual(NIGHT_ROWS - FOREIGN_ROWS) + new, is_trial=True))
        )
    for number in range(nights // 20):
        unreadable = [*usual(NIGHT_ROWS - UNREADABLE_ROWS), *[None] * UNREADABLE_ROWS]
        count("a tenth unreadable", fired(night(unreadable), "failed_share"))
        count("no rows", fired(night([] if number % 2 else None), "min_rows"))
    for kind in played:
        print(f"{corpus}, {kind}: alerts on {alerts[kind]} of {played[kind]} nights", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpora", nargs="*", default=CORPORA)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path)
    parser.add_argument("--nights", type=int, default=100, help="ordinary ones, of each kind")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for corpus in given.corpora:
            kept = given.output or Path(scratch)
            play(given.data, corpus, kept, Path(scratch), given.nights, given.seed)


if __name__ == "__main__":
    main()
