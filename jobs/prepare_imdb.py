"""Writes the corpora of meta_imdb.yaml: python jobs/prepare_imdb.py DATA OUT

Each test set has 488 rows, so the first 12 of its `dev` fill it up to 500. The other reviews of
`dev` are the fit rows, on which no model has been trained.
"""

import argparse
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

SCORED_ROWS = 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in ("imdb", "imdb_counterfactual"):
        paths = (options.data / name / f"{split}.parquet" for split in ("test", "dev"))
        rows = pa.concat_tables(map(pq.read_table, paths))
        pq.write_table(rows[:SCORED_ROWS], options.out / f"{name}.parquet")
        if name == "imdb":
            pq.write_table(rows[SCORED_ROWS:], options.out / "held_out.parquet")


if __name__ == "__main__":
    main()
