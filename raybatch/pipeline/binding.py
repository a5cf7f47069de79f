"""From a job's scoring keys to a resolved config: its models, its default scores, and `all`."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from raybatch import files
from raybatch.config import Corpus, Flag, Job, ScoringConfig, answers
from raybatch.config.models import ResolvedModels
from raybatch.config.resolved import ResolvedConfig
from raybatch.config.schema import NliModel
from raybatch.errors import JobError
from raybatch.pipeline.corpora import calibrated_scores
from raybatch.pipeline.custom import check_names
from raybatch.runners import PASSES
from raybatch.runners.answer import ANSWER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.samples import SAMPLES
from raybatch.runners.sentence import SENTENCE
from raybatch.scores import SCORES
from raybatch.store.output import Manifest

log = logging.getLogger("raybatch")

WITHOUT_A_MODEL = ("class_msp", "ood", "ppl")  # the default is the first that can
CHECKS = {"context": "ungrounded", "samples": "disagreement"}  # the default score for each


def bind(job: Job, settings: ScoringConfig, earlier: Manifest) -> ResolvedConfig:
    check_names(settings.custom_scores)
    if not settings.nli_model and _checks_answers(job, settings):
        settings = settings.model_copy(update={"nli_model": NliModel()})
    models = ResolvedModels.find(settings, {}, earlier.get("hashed", {}))
    evidence = answers.shared_evidence(job, settings) if job.rated else frozenset()
    corpora = answers.answered(job)
    config = ResolvedConfig(settings, models, evidence, answers.all_logged(corpora, settings))
    config = replace(config, generates=answers.any_generated(corpora, settings))
    if "scores" not in settings.model_fields_set:
        config = _with_default_scores(job, config, earlier)
    if settings.precision == "auto" and earlier.get("precision") != "int8":
        config = config.having(precision=earlier.get("precision") or "auto")
    if "all" in settings.scores:
        named = [name for name in settings.scores if name != "all"]
        allowed = [*_allowed_scores(job, config), *settings.custom_scores]
        config = config.having(scores=list(dict.fromkeys(named + allowed)))
    config = config.with_functions(job.code)
    if not config.settings.scores:
        raise JobError("Every score that these models allow is fitted: name rows under `fit`.")
    if "p_error" not in config.settings.scores:
        config = replace(config, evidence=frozenset())
    if config.evidence == {"words"} and not (settings.language_model or config.custom_scores):
        raise JobError(
            "p_error needs the answers' log-probabilities, and the rated rows have none: name "
            "`logprobs` under `rated`, or give a `model` that can score the answers. A `context` "
            "or `samples` would do too."
        )
    config = for_corpora(corpora, config, earlier)
    config.check_scores()
    if config.fitted and not job.fit:
        raise JobError(
            f"The score {config.fitted[0].name} is fitted on in-domain rows: "
            "name them under `fit` (or with --fit)."
        )
    flag, calibrated = settings.flag or Flag(), calibrated_scores(job, config)
    if not flag.score and calibrated and config.flag_score not in calibrated:
        config = config.having(flag=flag.model_copy(update={"score": calibrated[0]}))
    if settings.classifier and not (flag.score or job.calibration):
        return _flagging_without_the_classifier(config, flag)
    return config


def _flagging_without_the_classifier(config: ResolvedConfig, flag: Flag) -> ResolvedConfig:
    """The threshold is set on fit rows, which the classifier may have been trained on."""
    for name, score in SCORES.items():
        if score.ignores_classifier and score.made_from == config.flag_score:
            scores = list(dict.fromkeys([*config.settings.scores, name]))
            return config.having(scores=scores, flag=flag.model_copy(update={"score": name}))
    return config


def for_corpora(
    corpora: Mapping[str, Corpus], config: ResolvedConfig, earlier: Manifest | None = None
) -> ResolvedConfig:
    """Refuses a corpus that lacks what a score needs, or whose answers a score would replace."""
    config = replace(config, generates=answers.any_generated(corpora, config.settings))
    for role, corpus in corpora.items():
        for name in config.settings.scores:
            answers.require(config.answer_evidence(name), role, corpus, config.settings, name)
            decodes = any(needed.decodes for needed in config.needs(name) - {ANSWER})
            if decodes and corpus.logprobs and not corpus.output:
                raise JobError(
                    f"{role} has `logprobs`, so {name} needs that answer: name its `output`."
                )
            if corpus.output and SAMPLES in config.needs(name):
                raise JobError(
                    f"{role} has an `output`, so nothing is generated for it, and {name} compares "
                    "generated answers. Leave one of them out."
                )
    is_logged = answers.all_logged(corpora, config.settings)
    reads_logprobs = any("logprobs" in config.answer_evidence(n) for n in config.settings.scores)
    has_answers = any(corpus.output for corpus in corpora.values())
    has_weights = config.settings.model and not config.settings.is_served("model")
    if not (is_logged and reads_logprobs and has_answers and has_weights):
        return replace(config, logged=is_logged)
    # The model fills in the log-probabilities that the logs lack, if it can score an answer.
    can_answer = _asked_if_it_can_answer(config, earlier)
    return replace(config, logged=not all(can_answer.values()), can_answer=can_answer)


def _checks_answers(job: Job, settings: ScoringConfig) -> bool:
    """Whether a score will compare them with a context or with samples."""
    given = answers.checkable_by(job, settings)
    if "scores" not in settings.model_fields_set or {"all", "p_error"} & set(settings.scores):
        return bool(given)
    return any(SCORES[name].checks_against & given for name in settings.scores)


def _asked_if_it_can_answer(config: ResolvedConfig, earlier: Manifest | None) -> dict[str, bool]:
    spec = config.fingerprint_fields({ANSWER})[ANSWER.name] | {"precision": None}
    name, known = files.digest(spec), {**(earlier or {}).get("can_answer", {}), **config.can_answer}
    return {name: known[name] if name in known else _can_answer(config)}


def _can_answer(config: ResolvedConfig) -> bool:
    from raybatch.engine.model_info import ModelInfo  # imports torch, so the manifest remembers

    info = ModelInfo(config.spec(ENCODER, weights=False))
    try:
        info.check({ANSWER})
    except JobError as error:
        if info.allows(ANSWER):
            log.warning("The model cannot fill in missing log-probabilities. %s", error)
        return False
    return True


def _with_default_scores(job: Job, config: ResolvedConfig, earlier: Manifest) -> ResolvedConfig:
    """An encoder cannot score answers that were logged with no log-probabilities."""
    scores, corpora = _default_scores(job, config), answers.answered(job).values()
    is_forced = any(answers.origin(corpus) == "forced" for corpus in corpora)
    can_do_without = scores[1:][-1:] == ["output_nll"] and "p_error" not in scores
    if is_forced and config.settings.model and not config.is_served(ANSWER) and can_do_without:
        config = replace(config, can_answer=_asked_if_it_can_answer(config, earlier))
        scores = scores if all(config.can_answer.values()) else scores[:-1]
    if custom := list(config.settings.custom_scores):
        scores = [name for name in scores if job.fit or not SCORES[name].fit] + custom
    return config.having(scores=scores)


def _default_scores(job: Job, config: ResolvedConfig) -> list[str]:
    of_answers = _answer_scores(job, config)
    if config.settings.classifier and job.fit and not config.settings.model:
        return ["ood", "class_msp", *of_answers]
    if config.settings.is_served("model") or (
        config.is_served(SENTENCE) and not config.settings.model
    ):
        has_ood = not config.lack("ood") and (job.fit or not of_answers)
        return ["ood"] * bool(has_ood) + of_answers or ["output_nll"]
    if config.settings.model:
        return ["ood", *of_answers] if job.fit or not of_answers else of_answers
    able = [name for name in WITHOUT_A_MODEL if not config.lack(name)]
    unfitted = [name for name in able if not SCORES[name].fit]
    if job.fit:
        return able[:1] + of_answers
    return of_answers + (unfitted if of_answers else unfitted or able)[:1]


def _answer_scores(job: Job, config: ResolvedConfig) -> list[str]:
    """Those that a job gets unasked: only if it names ratings, logged answers or their checks."""
    corpora, settings = answers.answered(job).values(), config.settings
    has_logprobs = all("logprobs" in answers.evidence_of(corpus, settings) for corpus in corpora)
    is_about_answers = "logprobs" in config.evidence or any(map(answers.is_logged, corpora))
    is_about_answers |= settings.is_served("model") and not settings.generation.samples
    checks = [name for key, name in CHECKS.items() if key in answers.checkable_by(job, settings)]
    is_doubted = has_logprobs and is_about_answers
    return ["p_error"] * bool(job.rated) + checks + ["output_nll"] * is_doubted


def _allowed_scores(job: Job, config: ResolvedConfig) -> list[str]:
    passes = set(PASSES)
    if config.settings.model and not config.settings.is_served("model"):
        from raybatch.engine.model_info import ModelInfo  # imports torch

        info = ModelInfo(config.spec(ENCODER, weights=False))
        passes = {name for name in PASSES if name.model != "model" or info.allows(name)}
    for corpus in filter(answers.is_logged, answers.answered(job).values()):
        passes -= (
            {SAMPLES} if corpus.output else {name for name in passes if name.decodes} - {ANSWER}
        )
    of_answers = _answer_scores(job, config)
    of_answers += ["semantic_entropy"] * ("disagreement" in of_answers)
    return [
        name
        for name, score in SCORES.items()
        if not config.lack(name) and {p.head or p for p in config.needs(name)} <= passes
        if (job.fit or not score.fit) and score.labels != "of every row"
        if not score.of_answer or name in of_answers
    ]
