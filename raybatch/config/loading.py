"""From a job file and the command line's `--set` to a checked `Job` with absolute paths."""

import datetime
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from pydantic import ValidationError

from raybatch import files
from raybatch.checkpoints import locate_model
from raybatch.config.schema import MODEL_KEYS, Job, Key, names_a_corpus
from raybatch.errors import JobError
from raybatch.text import one_line

JobSource = str | os.PathLike[str] | Mapping[str, Any]

DATE = "{date}"  # in a corpus's path, the run's logical date
MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 100_000
_MAPPING = yaml.SafeLoader.DEFAULT_MAPPING_TAG


def load_job(source: JobSource, overrides: Sequence[str] = (), output: str | None = None) -> Job:
    """The job with every path absolute.

    Paths in a job file start at its folder, and those given beside it at the working folder.
    """
    job = read_job(source, overrides, output)
    here = str(Path.cwd())
    folder = here if isinstance(source, Mapping) else str(Path(source).absolute().parent)
    typed = [_split(override)[0] for override in overrides] + ([("output",)] if output else [])

    def resolve(key: Key, path: str) -> str:
        if any(key[: len(prefix)] == prefix for prefix in typed):
            base = here
        elif names_a_corpus(key) and job.data:
            base = resolve(("data",), job.data)
        else:
            base = folder
        return locate_model(path, base) if key in MODEL_KEYS else files.absolute(path, base)

    located = job.map_paths(resolve)
    if job.custom_scores and not job.code:
        return located.model_copy(update={"code": folder})
    return located


def parse_day(date: str | datetime.date) -> datetime.date:
    try:
        return datetime.date.fromisoformat(date if isinstance(date, str) else date.isoformat()[:10])
    except ValueError:
        raise JobError(f"{date!r} is not a date. Write YYYY-MM-DD, such as 2026-03-01.") from None


def parse_date(date: str | datetime.date | None) -> str:
    """The date of a run, as YYYY-MM-DD. None is today in UTC."""
    day = parse_day(today() if date is None else date)
    if (day - today()).days > 1:  # east of Greenwich it may be tomorrow already
        raise JobError(
            f"The date {day} lies in the future, as today is {today()} in UTC. A run for it would "
            "expire what `retain` keeps, and make every run until then a backfill."
        )
    return day.isoformat()


def today() -> datetime.date:
    return datetime.datetime.now(datetime.UTC).date()


def named_output(source: JobSource, overrides: Sequence[str], output: str | None) -> str | None:
    """The output folder of a job that may be wrong in any other way; None if that is unclear."""
    typed = [override for override in overrides if override.startswith("output=")]
    try:
        own = (
            {}
            if output
            else dict(source)
            if isinstance(source, Mapping)
            else read_settings(Path(source))
        )
        for override in typed:
            apply_override(own, override)
        is_of_file = not (output or typed or isinstance(source, Mapping))
        base = str(Path(cast(str, source)).absolute().parent) if is_of_file else "."
        path = output or own.get("output")
        return files.absolute(path, base) if isinstance(path, str) else None
    except JobError:
        return None


def read_job(source: JobSource, overrides: Sequence[str] = (), output: str | None = None) -> Job:
    """The job with its paths as they were written."""
    if isinstance(source, Mapping):
        name, settings = "The job", dict(source)
    else:
        name, settings = os.fspath(source), read_settings(Path(source))
    for override in overrides:
        apply_override(settings, override)
    if output:
        settings["output"] = output
    try:
        job = Job.model_validate(settings)
    except ValidationError as error:
        raise JobError(f"{name}: {one_line(_explain(error))}") from None
    # Not in the schema, which must also read the job of any folder that is stored.
    for dataset in (dataset for dataset in job.datasets if one_line(dataset) != dataset):
        raise JobError(
            f"{name}: datasets.{one_line(dataset)}: a dataset's name may hold no line break or "
            "other control character"
        )
    corpora = filter(None, [job.fit, job.calibration, job.rated, *job.datasets.values()])
    if not isinstance(source, Mapping) and any(corpus.table for corpus in corpora):
        raise JobError(f"{name}: `table` is for jobs that are given in Python. Give a `path`.")
    return job


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert, so `no` and `007` can be names."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, rule) for tag, rule in rules if tag.endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        self._sizes: dict[int, int] = {}  # values within each node, with aliases written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        # An alias of a node that is not finished yet would repeat for ever.
        self._values += self._sizes.get(id(node), MAX_VALUES) if is_alias else 1
        self._sizes.setdefault(id(node), self._values - before)
        if self._values > MAX_VALUES:
            raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values")
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                line = key.start_mark.line + 1
                raise yaml.YAMLError(f"the key {key.value!r} is given twice (line {line})")
            seen.add(key.value)
            # `alert:` with its keys commented out still asks for alerts. `alert: null` does not.
            is_bare = value.tag.endswith(":null") and not value.value
            if key.value == "alert" and is_bare and self._depth == 1:
                node.value[node.value.index((key, value))] = key, yaml.MappingNode(_MAPPING, [])
            if key.value != "<<":
                key.tag = self.DEFAULT_SCALAR_TAG
        return node


def read_settings(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise ValueError("a job file may be 1 MB at most")
        if path.suffix == ".json":
            settings = json.loads(text, object_pairs_hook=_once_each)
            yaml.compose(json.dumps(settings), _Loader)  # for its limits
        else:
            settings = yaml.load(text, _Loader)
    except OSError as error:
        raise JobError(f"Cannot read the job file {path}: {error.strerror}.") from None
    except (ValueError, KeyError, RecursionError, yaml.YAMLError) as error:
        is_of_date = isinstance(error, yaml.MarkedYAMLError) and DATE in text
        hint = f"\nPut a path that holds {DATE} in quotes." * is_of_date
        raise JobError(f"Cannot read the job file {path}: {error}{hint}") from None
    if not isinstance(settings, dict):
        raise JobError(f"{path} is not a job file: it should hold keys such as `model`.")
    return settings


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


def _split(override: str) -> tuple[Key, str]:
    key, equals, value = override.partition("=")
    if not key or not equals:
        raise JobError(f"--set {override}: write KEY=VALUE, such as generation.beams=1.")
    return tuple(key.split(".")), value


def apply_override(settings: dict[str, Any], override: str) -> None:
    (*parents, last), text = _split(override)
    for parent in parents:
        inner = settings.get(parent) or {}
        if not isinstance(inner, dict):  # written in its short form
            inner = {"name" if (parent, "name") in MODEL_KEYS else "path": inner}
        settings[parent] = dict(inner)  # a copy, as YAML's aliases may share it
        settings = settings[parent]
    is_plain = last == "prompt" or (DATE in text and text.replace(DATE, "_")[0] not in "[{")
    if is_plain and not text.startswith(("'", '"')):
        settings[last] = text  # YAML would take "Translate: {text}" for a mapping
        return
    try:
        settings[last] = yaml.load(text, _Loader)
    except yaml.YAMLError as error:
        raise JobError(f"--set {override}: the value is not YAML, so quote it. {error}") from None


def _explain(error: ValidationError) -> str:
    """The first mistake, with the key that holds it."""
    first, *rest = error.errors(include_url=False)
    location, messages = first["loc"], [first["msg"]]
    # A value that fits no side of a union fails once for each, with the side's type as last key.
    sides = [e["msg"] for e in rest if e["loc"][:-1] == location[:-1] and "[" in str(e["loc"][-1:])]
    if sides:
        location, messages = location[:-1], messages + sides
    message = ", or ".join(m.removeprefix("Value error, ") for m in messages)
    if first["type"] in ("model_type", "dict_type"):
        message = "expected keys and values"
    key = ".".join(str(part) for part in location if part != "[key]")
    return f"{key}: {message}." if key else f"{message}."
