"""A recipe bound to exact weights: the passes that its scores need, and the columns they give."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raybatch import files
from raybatch.config import Flag, ScoringConfig
from raybatch.detector.ingredients import ingredients
from raybatch.detector.lineup import Lineup, key_of
from raybatch.errors import JobError
from raybatch.passes import Epochs, Pass, PassResult, Step
from raybatch.scores import SCORES, Fitted, Learned, column_names


@dataclass(frozen=True)
class Method:
    recipe: ScoringConfig
    lineup: Lineup

    def having(self, **settings: Any) -> "Method":
        return replace(self, recipe=self.recipe.model_copy(update=settings))

    def needs(self, name: str) -> frozenset[Pass]:
        score = SCORES[name]
        if not isinstance(score, Learned):
            return frozenset({score.needs})
        at_hand = (p for p in score.parts.values() if key_of(p) in self.lineup.named)
        return frozenset({*score.needs, *at_hand})

    def parts(self, name: str) -> list[str]:
        """The columns of the signals that a score is made of."""
        score = SCORES[name]
        parts = score.parts if isinstance(score, Learned) else {}
        return [part for part, source in parts.items() if source in self.needs(name)]

    @property
    def signals(self) -> list[str]:
        """The scores, then their parts."""
        names = self.recipe.scores
        return list(dict.fromkeys([*names, *(p for name in names for p in self.parts(name))]))

    @property
    def columns(self) -> list[str]:
        return [column for signal in self.signals for column in column_names(signal)]

    @property
    def passes(self) -> frozenset[Pass]:
        patching = {Pass.CHARACTERS} if self.lineup.vocabulary else set()
        return frozenset(patching.union(*map(self.needs, self.recipe.scores)))

    @property
    def fitted(self) -> list[Fitted | Learned]:
        scores = (SCORES[name] for name in self.recipe.scores)
        return [score for score in scores if isinstance(score, Fitted | Learned)]

    @property
    def versions(self) -> dict[str, int]:
        return {score.name: score.version for score in self.fitted if isinstance(score, Learned)}

    @property
    def flag_score(self) -> str:
        return (self.recipe.flag or Flag()).score or self.recipe.scores[0]

    @property
    def flag_rate(self) -> float:
        return (self.recipe.flag or Flag()).rate

    @property
    def ensemble_size(self) -> int:
        """How many members decode together: 1 if no score needs the ensemble."""
        ensemble = self.recipe.ensemble
        return ensemble.size if ensemble and Pass.ENSEMBLE in self.passes else 1

    def steps(self, passes: Collection[Pass]) -> frozenset[Step]:
        grid = self.lineup.epoch_steps if Pass.EPOCHS in passes else []
        return frozenset({*passes, *(step for seed in grid for step in seed)} - {Pass.EPOCHS})

    def companions(self, steps: Collection[Step]) -> list[frozenset[Step]]:
        """The steps that `model` does not run, together where they share a checkpoint."""
        groups: dict[tuple[str, str], set[Step]] = {}
        for step in sorted(steps, key=str, reverse=True):
            if key_of(step) != "model":
                groups.setdefault((key_of(step), self.lineup.checkpoint(step).name), set()).add(
                    step
                )
        return [frozenset(group) for group in groups.values()]

    def by_pass(self, results: Mapping[Step, Any]) -> dict[Pass, PassResult]:
        """The steps' results, with the classifier's checkpoints put together if all are there."""
        found = {name: results[name] for name in Pass if name in results}
        if Pass.CLASSES in results and self.steps({Pass.EPOCHS}) <= results.keys():
            grid = [[results[s].log_probability for s in seed] for seed in self.lineup.epoch_steps]
            main = results[Pass.CLASSES]
            found[Pass.EPOCHS] = Epochs(
                main.n_tokens, main.truncated, np.moveaxis(np.array(grid), 2, 0)
            )
        return found

    def checkpoints(self) -> dict[str, dict[str, str | None]]:
        return {
            c.name: {"revision": c.revision, "fingerprint": c.fingerprint}
            for c in self.lineup.checkpoints
        }

    def ingredients(self, passes: Collection[Pass]) -> dict[str, dict[str, Any]]:
        """Of each step of these passes, by its name."""
        steps = sorted(self.steps(passes), key=str)
        return {str(step): ingredients(self.recipe, self.lineup, step) for step in steps}

    def fingerprint(self, step: Step) -> str:
        return files.digest(ingredients(self.recipe, self.lineup, step))

    def changes(self, name: Pass, earlier: Mapping[str, Mapping[str, Any]]) -> list[str]:
        """The ingredients of a pass that differ from `earlier`, which `ingredients` once gave."""
        pairs = [(now, earlier.get(step, {})) for step, now in self.ingredients({name}).items()]
        changed = (k for now, then in pairs for k in now | dict(then) if now.get(k) != then.get(k))
        return list(dict.fromkeys(changed))

    def lack(self, name: str) -> str | None:
        """What the recipe lacks for a score, in words."""
        needs = self.needs(name)
        if keys := sorted({key_of(p) for p in needs} - self.lineup.named.keys()):
            return f"more models: set `{'` and `'.join(keys)}`"
        if Pass.ENSEMBLE in needs and not self.recipe.ensemble:
            return "an ensemble: set `ensemble.members` or `ensemble.dropout`"
        if Pass.EPOCHS in needs and self.recipe.classifier:
            is_single = self.lineup.named["classifier"].name == self.recipe.classifier.name
            if is_single:
                return (
                    "a checkpoint for each seed and epoch: set `classifier` to a folder that "
                    "`raybatch train --kind classifier` wrote"
                )
        return None

    def check_scores(self) -> None:
        for name in self.recipe.scores:
            if lack := self.lack(name):
                raise JobError(f"The score {name} needs {lack}.")
        if self.flag_score not in self.recipe.scores:
            raise JobError(f"flag.score is {self.flag_score}: add it to `scores`.")
