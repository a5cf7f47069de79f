"""The reference of job keys, from `raybatch.config.schema`."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from raybatch.config.schema import Corpus, Dataset, Job, Model, Rated
from tools import docstrings

_INTRODUCTION = """# Job keys

A job file is YAML or JSON, of at most 1 MB, 20 levels and 100,000 values. An unknown key is \
refused. Relative paths in it start at its folder, and those on the command line start at the \
working folder. `--set` changes any key for one run, as in `--set 'scores=[md_enc, msp]'`.

For completion and checks in an editor, save [job.schema.json](job.schema.json) beside the job, \
and start the job with this line. The schema checks each key alone, and `raybatch plan` checks \
the rest.

```yaml
# yaml-language-server: $schema=job.schema.json
```"""
_OWN_SECTIONS = {
    Corpus: "It takes [the corpus keys](#corpus-keys).",
    Dataset: "Each takes [the corpus keys](#corpus-keys) and [those of a dataset](#dataset-keys).",
    Rated: "It takes [the corpus keys](#corpus-keys) and [those of rated rows](#rated-keys).",
}
# A key that has no use without another has that one in its example too.
_NEEDS = {
    **dict.fromkeys(["key_variable", "concurrency", "timeout_s", "request"], "endpoint"),
    **dict.fromkeys(["logprobs", "context", "samples"], "output"),
    "tokens": "logprobs",
    "time_format": "time",
    "quality": "at_least",
    "at_least": "quality",
}


def page() -> Iterator[str]:
    yield _INTRODUCTION
    yield "## Top-level keys"
    yield from _keys(Job, Job.model_fields)
    for cls in _OWN_SECTIONS:
        yield f"## {cls.__name__} keys"
        if cls.__doc__:
            yield docstrings.of(cls)
        names = [n for n in cls.model_fields if cls is Corpus or n not in Corpus.model_fields]
        yield from _keys(cls, names)


def _keys(cls: type[BaseModel], names: Iterable[str], parent: str = "") -> Iterator[str]:
    for name in names:
        field = cls.model_fields[name]
        yield f"#### `{parent}.{name}`" if parent else f"### `{name}`"
        yield _description(cls, name)
        kinds = list(_kinds(field.annotation))
        section = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)
        if section is None:
            yield from filter(None, [_values(field, kinds)])
        elif section in _OWN_SECTIONS:
            yield f"{_OWN_SECTIONS[section]} A bare path is short for `{{path: PATH}}`."
        else:
            if short := getattr(section, "shorthand", None):
                yield f"`{name}: VALUE` is short for `{name}: {{{short}: VALUE}}`."
            yield from filter(None, [docstrings.of(section)])
        if field.examples:
            yield f"```yaml\n{_as_yaml(_example(cls, name, parent))}\n```"
        if section and section not in _OWN_SECTIONS:
            yield from _keys(section, section.model_fields, name)


def _description(cls: type[BaseModel], name: str) -> str:
    """A key that `model` has too gets only its first sentence again."""
    description = docstrings.of_fields(cls)[name]
    if cls is not Model and description == docstrings.of_fields(Model).get(name):
        first_sentence = description.partition(". ")[0].removesuffix(".")
        return f"{first_sentence}. It works as [`model.{name}`](#model{name}) does."
    return description


def _example(cls: type[BaseModel], name: str, parent: str) -> dict[str, Any]:
    """A valid piece of a job, with the key's example in its place."""

    def of(section: type[BaseModel], key: str) -> Any:
        return (section.model_fields[key].examples or [])[0]

    keys = {key: of(cls, key) for key in (_NEEDS.get(name, ""), name) if key in cls.model_fields}
    if cls is Job:
        return keys
    if cls is Corpus and name == "label":
        return {"fit": {"path": of(Job, "fit")} | keys}
    if cls in (Corpus, Dataset):
        [(dataset, path)] = of(Job, "datasets").items()
        if name in ("permute", "top_up"):
            in_domain = {of(Dataset, "permute"): {"path": "news.csv", "domain": "in"}}
            other = keys if name == "permute" else {"path": "other.csv"} | keys
            return {"datasets": in_domain | {"other": other}}
        return {"datasets": {dataset: {"path": path} | keys}}
    parent = parent or "rated"
    short = getattr(cls, "shorthand", None)
    return {parent: ({short: of(Job, parent)} if short else {}) | keys}


def _as_yaml(piece: dict[str, Any]) -> str:
    """On one line, as job files are usually written."""
    line = yaml.safe_dump(piece, default_flow_style=True, sort_keys=False, width=1000)
    return line.strip().removeprefix("{").removesuffix("}")


def _kinds(annotation: Any) -> Iterator[Any]:
    """The types within unions and containers."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin in (None, Literal):
        yield annotation
    else:
        for kind in inner[:1] if origin is Annotated else inner:
            yield from _kinds(kind)


def _values(field: FieldInfo, kinds: list[Any]) -> str:
    choices = [f"`{value}`" for kind in kinds for value in get_args(kind)]
    if choices and int in kinds:
        choices.append("a number")
    facts = [f"*Values:* {', '.join(choices)}."] if choices else []
    limits = {"gt": "above", "ge": "at least", "lt": "below", "le": "at most"}
    bounds = [
        f"{words} {getattr(rule, key):,}"
        for rule in field.metadata
        for key, words in limits.items()
        if hasattr(rule, key)
    ]
    if len(bounds) > 1:
        facts.append(f"*Range:* {' and '.join(bounds)}.")
    if field.default == 0 or (field.default and not field.is_required()):  # False is 0 too
        shown = json.dumps(field.default).replace('"', "")
        facts.append(f"*Default:* `{shown}`.")
    return " ".join(facts)
