"""How often a new topic is found as a group, how often a quiet night shows one, and the cost.

    python -m benchmarks.groups --data DIR [--output DIR] [--night-rows 5000] [CORPUS ...]
    python -m benchmarks.groups --rows 1000000

Every fourth class is unseen, unless it has a fifth of the rows. Each night has fit and calibration
rows of its own, from `train`. Its usual rows are from `test`, and from the rest of `train` where
that runs out. A class is found if it has half of a group's rows. For a night that is like the
calibration rows, all three are drawn from both splits.

Each row is embedded once, and `--output` keeps the vectors for the next time. `--rows` times the
groups' share of a run on made-up vectors, with no model.
"""

import argparse
import logging
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import raybatch
from benchmarks.alerts import unseen_classes
from benchmarks.groups_cost import time_groups
from raybatch.columns import POINT_COLUMNS, as_points
from raybatch.groups.points import Reference, sample
from raybatch.groups.search import find_groups
from raybatch.opening import reading
from raybatch.store.data_files import read_file
from raybatch.store.output import Output
from raybatch.store.tables import ROWS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CORPORA = ["stackoverflow", "clinc150", "rostd"]
FIT_ROWS, CALIBRATION_ROWS = 4000, 1000
ALERT_LEVEL = 0.01  # of the standard check


def embedded(fit: pa.Table, rows: pa.Table, model: str, out: Path) -> pa.Table:
    """The points of `rows`, with their classes."""
    corpora = {"fit": {"table": fit}, "datasets": {"all": {"table": rows}}}
    settings = {"model": model, "precision": "float32", "resources": {"executor": "local"}}
    raybatch.run(settings | corpora, out)
    with reading(Output(str(out))) as catalog:
        stored = [read_file(file, POINT_COLUMNS) for file in catalog.current(ROWS, "all")]
    return as_points(pa.concat_tables(stored)).append_column("label_name", rows["label_name"])


def play(corpus: Path, out: Path, options: argparse.Namespace) -> None:
    random, night_rows = np.random.default_rng(options.seed), options.night_rows
    train, test = (pq.read_table(corpus / f"{split}.parquet") for split in ("train", "test"))
    rows = pa.concat_tables([train, test])
    classes = rows["label_name"].to_numpy()
    unseen = unseen_classes(classes)
    known = np.flatnonzero(~np.isin(classes, unseen))
    of_train, of_test = known[known < len(train)], known[known >= len(train)]
    fit = rows.take(random.permutation(of_train)[:CALIBRATION_ROWS])
    points = embedded(fit, rows, options.model, out)
    played, shown, strong = Counter[str](), Counter[str](), Counter[str]()

    def live_traffic() -> np.ndarray:
        """The rows of the reference, and then those for a night."""
        reference, rest = np.split(random.permutation(of_train), [FIT_ROWS + CALIBRATION_ROWS])
        return np.r_[reference, random.permutation(of_test), rest]

    def search(kind: str, order: np.ndarray, new_class: str | None = None) -> None:
        calibration, fit, usual = np.split(order, np.cumsum([CALIBRATION_ROWS, FIT_ROWS]))
        reference = Reference(*(sample([points.take(side)], 0) for side in (calibration, fit)))
        new = random.permutation(np.flatnonzero(classes == new_class))[: options.new_rows]
        night = sample([points.take(np.r_[new, usual][:night_rows])], 0)
        is_new = night["label_name"].to_numpy() == new_class
        groups = find_groups(night, reference, 0)
        p_values = [g.p_value for g in groups if not new_class or is_new[g.rows].mean() >= 0.5]
        played[kind] += 1
        shown[kind] += bool(p_values)
        strong[kind] += min(p_values, default=1) <= ALERT_LEVEL

    for night in range(options.nights):
        search("an unseen class", live_traffic(), unseen[night % len(unseen)])
        if night % 2:
            search("quiet, from test", live_traffic())
        else:
            search("quiet, like the calibration rows", random.permutation(known))
    for kind, count in played.items():
        figures = f"a group on {shown[kind]} of {count} nights, {strong[kind]} enough for an alert"
        print(f"{corpus.name}, {kind}: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpora", nargs="*", default=CORPORA)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--data", type=Path)
    task.add_argument("--rows", type=int)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--output", type=Path)
    parser.add_argument("--nights", type=int, default=50, help="with a new class, and without")
    parser.add_argument("--night-rows", type=int, default=5000)
    parser.add_argument("--new-rows", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        if options.rows:
            time_groups(Path(scratch), options.rows)
            return
        for corpus in options.corpora:
            play(options.data / corpus, options.output or Path(scratch), options)


if __name__ == "__main__":
    main()
