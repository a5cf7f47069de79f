"""All that shapes a step's result for a row, and nothing else. Results are stored under it."""

from typing import Any

from raybatch import files
from raybatch.config import ScoringConfig
from raybatch.detector.lineup import Lineup, key_of
from raybatch.passes import Pass, Step, pass_of

# Give a pass a higher version here whenever its results change for the same inputs.
VERSIONS = dict.fromkeys(Pass, 1)


def ingredients(recipe: ScoringConfig, lineup: Lineup, step: Step) -> dict[str, Any]:
    name, key = pass_of(step), key_of(step)
    found: dict[str, Any] = {
        "version": VERSIONS[name],
        key: lineup.checkpoint(step).fingerprint,
        "max_input_tokens": getattr(recipe, key).max_input_tokens,
        "precision": recipe.precision,
    }
    if recipe.trust_remote_code:
        found["trust_remote_code"] = True
    if key == "model":
        found |= _of_the_input(recipe, lineup)
    if name in (Pass.ENCODER, Pass.DECODER):
        found["pooling"] = recipe.pooling.model_dump()
    if name in (Pass.DECODER, Pass.ENSEMBLE, Pass.SAMPLES):
        found["generation"] = recipe.generation.for_transformers()
    if name in (Pass.SAMPLES, Pass.CLASS_DROPOUT):
        found["seed"] = recipe.seed
    if name == Pass.SAMPLES:
        found["bleuvar"] = recipe.bleuvar.samples
    if name == Pass.ENSEMBLE and recipe.ensemble:
        found["ensemble"] = [m.fingerprint for m in lineup.members] or recipe.ensemble.dropout
        if recipe.ensemble.dropout:
            found["seed"] = recipe.seed
    return found


def _of_the_input(recipe: ScoringConfig, lineup: Lineup) -> dict[str, Any]:
    """An option that is not in use is left out, so that adding one keeps users' stored results."""
    assert recipe.model
    options = {"chat", "source_language", "target_language"}
    found = recipe.model.model_dump(include=options, exclude_defaults=True)
    if vocabulary := lineup.vocabulary:
        found["vocabulary"] = files.digest(vocabulary.known, vocabulary.oov)
    return found | {"prompt": recipe.model.prompt}
