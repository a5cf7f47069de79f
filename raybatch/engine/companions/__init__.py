"""The models of Meta-Crafting: a classifier, a causal language model and a sentence encoder."""

from collections.abc import Callable, Sequence

from raybatch.engine.companions import classifier, language, sentence
from raybatch.engine.companions.companion import Companion
from raybatch.errors import JobError
from raybatch.models.spec import CompanionSpec
from raybatch.passes import Pass

__all__ = ["Companion", "check", "load"]

_KINDS: dict[Pass, type[Companion]] = {
    Pass.CLASSES: classifier.Classifier,
    Pass.CLASS_DROPOUT: classifier.Classifier,
    Pass.LANGUAGE: language.LanguageModel,
    Pass.SENTENCE: sentence.SentenceEncoder,
}


def load(
    name: Pass,
    spec: CompanionSpec,
    device: str = "cpu",
    on_progress: Callable[[int], None] = lambda rows: None,
) -> Companion:
    """The model that runs this pass. A classifier runs both CLASSES and CLASS_DROPOUT."""
    return _KINDS[name](spec, device, on_progress)


def check(name: Pass, specs: Sequence[CompanionSpec]) -> None:
    """Raise JobError if these cannot run the pass. Reads configurations and tokenizers."""
    configs = {spec.weights.location: _KINDS[name].prepare(spec)[0] for spec in specs}
    if name is Pass.CLASSES:
        classifier.check_same_labels(configs)
    for location, config in configs.items():
        if name is Pass.CLASS_DROPOUT and not classifier.has_dropout(config):
            raise JobError(
                f"{location} has a dropout rate of 0, so its dropout samples would all be the "
                "same. Leave `meta` and `meta_mc_bald` out, or use a classifier with dropout."
            )
