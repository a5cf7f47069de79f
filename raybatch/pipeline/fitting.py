"""The reducer: it merges the fit shards' statistics into densities, then calibrates."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raybatch import files
from raybatch.detector.method import Method
from raybatch.detector.scorer import Scorer
from raybatch.errors import JobError
from raybatch.passes import FloatArray, Pass
from raybatch.pipeline.backlog import Backlog, Item
from raybatch.pipeline.crew import Crew
from raybatch.pipeline.work import Answered
from raybatch.scores import Density, Statistics, ranking
from raybatch.store.keys import as_numbers


@dataclass
class _Count:
    rows: int = 0
    failed: int = 0

    def add(self, item: Item, scored: int) -> None:
        self.rows += item.rows
        self.failed += item.rows - scored


def fit_detector(method: Method, backlog: Backlog, crew: Crew) -> Scorer:
    fit, calibration = _Count(), _Count()
    scorer = Scorer(method, backlog.identity, _fit(method, backlog.of("fit"), crew, fit))
    values = _calibrate(scorer, backlog.of("calibration"), crew, calibration)
    rows = {"fit": vars(fit), "calibration": vars(calibration)}
    unreadable = sum(item.unreadable for item in backlog.of("fit") + backlog.of("calibration"))
    if fit.failed + calibration.failed > unreadable:
        # The model failed on some rows. Under another name, the next run tries them again.
        scorer = replace(scorer, identity=files.digest(backlog.identity, rows))
    return replace(scorer, calibration=values, rows=rows)


def _fit(method: Method, items: list[Item], crew: Crew, count: _Count) -> dict[str, Density]:
    merged: dict[Pass, Statistics] = {}
    for item, (scored, shard) in crew.do("Fitting", items, partial(_statistics, method)):
        count.add(item, scored)
        merged |= {
            name: merged[name].merge(s) if name in merged else s for name, s in shard.items()
        }
    if method.fitted and not merged:
        raise JobError(f"None of the {count.rows:,} fit rows has a text that can be scored.")
    recipe = method.recipe
    assert recipe.precision != "auto"
    return {
        score.name: score.fit(
            merged[score.needs],
            components=recipe.rde.components,
            seed=recipe.seed,
            precision=recipe.precision,
        )
        for score in method.fitted
    }


def _statistics(method: Method, shard: Answered) -> tuple[int, dict[Pass, Statistics]]:
    keys = as_numbers(shard.rows["key"].filter(shard.errors.is_null()))
    return len(keys), {
        name: Statistics.of(
            vars(result)["embedding"],
            keys,
            sample=any(score.needs_sample for score in method.fitted if score.needs == name),
            seed=method.recipe.seed,
        )
        for name, result in shard.results.items()
    }


def _calibrate(
    scorer: Scorer, items: list[Item], crew: Crew, count: _Count
) -> dict[str, FloatArray]:
    names = scorer.method.recipe.scores
    shards = []
    for item, values in crew.do("Calibrating", items, partial(_rankings, scorer)):
        count.add(item, len(values[names[0]]))
        shards.append(values)
    return {name: np.sort(np.concatenate([[], *(s[name] for s in shards)])) for name in names}


def _rankings(scorer: Scorer, shard: Answered) -> dict[str, FloatArray]:
    table = scorer.table(shard.results, shard.errors).filter(shard.errors.is_null())
    return {name: ranking(name, table) for name in scorer.method.recipe.scores}
