"""All that can be known to be wrong with a spec before any weights are loaded."""

from collections.abc import Collection

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from raybatch.errors import JobError
from raybatch.models import checkpoint, settings
from raybatch.models.prompt import Prompt
from raybatch.models.spec import EngineSpec, Weights
from raybatch.passes import Pass

_DEFAULT_WINDOW = 512  # T5 has no limit of its own, and was trained on inputs of this length
_NO_LIMIT = 1_000_000  # a tokenizer that knows no limit reports a huge one


def check(spec: EngineSpec, passes: Collection[Pass]) -> None:
    """Raise JobError if `spec` cannot run these passes. Reads configurations and tokenizers."""
    Blueprint(spec).check(passes)


def allowed_passes(spec: EngineSpec) -> frozenset[Pass]:
    """The passes that the model can run, `Pass.ENSEMBLE` if it is given members."""
    passes = {Pass.ENCODER, Pass.PROFILE, Pass.DECODER, Pass.ENSEMBLE}
    if checkpoint.has_dropout(checkpoint.read_config(spec.model)):
        passes.add(Pass.SAMPLES)
    return frozenset(passes)


class Blueprint:
    """What the engine knows of a spec without its weights."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self.config = checkpoint.read_config(spec.model)
        settings.check_overrides(spec.generation, self.config)
        tokenizer = checkpoint.read_tokenizer(spec.model)
        self._window = self._find_window(tokenizer)
        self.prompt = Prompt(spec.prompt, tokenizer, self._window)

    def settings(self) -> settings.Settings:
        own = checkpoint.read_generation(self._spec.model)
        return settings.resolve(own, self._spec.generation, self.config)

    def check(self, passes: Collection[Pass]) -> None:
        spec = self._spec
        if set(passes) - {Pass.ENCODER, Pass.PROFILE}:
            steps = self.settings().max_new_tokens
        if Pass.ENSEMBLE in passes:
            self._check_ensemble_size()
            for member in dict.fromkeys(spec.members):
                self._check_member(member, steps)
        if Pass.SAMPLES in passes and spec.samples < 2:
            raise JobError(f"`bleuvar` compares at least 2 samples, not {spec.samples}.")
        needs_dropout = Pass.SAMPLES in passes or (Pass.ENSEMBLE in passes and not spec.members)
        if needs_dropout and not checkpoint.has_dropout(self.config):
            raise JobError(
                f"{spec.model.location} has a dropout rate of 0, so its dropout members and "
                "samples would all be the same. Use `ensemble.members`, and leave `bleuvar` out."
            )

    def _find_window(self, tokenizer: PreTrainedTokenizerBase) -> int:
        asked, positions = self._spec.max_input_tokens, _positions(self.config)
        if asked is None:
            own = min(tokenizer.model_max_length, positions)
            return own if own < _NO_LIMIT else _DEFAULT_WINDOW
        if asked > positions:
            raise JobError(
                f"`max_input_tokens` is {asked}, but {self._spec.model.location} reads at most "
                f"{positions} tokens. Lower it."
            )
        return asked

    def _check_ensemble_size(self) -> None:
        spec = self._spec
        if spec.members and spec.dropout_members:
            raise JobError("An ensemble has either `members` or `dropout`. Remove one of them.")
        if spec.ensemble_size < 2:
            raise JobError(
                f"Ensemble scores need at least 2 members, not {spec.ensemble_size}. "
                "Set `ensemble.members` or `ensemble.dropout`."
            )

    def _check_member(self, member: Weights, steps: int) -> None:
        config = checkpoint.read_config(member)
        if (
            config.vocab_size != self.config.vocab_size
            or checkpoint.read_tokenizer(member).get_vocab() != self.prompt.tokenizer.get_vocab()
        ):
            raise JobError(
                f"The member {member.location} and the model {self._spec.model.location} have "
                "different vocabularies. Use members that were trained with the model's tokenizer."
            )
        if (positions := _positions(config)) < max(self._window, steps):
            raise JobError(
                f"The member {member.location} handles only {positions} tokens. "
                "Set `max_input_tokens` and `max_new_tokens` to that or less."
            )


def _positions(config: PreTrainedConfig) -> int:
    return getattr(config, "max_position_embeddings", _NO_LIMIT)
