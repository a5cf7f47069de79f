"""The AUROC that a lower precision loses, on the ten shifts of three jobs with t5-small.

    python -m benchmarks.shifts --data DIR [--scores ood md_enc] [--precisions int8] [--output DIR]

Each precision fits its own detector. A score that decodes, such as `nsp`, takes far longer,
and `--rows` and `--fit-rows` shorten that.
A loss is float32's AUROC less the other's.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np
import yaml

import raybatch

JOBS = ("wmt_en_de", "simplequestions", "rubq")
FOLDER = Path(__file__).parents[1] / "jobs"


def aurocs(
    options: argparse.Namespace, precision: str, output: Path
) -> dict[str, dict[str, float]]:
    """By score, and then by shift."""
    by_score: dict[str, dict[str, float]] = {score: {} for score in options.scores}
    common = [f"data={options.data}", f"scores={options.scores}", f"precision={precision}"]
    common += ["groups=false", "resources.executor=local", f"fit.rows={options.fit_rows}"]
    for name in JOBS:
        job = FOLDER / f"{name}.yaml"
        datasets = yaml.safe_load(job.read_text())["datasets"]
        files = [key for key, dataset in datasets.items() if "path" in dataset]
        settings = common + [f"datasets.{key}.rows={options.rows}" for key in files]
        for row in raybatch.run(job, output / precision / name, overrides=settings)["detection"]:
            if row["score"] in by_score:
                by_score[row["score"]][f"{name}, {row['out']}"] = row["auroc"]
    return by_score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--scores", nargs="+", default=["ood", "md_enc"])
    parser.add_argument("--precisions", nargs="*", default=["int8"])
    parser.add_argument("--rows", type=int, default=500, help="Of each dataset.")
    parser.add_argument("--fit-rows", type=int, default=3000)
    parser.add_argument("--output", type=Path, help="Keeps the model's results for the next time.")
    options = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    precisions = ["float32", *options.precisions]
    with tempfile.TemporaryDirectory() as scratch:
        kept = options.output or Path(scratch)
        results = [aurocs(options, precision, kept) for precision in precisions]
    for score in options.scores:
        shifts = list(results[0][score])
        table = np.array([[result[score][shift] for result in results] for shift in shifts])
        lines = dict(zip(shifts, table, strict=True)) | {"mean": table.mean(axis=0)}
        lines["largest loss"] = (table[:, :1] - table).max(axis=0)
        print(f"{score:32}", *(f"{precision:>9}" for precision in precisions))
        for title, figures in lines.items():
            print(f"  {title:30}", *(f"{figure:9.4f}" for figure in figures))


if __name__ == "__main__":
    main()
