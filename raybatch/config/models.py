"""The exact models that a scoring config names."""

from collections.abc import Mapping
from dataclasses import dataclass

from raybatch.checkpoints import Checkpoint, resolve, resolve_first_seed, resolve_training
from raybatch.config.schema import Model, NamedModel, ScoringConfig
from raybatch.oov import Vocabulary
from raybatch.passes import Pass


@dataclass(frozen=True)
class ResolvedModels:
    named: Mapping[str, Checkpoint]  # by job key; of a classifier, the first seed's last epoch
    members: tuple[Checkpoint, ...]
    training: list[list[Checkpoint]]  # the classifier's, by seed and epoch
    vocabulary: Vocabulary | None

    @classmethod
    def find(
        cls,
        settings: ScoringConfig,
        revisions: Mapping[str, str | None],  # pins the models that the settings do not
        hashed: Mapping[str, str],  # as `resolve` takes it
        vocabulary: Vocabulary | None = None,  # in place of the settings' file
    ) -> "ResolvedModels":
        def pinned(section: Model | NamedModel) -> tuple[str, str | None, Mapping[str, str]]:
            assert section.name
            return section.name, section.revision or revisions.get(section.name), hashed

        named, training = {}, []
        if settings.model:
            named["model"] = resolve(*pinned(settings.model))
            if settings.model.vocabulary and vocabulary is None:
                vocabulary = Vocabulary.load(settings.model.vocabulary)
        if settings.classifier:
            training = resolve_training(*pinned(settings.classifier))
            named["classifier"] = training[0][-1]
        if settings.language_model:
            named["language_model"] = resolve_first_seed(*pinned(settings.language_model))
        if settings.sentence_encoder:
            named["sentence_encoder"] = resolve(*pinned(settings.sentence_encoder))
        known = {checkpoint.name: checkpoint for checkpoint in named.values()}
        names = settings.ensemble.members if settings.ensemble else []
        members = tuple(known.get(n) or resolve(n, revisions.get(n), hashed) for n in names)
        return cls(named, members, training, vocabulary)

    @property
    def checkpoints(self) -> list[Checkpoint]:
        epochs = (checkpoint for seed in self.training for checkpoint in seed)
        return list(dict.fromkeys([*self.named.values(), *self.members, *epochs]))

    def checkpoint(self, name: Pass) -> Checkpoint:
        if name.checkpoint is None:
            return self.named[name.model]
        seed, epoch = name.checkpoint
        return self.training[seed][epoch]

    def identities(self) -> dict[str, dict[str, str | None]]:
        return {
            c.name: {"revision": c.revision, "fingerprint": c.fingerprint} for c in self.checkpoints
        }
