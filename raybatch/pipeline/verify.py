"""`resources.verify`: does a gang on this cluster give the scores of one process?"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raybatch.cluster.pool import Pool
from raybatch.detector.method import Method
from raybatch.detector.runner import Runner
from raybatch.errors import JobError, RunError
from raybatch.passes import Pass
from raybatch.scores import SCORES, Formula

# Of a score's size, or absolute below 1.
TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2}

_TEXTS = (
    "Where is my parcel?",
    "The lid arrived cracked.",
    "Please send the invoice again, with our new address on it.",
    "I was charged twice for one order and would like the second payment back.",
)


@dataclass(frozen=True)
class _Comparison:
    method: Method

    def read(self, item: int) -> tuple[str, ...]:
        return _TEXTS

    def prepare(self, loaded: tuple[str, ...], runner: Runner) -> None:
        """There is one item, so none is ever read ahead."""

    def run(self, loaded: tuple[str, ...], runner: Runner, leader: bool) -> float | None:
        task = loaded, [None] * len(loaded), {Pass.ENSEMBLE}
        spread = runner.run(*task)
        if not leader:
            return None
        packed = Runner(self.method, (), runner.device).run(*task)
        if errors := spread.errors or packed.errors:
            raise RunError(f"The gang cannot be verified: {next(iter(errors.values()))}.")
        scores = [s for s in SCORES.values() if isinstance(s, Formula) and s.needs == Pass.ENSEMBLE]
        ours, theirs = (
            np.array([score.compute(outcome.results[Pass.ENSEMBLE]) for score in scores])
            for outcome in (spread, packed)
        )
        return float((np.abs(ours - theirs) / np.maximum(1, np.abs(theirs))).max())


def verify_gang(pool: Pool, method: Method) -> dict[str, Any]:
    """Decode a few texts with the members spread over a gang, and again packed in its leader."""
    if pool.actors_a_gang < 2:
        raise JobError(
            "resources.verify compares spread members with packed ones, and this job's are not "
            "spread. Give an `ensemble`, one of its scores, and `resources.members_per_actor: 1`."
        )
    pool.get_ready(partial(Runner, method), frozenset({Pass.ENSEMBLE}), 1)
    [(_, difference)] = pool.map(_Comparison(method), [0], lambda _: None)
    tolerance = TOLERANCE[method.recipe.precision]
    if not difference <= tolerance:
        raise RunError(
            f"Spread and packed members disagree on this cluster: their scores differ by "
            f"{difference:.2g}, where {tolerance:g} is allowed. Do not trust its ensemble scores."
        )
    return {"difference": difference, "tolerance": tolerance}
