"""A method's models as `raybatch.models` wants them described, and what it says they can do."""

from collections.abc import Collection
from dataclasses import replace

from raybatch.checkpoints import Checkpoint
from raybatch.detector.lineup import key_of
from raybatch.detector.method import Method
from raybatch.models.spec import CompanionSpec, EngineSpec, Precision, Weights
from raybatch.passes import Pass, Step, pass_of


def engine_passes(steps: Collection[Step]) -> frozenset[Pass]:
    """Those that need the weights of `model` or of the ensemble."""
    return frozenset(pass_of(s) for s in steps if key_of(s) == "model") - {Pass.CHARACTERS}


def engine_spec(method: Method, *, weights: bool = True) -> EngineSpec:
    recipe = method.recipe
    assert recipe.model
    return EngineSpec(
        model=_fetch(method, method.lineup.named["model"], weights),
        prompt=recipe.model.prompt,
        chat=recipe.model.chat,
        source_language=recipe.model.source_language,
        target_language=recipe.model.target_language,
        max_input_tokens=recipe.model.max_input_tokens,
        pool_tokens=recipe.pooling.tokens,
        pool_layers=recipe.pooling.layers,
        generation=recipe.generation.for_transformers(),
        members=tuple(_fetch(method, member, weights) for member in method.lineup.members),
        dropout_members=recipe.ensemble.dropout if recipe.ensemble else 0,
        samples=recipe.bleuvar.samples,
        precision=_precision(method),
        seed=recipe.seed,
    )


def companion_spec(method: Method, step: Step, *, weights: bool = True) -> CompanionSpec:
    return CompanionSpec(
        weights=_fetch(method, method.lineup.checkpoint(step), weights),
        max_input_tokens=getattr(method.recipe, key_of(step)).max_input_tokens,
        precision=_precision(method),
        seed=method.recipe.seed,
    )


def check_models(method: Method, passes: Collection[Pass]) -> None:
    """Refuse what configurations and tokenizers show to be impossible. Imports torch."""
    from raybatch.engine import checks

    steps = sorted(method.steps(passes), key=str)
    if any(key_of(step) == "model" for step in steps):
        checks.check(engine_spec(method, weights=False), engine_passes(steps))
    for name in dict.fromkeys(pass_of(step) for step in steps if key_of(step) != "model"):
        from raybatch.engine import companions

        specs = [companion_spec(method, s, weights=False) for s in steps if pass_of(s) == name]
        companions.check(name, specs)


def allowed_passes(method: Method) -> frozenset[Pass]:
    """All but those that the architecture of `model` rules out. Imports torch."""
    if not method.recipe.model:
        return frozenset(Pass)
    from raybatch.engine import checks

    own = checks.allowed_passes(engine_spec(method, weights=False))
    return frozenset(Pass) - engine_passes(list(Pass)) | own


def _fetch(method: Method, checkpoint: Checkpoint, weights: bool) -> Weights:
    found = checkpoint.fetch(weights=weights)
    return replace(found, trust_remote_code=method.recipe.trust_remote_code)


def _precision(method: Method) -> Precision:
    return "float32" if method.recipe.precision == "auto" else method.recipe.precision
