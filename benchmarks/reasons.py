"""How often the reason that a flagged row is given is right, and how many rows get one.

    python -m benchmarks.reasons --data DIR [--part report|choose] [--output DIR]

The ten shifts of docs/results.md run with t5-small, and three open sets with all-MiniLM-L6-v2. Each
job fits on 1,000 rows, and scores 200 rows of each shift and 400 in-domain rows. `RIGHT` says which
reasons are right for which shift. Any reason for an in-domain row is wrong.

Rules are chosen on the part `choose`, which has three of the jobs. The part `report` has other rows
of those, and three more jobs. Precision is given as counted, and for nights on which a tenth of the
rows is the shift. `--output` keeps the models' results for the next time.
"""

import argparse
import logging
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
import yaml

import raybatch
from benchmarks.topics import MINILM, open_set
from raybatch.commands.rows import read_rows

FIT_ROWS, CALIBRATION_ROWS, INSIDE_ROWS, SHIFT_ROWS = 1000, 400, 400, 200
SHIFT_SHARE = 0.1
TEN_SHIFTS, OPEN_SETS = ("wmt_en_de", "simplequestions", "rubq"), ("clinc", "stack", "rostd")
CHOSEN_ON = ("wmt_en_de", "simplequestions", "clinc")

_TOPIC = {"a new topic", "no fit row is like it", "everyday words that the fit rows rarely use"}
_STYLE = {"unusual style for its length", "unusual punctuation or sentence form"}
ANY_SHIFT = {"input far from the fit rows"}
RIGHT = {
    "permuted": {"shuffled words", "unfamiliar word order"},
    "french": {"another language (French)", "another language"},
    "russian": {"another script (Cyrillic)", "another language (Russian)", "another language"},
    "librispeech": {*_TOPIC, *_STYLE, "far longer than usual"},
    "reddit": {*_TOPIC, *_STYLE, "far shorter than usual", "all capitals"},
    "mintaka": {*_TOPIC, *_STYLE, "far longer than usual"},
    "topic": _TOPIC,
}


class Flagged(NamedTuple):
    job: str
    shift: str
    reason: str | None
    is_right: bool
    weight: float  # on nights of which a tenth is one of the job's shifts


def corpora(data: Path, name: str) -> tuple[Any, list[str], list[str], dict[str, list[str]]]:
    """The model, the fit rows, other in-domain rows and the shifts, each in a random order."""
    if name in OPEN_SETS:
        known, inside, outside = (t["text"].to_pylist() for t in open_set(data, name, 5000, 0))
        return MINILM, known[:FIT_ROWS], inside, {"topic": outside}
    job = yaml.safe_load((Path(__file__).parents[1] / f"jobs/{name}.yaml").read_text())
    random = np.random.default_rng(0)

    def texts(corpus: dict[str, Any]) -> list[str]:
        rows = pq.read_table(data / corpus["path"])["text"].unique()
        return rows.take(random.permutation(len(rows))).to_pylist()

    datasets = job["datasets"]
    [inside] = (texts(d) for d in datasets.values() if d.get("domain") == "in")
    shifts = {name: texts(d) for name, d in datasets.items() if d.get("domain") == "out"}
    # Not by `permute`, whose rows are known to be shuffled.
    shifts["permuted"] = [" ".join(random.permutation(t.split())) for t in inside[::-1][:400]]
    return job["model"], texts(job["fit"])[:FIT_ROWS], inside, shifts


def flagged_rows(data: Path, name: str, part: str, output: Path) -> Iterator[Flagged]:
    model, fit, inside, shifts = corpora(data, name)
    calibration, inside = inside[:CALIBRATION_ROWS], inside[CALIBRATION_ROWS:]
    half = int(part == "choose")
    datasets = {shift: rows[half::2][:SHIFT_ROWS] for shift, rows in shifts.items()}
    datasets["in"] = inside[half::2][:INSIDE_ROWS]
    job = {"model": model, "fit": {"table": fit}, "calibration": {"table": calibration}}
    job |= {"datasets": {dataset: {"table": rows} for dataset, rows in datasets.items()}}
    job |= {"precision": "bfloat16", "groups": False, "resources": {"executor": "local"}}
    raybatch.run(job, output / name)
    for shift, rows in datasets.items():
        share = len(shifts) * (1 - SHIFT_SHARE) if shift == "in" else SHIFT_SHARE
        reasons = read_rows(str(output / name), dataset=shift, flagged=True)["reason"]
        for reason in reasons.to_pylist():
            is_right = shift != "in" and reason in RIGHT[shift] | ANY_SHIFT
            yield Flagged(name, shift, reason, is_right, share / len(rows))


def print_table(title: str, rows_by_label: dict[str, list[Flagged]]) -> None:
    print(f"\n{title:46} flagged  reasons  coverage  precision  at a tenth")
    for label, rows in rows_by_label.items():
        given = [row for row in rows if row.reason]
        line = f"{label:46} {len(rows):7} {len(given):8} {len(given) / len(rows):9.0%}"
        if given:
            right, weights = [row.is_right for row in given], [row.weight for row in given]
            line += f" {np.mean(right):10.1%} {np.average(right, weights=weights):11.1%}"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--part", choices=["report", "choose"], default="report")
    parser.add_argument("--output", type=Path)
    given = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    names = CHOSEN_ON if given.part == "choose" else (*TEN_SHIFTS, *OPEN_SETS)
    with tempfile.TemporaryDirectory() as scratch:
        output = given.output or Path(scratch)
        rows = [row for name in names for row in flagged_rows(given.data, name, given.part, output)]
    for title, label in {
        "By shift": lambda row: f"{row.job}, {row.shift}",
        "By reason": lambda row: row.reason or "none",
        "By kind of job": lambda row: "ten shifts" if row.job in TEN_SHIFTS else "open sets",
        "By what the rules saw": lambda row: "other rows" if row.job in CHOSEN_ON else "other jobs",
        "In all": lambda row: "all",
    }.items():
        labelled = defaultdict(list)
        for row in rows:
            labelled[label(row)].append(row)
        print_table(title, labelled)


if __name__ == "__main__":
    main()
