"""What a job knows about its rows' answers, and which scores follow from that.

`p_error` reads several kinds of evidence. It is fitted on those that the rated rows and every
dataset have, so that it never meets a row that lacks one.
"""

from collections.abc import Mapping
from typing import Literal

from raybatch.config.schema import Corpus, Job, ScoringConfig
from raybatch.errors import JobError

Origin = Literal["logprobs", "forced", "generated"]  # of an answer's log-probabilities

_REMEDIES = {
    "logprobs": "name its `logprobs`, or give a `model` that can score its answers",
    "entropy": "remove its `logprobs`, so that the model scores its answers",
    "agreement": "remove its `output` and `logprobs`, so that the model answers it",
    "words": "name its `output`",
    "likeness": "name its `output`, and keep the `sentence_encoder`",
    "classes": "keep the `classifier`",
}


def origin(corpus: Corpus) -> Origin:
    return "logprobs" if corpus.logprobs else "forced" if corpus.output else "generated"


def answered(job: Job) -> dict[str, Corpus]:
    """The corpora that every score must be able to score, by role."""
    datasets: dict[str, Corpus] = {
        f"datasets.{n}": d for n, d in job.datasets.items() if d.permute is None
    }
    only = {role: given for role in ("fit", "calibration") if (given := getattr(job, role))}
    return {"rated": job.rated, **datasets} if job.rated else datasets or only


def all_logged(corpora: Mapping[str, Corpus], settings: ScoringConfig) -> bool:
    """Whether no model is to give log-probabilities."""
    return not settings.model or all(corpus.logprobs for corpus in corpora.values())


def is_logged(corpus: Corpus) -> bool:
    return origin(corpus) != "generated"


def evidence_of(corpus: Corpus, settings: ScoringConfig) -> frozenset[str]:
    by_model = bool(settings.model) and not corpus.logprobs
    is_generated = by_model and not corpus.output
    has = {
        "logprobs": corpus.logprobs or by_model,
        "entropy": by_model,
        "agreement": is_generated and settings.generation.beams > 1,
        "words": corpus.output or is_generated,
        "likeness": corpus.output and settings.sentence_encoder,
        "classes": settings.classifier,
    }
    return frozenset(kind for kind, found in has.items() if found)


def shared_evidence(job: Job, settings: ScoringConfig) -> frozenset[str]:
    """For a job with `rated`."""
    assert job.rated
    if settings.classifier and not (is_logged(job.rated) or job.rated.reference):
        return frozenset({"classes"})  # the prediction is the answer, whatever `model` would say
    shared = evidence_of(job.rated, settings)
    if not shared:
        raise JobError(
            "The rated rows have no answers: name their `output` or `logprobs` under `rated`, or "
            "give a `model` or a `classifier` that answers them."
        )
    for role, corpus in answered(job).items():
        if not shared & evidence_of(corpus, settings):
            require(shared, role, corpus, settings, "p_error")
        shared &= evidence_of(corpus, settings)
    return shared


def require(
    evidence: frozenset[str], role: str, corpus: Corpus, settings: ScoringConfig, score: str
) -> None:
    lacking = evidence - evidence_of(corpus, settings)
    for kind in filter(lacking.__contains__, _REMEDIES):
        raise JobError(f"{role} lacks what {score} needs: {_REMEDIES[kind]}.")
