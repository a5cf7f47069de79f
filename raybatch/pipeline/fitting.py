"""The reducer: it merges the fit shards' statistics into densities, then calibrates."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from raybatch import files
from raybatch.detector.method import Method
from raybatch.detector.scorer import Scorer
from raybatch.errors import JobError
from raybatch.passes import FloatArray, Pass
from raybatch.pipeline.backlog import Backlog
from raybatch.pipeline.crew import Crew
from raybatch.pipeline.item import Item
from raybatch.pipeline.work import Answered
from raybatch.scores import Density, Fit, Fitted, Learned, Rows, Statistics, ranking
from raybatch.scores.density import FitOptions


@dataclass
class _Count:
    rows: int = 0
    failed: int = 0

    def add(self, item: Item, scored: int) -> None:
        self.rows += item.rows
        self.failed += item.rows - scored


def fit_detector(method: Method, backlog: Backlog, crew: Crew) -> Scorer:
    fit, calibration = _Count(), _Count()
    scorer = Scorer(method, backlog.identity, *_fit(method, backlog.of("fit"), crew, fit))
    values, keys = _calibrate(scorer, backlog.of("calibration"), crew, calibration)
    rows = {"fit": vars(fit), "calibration": vars(calibration)}
    unreadable = sum(item.unreadable for item in backlog.of("fit") + backlog.of("calibration"))
    if fit.failed + calibration.failed > unreadable:
        # The model failed on some rows. Under another name, the next run tries them again.
        scorer = replace(scorer, identity=files.digest(backlog.identity, rows))
    return replace(scorer, calibration=values, rows=rows, calibration_keys=keys)


@dataclass(frozen=True)
class _Evidence:
    """What the fit needs of some rows. Its size is bounded, however many they are."""

    rows: int
    statistics: dict[Pass, Statistics]
    sample: Rows | None

    @classmethod
    def of(cls, method: Method, shard: Answered) -> "_Evidence":
        rows, seed = shard.results, method.recipe.seed
        densities = [score for score in method.fitted if isinstance(score, Fitted) and rows.results]
        statistics = {
            name: Statistics.of(
                rows.results[name].embedding,
                rows.keys,
                sample=any(score.needs_sample for score in densities if score.needs == name),
                seed=seed,
            )
            for name in {score.needs for score in densities}
        }
        most = _most_rows(method)
        return cls(len(rows.keys), statistics, rows.sample(most, seed) if most else None)

    def merge(self, other: "_Evidence", method: Method) -> "_Evidence":
        if not self.rows or not other.rows:
            return self if self.rows else other
        statistics = {name: s.merge(other.statistics[name]) for name, s in self.statistics.items()}
        sample = None
        if self.sample and other.sample:
            sample = (self.sample + other.sample).sample(_most_rows(method), method.recipe.seed)
        return _Evidence(self.rows + other.rows, statistics, sample)


def _most_rows(method: Method) -> int:
    return max((s.most_rows for s in method.fitted if isinstance(s, Learned)), default=0)


def _fit(
    method: Method, items: list[Item], crew: Crew, count: _Count
) -> tuple[dict[str, Density], dict[str, Fit]]:
    evidence = _Evidence(0, {}, None)
    for item, shard in crew.do("Fitting", items, partial(_Evidence.of, method)):
        count.add(item, shard.rows)
        evidence = evidence.merge(shard, method)
    if method.fitted and not evidence.rows:
        raise JobError(f"None of the {count.rows:,} fit rows has a text that can be scored.")
    recipe = method.recipe
    assert recipe.precision != "auto"
    options = FitOptions(recipe.rde.components, recipe.seed, recipe.precision)
    densities, fits = {}, {}
    for score in method.fitted:
        if isinstance(score, Fitted):
            densities[score.name] = score.fit(evidence.statistics[score.needs], **vars(options))
        else:
            assert evidence.sample
            fits[score.name] = _learn(score, evidence.sample, options)
    return densities, fits


def _learn(score: Learned, sample: Rows, options: FitOptions) -> Fit:
    fit = score.fit(sample.sample(score.most_rows, options.seed), options)
    if len(sample.keys) < score.most_rows:
        return fit
    note = f"Fitted on a seeded sample of {score.most_rows:,} distinct fit rows."
    return replace(fit, notes=(*fit.notes, note))


def _calibrate(
    scorer: Scorer, items: list[Item], crew: Crew, count: _Count
) -> tuple[dict[str, FloatArray], dict[str, np.ndarray]]:
    names = scorer.method.signals
    shards = []
    for item, values in crew.do("Calibrating", items, partial(_rankings, scorer)):
        count.add(item, len(values[names[0]]))
        shards.append(values)
    values = {name: np.concatenate([[], *(s[name] for s in shards)]) for name in names}
    keys = np.concatenate([np.empty(0, np.uint64), *(s["key"] for s in shards)])
    ordered = {name: keys[np.argsort(values[name])] for name in scorer.method.recipe.scores}
    return {name: np.sort(values[name]) for name in names}, ordered


def _rankings(scorer: Scorer, shard: Answered) -> dict[str, np.ndarray]:
    table = scorer.table(shard.results, shard.errors).filter(shard.errors.is_null())
    return {name: ranking(name, table) for name in scorer.method.signals} | {
        "key": shard.results.keys
    }
