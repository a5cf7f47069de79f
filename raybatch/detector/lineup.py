"""The exact models that a recipe names."""

from collections.abc import Mapping
from dataclasses import dataclass

from raybatch.checkpoints import Checkpoint, resolve, resolve_first_seed, resolve_training
from raybatch.config import ScoringConfig
from raybatch.config.schema import Companion, Model
from raybatch.oov import Vocabulary
from raybatch.passes import Epoch, Pass, Step, pass_of

# The job key of the model that runs each pass. The others are run by `model`.
COMPANION_OF = {
    Pass.CLASSES: "classifier",
    Pass.CLASS_DROPOUT: "classifier",
    Pass.EPOCHS: "classifier",
    Pass.LANGUAGE: "language_model",
    Pass.SENTENCE: "sentence_encoder",
}


def key_of(step: Step) -> str:
    return COMPANION_OF.get(pass_of(step), "model")


@dataclass(frozen=True)
class Lineup:
    named: Mapping[str, Checkpoint]  # by job key; of a classifier, the first seed's last epoch
    members: tuple[Checkpoint, ...]
    training: list[list[Checkpoint]]  # the classifier's, by seed and epoch
    vocabulary: Vocabulary | None

    @classmethod
    def find(
        cls,
        recipe: ScoringConfig,
        revisions: Mapping[str, str | None],  # pins the models that the recipe does not
        vocabulary: Vocabulary | None = None,  # in place of the recipe's file
    ) -> "Lineup":
        def pinned(section: Model | Companion) -> tuple[str, str | None]:
            assert section.name
            return section.name, section.revision or revisions.get(section.name)

        named, training = {}, []
        if recipe.model:
            named["model"] = resolve(*pinned(recipe.model))
            if recipe.model.vocabulary and vocabulary is None:
                vocabulary = Vocabulary.load(recipe.model.vocabulary)
        if recipe.classifier:
            training = resolve_training(*pinned(recipe.classifier))
            named["classifier"] = training[0][-1]
        if recipe.language_model:
            named["language_model"] = resolve_first_seed(*pinned(recipe.language_model))
        if recipe.sentence_encoder:
            named["sentence_encoder"] = resolve(*pinned(recipe.sentence_encoder))
        known = {checkpoint.name: checkpoint for checkpoint in named.values()}
        names = recipe.ensemble.members if recipe.ensemble else []
        members = tuple(known.get(n) or resolve(n, revisions.get(n)) for n in names)
        return cls(named, members, training, vocabulary)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        epochs = (checkpoint for seed in self.training for checkpoint in seed)
        return list(dict.fromkeys([*self.named.values(), *self.members, *epochs]))

    @property
    def epoch_steps(self) -> list[list[Step]]:
        """The steps that make up `Pass.EPOCHS`, by seed and epoch."""
        steps: list[list[Step]] = [
            [Epoch(seed, epoch) for epoch in range(len(epochs))]
            for seed, epochs in enumerate(self.training)
        ]
        steps[0][-1] = Pass.CLASSES
        return steps

    def checkpoint(self, step: Step) -> Checkpoint:
        if isinstance(step, Epoch):
            return self.training[step.seed][step.epoch]
        return self.named[key_of(step)]
