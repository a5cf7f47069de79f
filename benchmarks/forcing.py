"""Teacher forcing of logged answers against generating for the same rows with 4 beams.

    python -m benchmarks.forcing --data DIR [--model NAME] [--precision bfloat16] [--rows 128]

DIR holds wmt_en_de. The logged answers are the model's own, so both sides score the same tokens.
They take turns on one thread, and each is timed in CPU seconds by its best turn.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from raybatch.engine.engine import Engine
from raybatch.models.spec import EngineSpec, Weights
from raybatch.runners.answer import ANSWER
from raybatch.runners.decoder import DECODER

PASSES = {DECODER, ANSWER}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--prompt", default="translate English to German: {text}")
    parser.add_argument("--precision", choices=("float32", "bfloat16", "int8"), default="float32")
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    generation = {"num_beams": 4, "max_new_tokens": 64}
    model, precision = Weights(options.model), options.precision
    engine = Engine(EngineSpec(model, options.prompt, generation=generation, precision=precision))
    rows = pq.read_table(options.data / "wmt_en_de/test.parquet", columns=["text"])[: options.rows]
    engine.run(rows[:4], PASSES)

    def timed(table: pa.Table) -> tuple[float, np.ndarray, np.ndarray]:
        start = time.process_time()
        beam = engine.run(table, PASSES).results[DECODER]
        return time.process_time() - start, beam.output, beam.length[:, 0]

    generating, forcing = [], []
    for _ in range(options.turns):
        seconds, outputs, generated = timed(rows)
        generating.append(seconds)
        seconds, _, forced = timed(rows.append_column("output", pa.array(outputs)))
        forcing.append(seconds)
    for name, turns, tokens in (("4 beams", generating, generated), ("forcing", forcing, forced)):
        print(f"{name:10}{len(rows) / min(turns):7.1f} rows/s{tokens.mean():7.1f} tokens a row")
    each = ", ".join(f"{a / b:.2f}" for a, b in zip(generating, forcing, strict=True))
    print(f"Forcing is {min(generating) / min(forcing):.2f} times as fast (by turn: {each}).")


if __name__ == "__main__":
    main()
