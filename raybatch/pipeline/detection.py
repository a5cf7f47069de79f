"""Filling in the keys of the corpora that are logs or samples to rate, from their first rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from raybatch import corpus
from raybatch.config import Corpus, Dataset, Job, ScoringConfig
from raybatch.config.schema import OTHER_MODELS, Rated
from raybatch.corpus import paths
from raybatch.corpus.heads import HEAD_ROWS, Row, head_rows
from raybatch.corpus.layout import fold
from raybatch.corpus.logs import detection
from raybatch.corpus.logs.batches import JOIN_KEY
from raybatch.corpus.objects import opened
from raybatch.corpus.tables import first_rows
from raybatch.errors import JobError
from raybatch.pipeline.sources import layout_of
from raybatch.scores import SCORES

C = TypeVar("C", bound=Corpus)

SAMPLE_COLUMNS = ("id", "text", "output", "correct", "weight")  # `raybatch sample` always has them
SAMPLE_EVIDENCE = ("text_pair", "context", "samples", "logprobs")  # and these if the rows do


@dataclass(frozen=True)
class Detected:
    keys: dict[str, Any]  # of a corpus, in addition to the job's
    has_logprobs: bool = False  # in the responses that `output` names


def with_detected_keys(job: Job, expects_logprobs: bool) -> tuple[Job, list[str]]:
    """The job as if it named its logs' columns, and a sentence for each log that says which.

    If one corpus has log-probabilities, or a saved detector `expects_logprobs`, they are looked
    for in every log, as its first rows may just lack them.
    """
    corpora: dict[str, Corpus] = {
        role: given for role in ("fit", "calibration", "rated") if (given := getattr(job, role))
    }
    corpora |= {f"datasets.{n}": d for n, d in job.datasets.items() if d.permute is None}
    detected = {role: detect(role, given, job) for role, given in corpora.items()}
    expects_logprobs |= any(corpora[r].logprobs or detected[r].has_logprobs for r in corpora)
    has_a_model = any(getattr(job, key) for key in ("model", "detector", *OTHER_MODELS))
    can_score = has_a_model or expects_logprobs or any(c.is_checkable for c in corpora.values())
    notes = []
    for role, given in list(corpora.items()):
        keys = detected[role].keys
        if _wants_logged_samples(job) or not (can_score or job.custom_scores):
            keys = keys | _other_choices(given, keys.get("output") or given.output, job)
        output = keys.get("output") or (detected[role].has_logprobs and given.output)
        if output and expects_logprobs and "logprobs" not in given.model_fields_set:
            keys = keys | {"logprobs": output}
        if keys:
            corpora[role] = with_keys(given, keys)
            notes.append(
                f"{role.removeprefix('datasets.')} is read as a log, with {_spelled(keys)}."
            )
    watched = [given for role, given in corpora.items() if "." in role]
    if isinstance(rated := corpora.get("rated"), Rated) and (
        keys := _of_sample(rated, watched, job)
    ):
        corpora["rated"] = with_keys(rated, keys)
        spelled = ", ".join(f"`{key}: {str(column).lower()}`" for key, column in keys.items())
        notes.append(f"rated is read as a file of `raybatch sample`, with {spelled}.")
    kept = kept_columns(job) if job.custom_scores else {}
    for role in corpora.keys() & {"fit", "calibration", "rated"} if kept else ():
        corpora[role] = _with_kept(corpora[role], kept, job)
    if not (can_score or job.custom_scores or any(c.is_checkable for c in corpora.values())):
        raise JobError(
            "The job has nothing to score with: give `model.name`, a `classifier`, a `detector` "
            "that an earlier run saved, or the `logprobs` of logged answers, or their `context` "
            "or `samples`."
            + " The first rows of its logs have none. If later ones do, set `text` to the request, "
            "and `output` and `logprobs` to the response." * bool(notes)
        )
    datasets = {n: corpora.get(f"datasets.{n}", d) for n, d in job.datasets.items()}
    others = {role: given for role, given in corpora.items() if "." not in role}
    return job.model_copy(update=others | {"datasets": datasets}) if notes or kept else job, notes


def kept_columns(job: Job) -> dict[str, str]:
    """The corpora's columns that custom scores may read, by the names that they get them under."""
    corpora = [c for c in (job.fit, job.calibration, job.rated, *job.datasets.values()) if c]
    sliced = {column: column for given in corpora for column in given.by}
    return sliced | {str(name): name.column for given in corpora for name in given.keep}


def _with_kept(given: Corpus, kept: dict[str, str], job: Job) -> Corpus:
    """The corpus also keeps those of the columns that its first rows have."""
    rows = _rows(given, given.path, job.output, list(kept.values()))
    more = {name: c for name, c in present_in(rows, kept).items() if name not in given.keep}
    return with_keys(given, {"keep": [*given.keep, more]}) if more else given


def present_in(rows: list[Row], columns: Mapping[str, str]) -> dict[str, str]:
    """The entries whose column, or dotted path, some row has."""
    return {
        name: column
        for name, column in columns.items()
        if any(paths.follow(row, column) is not paths.ABSENT for row in rows)
    }


def with_keys(given: C, keys: dict[str, Any]) -> C:
    return type(given).model_validate(given.model_dump(exclude_unset=True) | keys)


def detect(role: str, given: Corpus, job: Job | None = None) -> Detected:
    """The keys that a corpus's shape gives. A local `model` spares an `output` its `logprobs`."""
    named, outside = given.model_fields_set, job.output if job else None
    keys: dict[str, Any] = {}
    if given.requests:
        if "text" not in named:
            keys["text"] = _request_path(role, _rows(given, given.requests, outside, None))
        keys |= {} if given.id else {"id": JOIN_KEY}
    has_weights = job and job.model and not job.model.endpoint
    if given.logprobs or (given.output and ("logprobs" in named or has_weights)):
        return Detected(keys)
    if given.output:
        rows = _rows(given, given.path, outside, [given.output])
        return Detected(keys, detection.has_logprobs(rows, given.output))
    if given.verbatim or not (given.requests or _lacks_texts(given, outside)):
        return Detected(keys)
    rows = _rows(given, given.path, outside, None)
    keys = detection.find_columns(rows, role) | keys
    if "text" not in keys and not given.requests:
        if "output" in keys:
            _refuse_results_alone(role, rows, keys["output"])
        return Detected({})
    if "output" in named:  # as null, so that the model answers
        keys.pop("output", None)
    if isinstance(given, Dataset):
        keys |= _facts(given, rows, keys.get("output", ""))
    return Detected(keys, "output" in keys and detection.has_logprobs(rows, keys["output"]))


def _wants_logged_samples(job: Job) -> bool:
    if job.generation.samples:
        return False
    if "scores" in job.model_fields_set and "all" not in job.scores:
        return any("samples" in SCORES[name].checks_against for name in job.scores)
    return bool(job.nli_model)


def _other_choices(given: Corpus, output: str | None, job: Job) -> dict[str, str]:
    """The key `samples` of a log whose responses mostly have several choices."""
    if not output or "samples" in given.model_fields_set:
        return {}
    rows = _rows(given, given.path, job.output, [output])
    return {"samples": output} if detection.has_samples(rows, output) else {}


def _of_sample(rated: Rated, datasets: list[Corpus], job: Job) -> dict[str, Any]:
    """The keys of a file that `raybatch sample` wrote, by which it is read as the datasets are.

    Its `output` is no logged answer if theirs is none, but what the model or the classifier said.
    """
    wanted = [*SAMPLE_COLUMNS, *SAMPLE_EVIDENCE, "messages"]
    columns = {fold(name) for row in _rows(rated, rated.path, job.output, wanted) for name in row}
    if not columns.issuperset(("text", "output") if rated.weight else SAMPLE_COLUMNS):
        return {}
    keys: dict[str, Any] = {"weight": "weight"}
    if "messages" in columns:
        keys["text"] = "messages"
    elif any(dataset.verbatim for dataset in datasets):
        keys["verbatim"] = True
    for key in ("output", *SAMPLE_EVIDENCE):
        is_read = any(getattr(d, key) for d in datasets) if datasets else not job.classifier
        keys |= {key: key} if is_read and fold(key) in columns else {}
    has_rule = rated.quality or rated.reference or rated.label or rated.at_least is not None
    keys |= {"correct": "correct"} if "correct" in columns and not has_rule else {}
    return {key: value for key, value in keys.items() if key not in rated.model_fields_set}


def _rows(
    given: Corpus, path: list[str], outside: str | None, names: list[str] | None
) -> list[Row]:
    if given.table and not path:
        return first_rows(given.table.rows, given.text, HEAD_ROWS)
    files = corpus.find_files(path, outside=outside, format=given.format)
    return head_rows(files, layout_of(given, ScoringConfig()), names)


def _lacks_texts(given: Corpus, outside: str | None) -> bool:
    """Whether the job names no column, and the default one holds no texts or messages."""
    if "text" in given.model_fields_set:
        return False
    cells = (paths.follow(row, "text") for row in _rows(given, given.path, outside, ["text"]))
    return all(cell is None or cell is paths.ABSENT or _is_settings(cell) for cell in cells)


def _is_settings(cell: Any) -> bool:
    """OpenAI's Responses have an object called `text`, which a CSV file holds as JSON."""
    if isinstance(cell, str) and isinstance(value := opened(cell), dict):
        return value.keys() <= {"format", "verbosity"}
    return isinstance(cell, dict)


def _request_path(role: str, rows: list[Row]) -> str:
    if path := detection.find_columns(rows, f"{role}.requests").get("text"):
        return path
    raise JobError(
        f"{role}.requests has no request in a shape that raybatch knows. Set `text` to the path "
        "of the question in those files, such as `body.messages`."
    )


def _refuse_results_alone(role: str, rows: list[Row], output: str) -> None:
    is_batch = any(row.get(JOIN_KEY) is not None for row in rows)
    remedy = (
        "Name the batch's input file as `requests`."
        if is_batch
        else f"Set `text` to the path of the question, and `output` and `logprobs` to {output!r}."
    )
    raise JobError(f"{role} has responses in {output!r}, but no request in a known shape. {remedy}")


def _facts(given: Dataset, rows: list[Row], output: str) -> dict[str, Any]:
    facts: dict[str, Any] = detection.find_facts(rows, output)
    if (model := facts.pop("model", None)) and "model" not in given.keep:
        facts["keep"] = [*given.model_dump(include={"keep"})["keep"], {"model": model}]
    return {k: v for k, v in facts.items() if k == "keep" or k not in given.model_fields_set}


def _spelled(keys: dict[str, Any]) -> str:
    order = ("text", "output", "logprobs", "samples", "id", "time")
    words = [f"`{key}: {keys[key]}`" for key in order if key in keys]
    words += [f"`keep: {{model: {keys['keep'][-1]['model']}}}`"] if "keep" in keys else []
    return ", ".join(words)
