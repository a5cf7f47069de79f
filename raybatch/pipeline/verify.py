"""`resources.verify`: does a gang on this cluster give the scores of one process?"""

import numpy as np
import pyarrow as pa

from raybatch.cluster.executor import Executor
from raybatch.cluster.worker import Worker
from raybatch.config.resolved import ResolvedConfig
from raybatch.errors import JobError, RunError
from raybatch.report.schema import Agreement
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.scores import SCORES
from raybatch.scores.rows import Rows
from raybatch.scores.score import Fit

# Of a score's size, or absolute below 1.
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2, "int8": 5e-2}

_TEXTS = (
    "Where is my parcel?",
    "The lid arrived cracked.",
    "Please send the invoice again, with our new address on it.",
    "I was charged twice for one order and would like the second payment back.",
)


class _Comparison:
    def read(self, task: int, worker: Worker) -> pa.Table:
        return pa.table({"text": _TEXTS})

    def run(self, rows: pa.Table, worker: Worker) -> float | None:
        spread = worker.runner({ENSEMBLE}).run(rows, {ENSEMBLE})
        if not worker.is_leader:
            return None
        alone = Worker(worker.config, worker.device, lambda rows: None)
        packed = alone.runner({ENSEMBLE}).run(rows, {ENSEMBLE})
        if errors := spread.errors or packed.errors:
            raise RunError(f"The gang cannot be verified: {next(iter(errors.values()))}.")
        scores = [score for score in SCORES.values() if score.needs == (ENSEMBLE,)]
        keys = np.arange(len(rows), dtype=np.uint64)
        ours, theirs = (
            np.array([s.compute(Fit(), Rows(keys, outcome.results))[s.name] for s in scores])
            for outcome in (spread, packed)
        )
        return float((np.abs(ours - theirs) / np.maximum(1, np.abs(theirs))).max())

    def complete(self, difference: float | None, worker: Worker) -> float | None:
        return difference


def verify_gang(executor: Executor, config: ResolvedConfig) -> Agreement:
    """Decode a few texts with the members spread over a gang, and again packed in its leader."""
    if executor.workers_a_gang < 2:
        raise JobError(
            "resources.verify compares spread members with packed ones, and this job's are not "
            "spread. Give an `ensemble`, one of its scores, and `resources.members_per_actor: 1`."
        )
    executor.load(config, {ENSEMBLE}, 1)
    [(_, difference)] = executor.infer(_Comparison(), [0], lambda _: None)
    tolerance = TOLERANCE[config.settings.precision]
    if not difference <= tolerance:
        raise RunError(
            f"Spread and packed members disagree on this cluster: their scores differ by "
            f"{difference:.2g}, where {tolerance:g} is allowed. Do not trust its ensemble scores."
        )
    return {"difference": difference, "tolerance": tolerance}
