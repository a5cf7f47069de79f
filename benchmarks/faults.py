"""Kill runs at random points over nights of random edits, and compare with fresh runs.

    python -m benchmarks.faults [--rounds 200] [--ray-every 10] [--seed 0]

It ends with a traceback at the first night whose result is not a fresh run's.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from tests.faults import nights
from tests.tiny import save_tiny


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--ray-every", type=int, default=10, help="Ray is slow to start.")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    executors = ["local" if (n + 1) % options.ray_every else "ray" for n in range(options.rounds)]
    kills: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        model = save_tiny(Path(scratch, "model"))
        for executor in nights(Path(scratch), model, executors, options.seed):
            kills[executor] += 1
            if executor == "ray" or kills.total() == options.rounds:
                print(f"{kills.total()} kills, {kills['ray']} on Ray: no difference", flush=True)


if __name__ == "__main__":
    main()
