"""Score a Parquet corpus with a saved detector, as one step of a Ray Data pipeline.

    python examples/ray_data.py runs/nightly/detector logs/ flagged/ [HOST:PORT]

It needs `pip install "ray[data]"`, and a column `text` in the corpus. Without an address, Ray runs
on this machine alone.
"""

import sys

import pyarrow as pa
import ray

import raybatch


def flagged_rows(batch: pa.Table, detector: raybatch.Detector) -> pa.Table:
    scores = detector.score(batch)  # each of Ray's workers loads the model once
    return batch.append_column("p_value", scores["p_value"]).filter(scores["flagged"])


def main(folder: str, corpus: str, output: str, address: str | None = None) -> None:
    detector = raybatch.Detector.load(folder)
    # A bare `ray.init()` would listen on the network, and call cloud metadata addresses.
    with raybatch.ray_session(address):
        rows = ray.data.read_parquet(corpus)
        flagged = rows.map_batches(
            flagged_rows, fn_args=[detector], batch_format="pyarrow", batch_size=1024
        )
        flagged.write_parquet(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
