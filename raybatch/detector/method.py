"""A recipe bound to exact weights: which passes it needs, and what shapes each one's results."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from raybatch import files
from raybatch.checkpoints import Checkpoint, resolve
from raybatch.errors import JobError
from raybatch.job import Flag, Recipe
from raybatch.models.spec import EngineSpec
from raybatch.passes import Pass
from raybatch.scores import SCORES, Fitted

if TYPE_CHECKING:
    from raybatch.models.engine import Engine

# Raise a pass's version whenever its results change for the same inputs.
VERSIONS = {Pass.ENCODER: 1, Pass.DECODER: 1, Pass.ENSEMBLE: 1, Pass.SAMPLES: 1}


@dataclass(frozen=True)
class Method:
    recipe: Recipe
    model: Checkpoint
    members: tuple[Checkpoint, ...]

    @classmethod
    def bind(cls, recipe: Recipe, revisions: Mapping[str, str | None]) -> "Method":
        """Find the recipe's models; `revisions` pins those that the recipe does not."""
        assert recipe.model and recipe.model.name
        model = resolve(
            recipe.model.name, recipe.model.revision or revisions.get(recipe.model.name)
        )
        names = recipe.ensemble.members if recipe.ensemble else []
        members = (model if n == model.name else resolve(n, revisions.get(n)) for n in names)
        return cls(recipe, model, tuple(members))

    def having(self, **settings: Any) -> "Method":
        return replace(self, recipe=self.recipe.model_copy(update=settings))

    @property
    def passes(self) -> frozenset[Pass]:
        return frozenset(SCORES[name].needs for name in self.recipe.scores)

    @property
    def fitted(self) -> list[Fitted]:
        scores = (SCORES[name] for name in self.recipe.scores)
        return [score for score in scores if isinstance(score, Fitted)]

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

    def checkpoints(self) -> dict[str, dict[str, str | None]]:
        return {
            c.name: {"revision": c.revision, "fingerprint": c.fingerprint}
            for c in (self.model, *self.members)
        }

    def ingredients(self, name: Pass) -> dict[str, Any]:
        """All that shapes a pass's result for a row, and nothing else."""
        recipe = self.recipe
        assert recipe.model
        found: dict[str, Any] = {
            "version": VERSIONS[name],
            "model": self.model.fingerprint,
            "prompt": recipe.model.prompt,
            "max_input_tokens": recipe.model.max_input_tokens,
            "precision": recipe.precision,
        }
        if name in (Pass.ENCODER, Pass.DECODER):
            found["pooling"] = recipe.pooling.model_dump()
        if name != Pass.ENCODER:
            found["generation"] = recipe.generation.for_transformers()
        if name == Pass.SAMPLES:
            found |= {"bleuvar": recipe.bleuvar.samples, "seed": recipe.seed}
        if name == Pass.ENSEMBLE and recipe.ensemble:
            found["ensemble"] = [m.fingerprint for m in self.members] or recipe.ensemble.dropout
            if recipe.ensemble.dropout:
                found["seed"] = recipe.seed
        return found

    def fingerprint(self, name: Pass) -> str:
        return files.digest(self.ingredients(name))

    def changes(self, name: Pass, earlier: Mapping[str, Any]) -> list[str]:
        """The ingredients of a pass that differ from `earlier`."""
        return [key for key, value in self.ingredients(name).items() if earlier.get(key) != value]

    def engine_spec(self, *, weights: bool = True) -> EngineSpec:
        recipe = self.recipe
        assert recipe.model
        return EngineSpec(
            model=self.model.fetch(weights=weights),
            prompt=recipe.model.prompt,
            max_input_tokens=recipe.model.max_input_tokens,
            pool_tokens=recipe.pooling.tokens,
            pool_layers=recipe.pooling.layers,
            generation=recipe.generation.for_transformers(),
            members=tuple(member.fetch(weights=weights) for member in self.members),
            dropout_members=recipe.ensemble.dropout if recipe.ensemble else 0,
            samples=recipe.bleuvar.samples,
            precision="float32" if recipe.precision == "auto" else recipe.precision,
            seed=recipe.seed,
        )

    def load_engine(self, passes: Collection[Pass], device: str, **options: Any) -> "Engine":
        from raybatch.models.engine import Engine  # imports torch

        engine = Engine(self.engine_spec(), device, **options)
        engine.load(passes)
        for checkpoint in {self.model, *self.members}:
            checkpoint.confirm()
        return engine

    def check_scores(self) -> None:
        needing = [name for name in self.recipe.scores if SCORES[name].needs == Pass.ENSEMBLE]
        if needing and not self.recipe.ensemble:
            raise JobError(
                f"The score {needing[0]} needs an ensemble: "
                "set `ensemble.members` or `ensemble.dropout`."
            )
        if self.flag_score not in self.recipe.scores:
            raise JobError(f"flag.score is {self.flag_score}: add it to `scores`.")
