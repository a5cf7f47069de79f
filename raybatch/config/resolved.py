"""A scoring config bound to exact weights: its scores, their passes, and what shapes those."""

import functools
import json
import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from raybatch import files, served
from raybatch.checkpoints import Checkpoint
from raybatch.config.models import ResolvedModels
from raybatch.config.schema import Flag, Pooling, ScoringConfig
from raybatch.errors import JobError, RunError
from raybatch.models import architectures, hub
from raybatch.models.fetching import read_json
from raybatch.models.sentence_config import SentenceConfig, read_sentence_config
from raybatch.models.spec import ENGINE_VERSION, EngineSpec, Weights
from raybatch.passes import Pass
from raybatch.runners import SUPPLIERS
from raybatch.runners.answer import ANSWER
from raybatch.runners.characters import CHARACTERS
from raybatch.runners.classes import CLASSES
from raybatch.runners.epochs import EPOCHS, epoch_passes, stack_epochs
from raybatch.runners.windows import WINDOWS
from raybatch.scores import SCORES, column_names
from raybatch.scores.answers import review_score
from raybatch.scores.error_features import EVIDENCE
from raybatch.scores.score import Score
from raybatch.served.spec import ServedSpec
from raybatch.user_code import Function, find_function

_INPUT_OPTIONS = {"chat", "chat_template_kwargs", "source_language", "target_language"}


@dataclass(frozen=True)
class ResolvedConfig:
    settings: ScoringConfig
    models: ResolvedModels
    evidence: frozenset[str] = frozenset()  # the kinds that `p_error` reads
    logged: bool = False  # whether `logprobs` come from the logs alone, and never from the model
    generates: bool = False  # whether `model` writes the answers of some corpus
    rounds: bool = True  # false for a detector from before vectors were rounded
    # False for a detector from before chats' earlier messages and other models' windows were read.
    reads_whole_rows: bool = True
    engine_version: int = ENGINE_VERSION
    saved_scores: Mapping[str, Score] = field(default_factory=dict)  # a detector's earlier versions
    # Whether the model can score logged answers, under a digest of it and its settings, if asked.
    can_answer: Mapping[str, bool] = field(default_factory=dict)
    functions: Mapping[str, Function] = field(default_factory=dict)  # of `custom_scores`

    def with_functions(self, folder: str | None) -> "ResolvedConfig":
        """Finds those of its custom scores, and imports nothing."""
        functions = {}
        for name in filter(self.settings.custom_scores.__contains__, self.settings.scores):
            try:
                functions[name] = find_function(self.settings.custom_scores[name], folder)
            except JobError as error:
                raise JobError(f"custom_scores.{name}: {error}") from None
        return replace(self, functions=functions)

    @property
    def custom_scores(self) -> dict[str, Function]:
        return {name: code for name, code in self.functions.items() if name in self.settings.scores}

    @property
    def code_digests(self) -> dict[str, str]:
        return {name: code.digest for name, code in self.custom_scores.items()}

    def having(self, **changes: Any) -> "ResolvedConfig":
        return replace(self, settings=self.settings.model_copy(update=changes))

    def score(self, name: str) -> Score:
        if name in self.saved_scores:
            return self.saved_scores[name]
        score, settings = SCORES[name], self.settings
        if settings.model and not settings.model.endpoint:
            return (settings.classifier and score.with_a_classifier) or score
        if settings.classifier:
            return score.of_a_classifier or score
        return (settings.sentence_encoder and score.of_a_sentence_encoder) or score

    def needs(self, name: str) -> frozenset[Pass]:
        score = self.score(name)
        if score.made_from:
            return self.needs(score.made_from)
        at_hand = (p for p, _ in score.parts.values() if p.model in self.models.named)
        read = (EVIDENCE[kind].source for kind in self.evidence if score.rated)
        passes = {*score.needs, *at_hand, *read}
        passes |= {supplier for p in passes for supplier in self.suppliers(p).values()}
        if WINDOWS.keys() >= set(score.needs) and not score.rated:
            passes |= {
                WINDOWS[head] for head in passes & WINDOWS.keys() if self._reads_windows(head)
            }
        return frozenset(passes - {ANSWER} if self.logged else passes)

    def suppliers(self, name: Pass) -> dict[str, Pass]:
        """The passes whose results a pass reads in place of logged columns, by column."""
        is_written = {"output": self.generates, "samples": self.settings.generation.samples}
        return {column: SUPPLIERS[column] for column in name.reads if is_written.get(column)}

    def is_served(self, name: Pass) -> bool:
        return self.settings.is_served(name.model)

    def runs_locally(self, passes: Collection[Pass]) -> bool:
        """Whether any of them needs torch and a device."""
        return not all(map(self.is_served, passes))

    def first_passes(self, passes: Collection[Pass]) -> frozenset[Pass]:
        """Those that end for all rows before others begin: a server's, and a supplying model's."""
        is_read = any(map(self.suppliers, passes))
        return frozenset(p for p in passes if self.is_served(p) or (is_read and p.model == "model"))

    def windowed(self, name: str) -> list[Pass]:
        """The passes whose windows a score reads. A row gets the value of its highest window."""
        needs = self.needs(name)
        return [head for head, windows in WINDOWS.items() if windows in needs]

    def answer_evidence(self, name: str) -> frozenset[str]:
        """What a corpus must have for a score, besides its texts."""
        score = SCORES[name]
        if score.rated:
            return self.evidence
        return frozenset({"logprobs"}) if ANSWER in score.needs else score.checks_against

    @property
    def has_windows(self) -> bool:
        return not self.settings.model or self.settings.model.long_inputs == "windows"

    def _reads_windows(self, head: Pass) -> bool:
        return self.has_windows and (self.reads_whole_rows or head.model == "model")

    def parts(self, name: str) -> list[str]:
        """The columns of the signals that a score is made of."""
        return [part for part, (p, _) in self.score(name).parts.items() if p in self.needs(name)]

    @property
    def signals(self) -> list[str]:
        """The scores, then their parts."""
        names = self.settings.scores
        return list(dict.fromkeys([*names, *(p for name in names for p in self.parts(name))]))

    @property
    def columns(self) -> list[str]:
        return [column for signal in self.signals for column in column_names(signal)]

    @property
    def passes(self) -> frozenset[Pass]:
        columns = {CHARACTERS: self.models.vocabulary, CLASSES: self.settings.classifier}
        return self.score_passes.union(name for name, wanted in columns.items() if wanted)

    @property
    def score_passes(self) -> frozenset[Pass]:
        return frozenset().union(*map(self.needs, self.settings.scores))

    @property
    def fitted(self) -> list[Score]:
        return [self.score(name) for name in self.settings.scores if SCORES[name].fit]

    @property
    def versions(self) -> dict[str, int]:
        return {name: self.score(name).version for name in self.signals if name in SCORES}

    @property
    def flag_score(self) -> str:
        return (self.settings.flag or Flag()).score or self.settings.scores[0]

    @property
    def review_score(self) -> str | None:
        return review_score(self.settings.scores)

    @property
    def reads_labels(self) -> bool:
        """Whether a score reads the label of each row that it scores."""
        return any(SCORES[name].labels == "of every row" for name in self.settings.scores)

    @property
    def reads_answers(self) -> bool:
        return bool(self.review_score) or any(name.decodes for name in self.passes)

    @property
    def flag_rate(self) -> float:
        return (self.settings.flag or Flag()).rate

    @property
    def ensemble_size(self) -> int:
        """How many members decode together: 1 if no score needs the ensemble."""
        ensemble = self.settings.ensemble
        return ensemble.size if ensemble and any(name.ensemble for name in self.passes) else 1

    @property
    def falls_back(self) -> bool:
        """Whether `model` decodes, and does so through `generate`."""
        decodes = any(name.decodes for name in self.passes)
        return decodes and not self.settings.is_served("model") and not self._has_fast_search()

    def stored(self, passes: Collection[Pass]) -> frozenset[Pass]:
        """The passes as they are computed and stored: `epochs` is one for each checkpoint."""
        grid = self._epoch_passes() if EPOCHS in passes else []
        passes = passes if self.rounds else [name.without_rounding() for name in passes]
        return frozenset({*passes, *(name for seed in grid for name in seed)} - {EPOCHS})

    def results(self, stored: Mapping[Pass, Any]) -> dict[Pass, Any]:
        """The stored passes' results as scores read them."""
        found = {name: result for name, result in stored.items() if name.checkpoint is None}
        if EPOCHS in self.passes and self.stored({EPOCHS}) <= stored.keys():
            found[EPOCHS] = stack_epochs(self._epoch_passes(), stored)
        return found

    def by_model(self, passes: Collection[Pass]) -> list[frozenset[Pass]]:
        """Stored passes, together where they share a checkpoint.

        Those of `model` come last, but for any that read what it writes.
        """
        groups: dict[tuple[str, Checkpoint], set[Pass]] = {}
        for name in sorted(
            passes, key=lambda p: (bool(self.suppliers(p)), p.model == "model", p.name)
        ):
            groups.setdefault((name.model, self.models.checkpoint(name)), set()).add(name)
        return [frozenset(group) for group in groups.values()]

    def served_spec(self, model: str) -> ServedSpec:
        """For the runner of the served model under this job key."""
        settings, section = self.settings, getattr(self.settings, model)
        given = section.model_dump(include=ServedSpec.__annotations__.keys())
        evidence = (self.answer_evidence(name) for name in settings.scores)
        return ServedSpec(
            model,
            **given,
            seed=settings.seed,
            max_new_tokens=settings.generation.max_new_tokens,
            samples=settings.generation.samples,
            temperature=settings.generation.temperature or 1,
            needs_logprobs=any("logprobs" in kinds for kinds in evidence),
        )

    def spec(self, name: Pass, *, weights: bool = True) -> EngineSpec:
        """For the runner of a pass. Without `weights`, none is copied from object storage."""
        settings = self.settings

        def fetch(checkpoint: Checkpoint) -> Weights:
            found = checkpoint.fetch(weights=weights)
            return replace(found, trust_remote_code=settings.trust_remote_code)

        spec = EngineSpec(
            fetch(self.models.checkpoint(name)),
            max_input_tokens=getattr(settings, name.model).max_input_tokens,
            precision="float32" if settings.precision == "auto" else settings.precision,
            seed=settings.seed,
            earlier_messages=self.reads_whole_rows,
            engine_version=self.engine_version,
        )
        if name.model == "nli_model" and (checker := settings.nli_model):
            return replace(spec, judged_sentences=checker.sentences, entailment_label=checker.label)
        if name.model != "model" or not settings.model:
            return spec
        return replace(
            spec,
            **settings.model.model_dump(include={"prompt", *_INPUT_OPTIONS}),
            vocabulary=self.models.vocabulary,
            pool_tokens=self._pooling.tokens,
            pool_layers=self._pooling.layers,
            may_be_sentence_encoder=self.engine_version > 1
            and _is_sentence_encoder(self.models.named["model"]),
            sentence_pooling=settings.pooling is None,
            generation=settings.generation.for_transformers(),
            members=tuple(map(fetch, self.models.members)),
            dropout_members=settings.ensemble.dropout if settings.ensemble else 0,
            samples=settings.bleuvar.samples,
            draws=settings.generation.samples,
            temperature=settings.generation.temperature or 1,
        )

    def fingerprint(self, name: Pass) -> str:
        """A pass's results are stored under this."""
        return files.digest(self._fields(name))

    def fingerprint_fields(self, passes: Collection[Pass]) -> dict[str, dict[str, Any]]:
        return {name.name: self._fields(name) for name in sorted(self.stored(passes), key=str)}

    def changes(self, name: Pass, earlier: Mapping[str, Mapping[str, Any]]) -> list[str]:
        """The fields of a pass that differ from `earlier`, which `fingerprint_fields` once gave."""
        pairs = [(now, earlier.get(n, {})) for n, now in self.fingerprint_fields({name}).items()]
        changed = (k for now, then in pairs for k in now | dict(then) if now.get(k) != then.get(k))
        return list(dict.fromkeys(changed))

    def class_names(self, count: int) -> list[str]:
        """The classifier's, by number."""
        names = _id2label(self.models.named["classifier"])
        names = names if len(names) == count else {}  # an adapter may have another head
        return [str(names.get(str(number), f"LABEL_{number}")) for number in range(count)]

    def lack(self, name: str) -> str | None:
        """What the settings lack for a score, in words."""
        needs, classifier = self.needs(name), self.settings.classifier
        if SCORES[name].rated and not self.evidence:
            return "rows whose answers were judged: name them under `rated`"
        if (whole := SCORES[name].made_from) and not (classifier and whole in self.settings.scores):
            return f"a `classifier`, and `{whole}` among the `scores`"
        refused = (p for p in needs if self.is_served(p) and (p.head or p) not in served.PASSES)
        if key := min((p.model for p in refused), default=None):
            remedy = "name a `sentence_encoder`" if name == "ood" else "leave it out of `scores`"
            return (
                f"more of `{key}` than a server gives: {remedy}, or run the model without "
                "`endpoint`"
            )
        if keys := sorted({p.model for p in needs} - self.models.named.keys()):
            return f"more models: set `{'` and `'.join(keys)}`"
        if any(p.ensemble for p in needs) and not self.settings.ensemble:
            return "an ensemble: set `ensemble.members` or `ensemble.dropout`"
        if (
            EPOCHS in needs
            and classifier
            and self.models.named["classifier"].name == classifier.name
        ):
            return (
                "a checkpoint for each seed and epoch: set `classifier` to a folder that "
                "`raybatch train --kind classifier` wrote"
            )
        return None

    def check_scores(self) -> None:
        for name in self.settings.scores:
            if lack := self.lack(name):
                raise JobError(f"The score {name} needs {lack}.")
        if self.reads_labels and "p_error" in self.settings.scores:
            raise JobError(
                "meta_labelled reads each row's true label, which would give the answer away to "
                "p_error. Run the two in separate jobs."
            )
        if self.flag_score not in self.settings.scores:
            raise JobError(f"flag.score is {self.flag_score}: add it to `scores`.")

    @property
    def _pooling(self) -> Pooling:
        return self.settings.pooling or Pooling()

    def _has_fast_search(self) -> bool:
        config, trusts = _config_json(self.models.named["model"]), self.settings.trust_remote_code
        return architectures.has_fast_search(config, trust_remote_code=trusts)

    def _epoch_passes(self) -> list[list[Pass]]:
        return epoch_passes(len(self.models.training), len(self.models.training[0]))

    def _fields(self, name: Pass) -> dict[str, Any]:
        """All that shapes a row's result, and nothing else.

        An option that is not in use is left out, so that adding one keeps users' stored results.
        """
        settings, section = self.settings, getattr(self.settings, name.model)
        found: dict[str, Any] = {
            "version": name.version,
            name.model: self.models.checkpoint(name).fingerprint,
            "max_input_tokens": section.max_input_tokens,
            "precision": settings.precision,
        }
        if is_served := self.is_served(name):
            found |= {"precision": None, "request": section.request}
        elif settings.trust_remote_code:
            found["trust_remote_code"] = True
        if name.model == "model":
            found |= section.model_dump(include=_INPUT_OPTIONS, exclude_defaults=True)
            if vocabulary := self.models.vocabulary:
                found["vocabulary"] = files.digest(vocabulary.known, vocabulary.oov)
            found["prompt"] = section.prompt
        if name.model == "nli_model" and section.label:
            found["nli_model.label"] = section.label
        if name.head:
            found["earlier_messages"] = self.reads_whole_rows
        for key in name.settings:
            found |= self._setting(key)
        found |= {column: self.fingerprint(p) for column, p in self.suppliers(name).items()}
        if self.engine_version > 1 and not is_served and self._differs_from_version_1(name):
            found["version"] = [name.version, self.engine_version]
            checkpoint = self.models.checkpoint(name)
            found[name.model] += checkpoint.base.module_weights
            if name.model == "model" and _is_sentence_encoder(checkpoint):
                found["sentence_transformers"] = "input" if settings.pooling else "vectors"
        return found

    def _differs_from_version_1(self, name: Pass) -> bool:
        """Whether a pass may give other results than those that the first engine stored."""
        checkpoint = self.models.checkpoint(name)
        if name.model == "sentence_encoder":
            now, before = (_sentence_config(checkpoint, version) for version in (2, 1))
            return now != before or bool(now and now.modules)
        if name.model != "model" or not name.weights:
            return False
        if _is_sentence_encoder(checkpoint):
            return True
        config = _config_json(checkpoint)
        has_encoder = config.get("model_type") in (*architectures.ENCODERS, *architectures.SEQ2SEQ)
        may_continue = not (has_encoder or config.get("is_encoder_decoder"))
        return may_continue and (name.decodes or not self._has_fast_search())

    def _setting(self, key: str) -> dict[str, Any]:
        settings = self.settings
        if key == "generation":
            return {key: settings.generation.for_transformers()}
        if key == "draws":
            search = ("num_beams", "length_penalty", "early_stopping")
            shared = settings.generation.for_transformers()
            drawing = settings.generation.model_dump(include={"samples", "temperature"})
            return {"generation": {k: v for k, v in shared.items() if k not in search} | drawing}
        if key == "pooling":
            return {key: self._pooling.model_dump()}
        if key == "judged_sentences" and settings.nli_model:
            return {"nli_model.sentences": settings.nli_model.sentences}
        if key == "bleuvar":
            return {key: settings.bleuvar.samples}
        if key == "ensemble" and settings.ensemble and settings.ensemble.dropout:
            return {key: settings.ensemble.dropout, "seed": settings.seed}
        if key == "ensemble":
            return {key: [member.fingerprint for member in self.models.members]}
        return settings.model_dump(include={key})


@functools.cache
def _config_json(checkpoint: Checkpoint) -> Mapping[str, Any]:
    return read_json(checkpoint.base.fetch(weights=False), "config.json")


@functools.cache
def _sentence_config(checkpoint: Checkpoint, engine_version: int) -> SentenceConfig | None:
    return read_sentence_config(checkpoint.fetch(weights=False), engine_version)


@functools.cache
def _is_sentence_encoder(model: Checkpoint) -> bool:
    """Offline, a cache that transformers filled must serve, and it has none of these files."""
    try:
        return bool(_sentence_config(model, ENGINE_VERSION))
    except RunError:
        if not hub.is_offline():
            raise
    logging.getLogger("raybatch").warning(
        "The cache does not say whether %s has sentence-transformers settings, so it is read "
        "without any. Run the job once with the hub in reach.",
        model.name,
    )
    return False


@functools.cache
def _id2label(classifier: Checkpoint) -> Mapping[str, str]:
    """Read without transformers, which a run that computes nothing never imports."""
    paths = (
        hub.find(c.fetch(weights=False), "config.json") for c in classifier.parts or [classifier]
    )
    found = (json.loads(path.read_bytes()).get("id2label") for path in paths if path)
    return next(filter(None, found), {})  # an adapter's own, before its base's
