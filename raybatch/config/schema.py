"""Every key of a job file, with its type, its default and the rules between keys."""

import contextlib
import difflib
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from raybatch.scores import SCORES

Key = tuple[str, ...]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Share = Annotated[float, Field(ge=0, le=1)]


class InMemory:
    """Holds a `table` as it was given, so that no copy, comparison or message looks inside."""

    STORED = "a table in memory"  # in its place in a manifest

    def __init__(self, rows: Any) -> None:
        if isinstance(rows, str | bytes | int | float) and rows != InMemory.STORED:
            raise ValueError("give a list of texts or a table")
        is_spent_by_reading = isinstance(rows, Iterator)
        self.rows = list(rows) if is_spent_by_reading and not _is_arrow(rows) else rows


def _is_arrow(rows: Any) -> bool:
    return hasattr(rows, "__arrow_c_stream__")


Table = Annotated[
    Any,
    AfterValidator(lambda v: v if v is None or isinstance(v, InMemory) else InMemory(v)),
    PlainSerializer(lambda v: InMemory.STORED, when_used="json-unless-none"),
]


def unknown(kind: str, name: str, known: Iterable[str]) -> ValueError:
    nearest = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0)
    return ValueError(f"unknown {kind} '{name}'; the nearest known one is '{nearest[0]}'")


def _known_score(name: str) -> str:
    if name != "all" and name not in SCORES:
        raise unknown("score", name, SCORES)
    return name


def _folder_name(name: str) -> str:
    if not name or name.startswith(".") or set(name) & set("/\\\0") or len(name.encode()) > 255:
        raise ValueError(
            "a dataset's name becomes a folder's: give it 1 to 255 bytes, "
            "with no path separator and no leading dot"
        )
    return name


def _variable_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):  # the message must not repeat a URL
        raise ValueError("give the name of an environment variable that holds the URL")
    return name


class Section(BaseModel):
    model_config = ConfigDict(
        defer_build=True, frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    shorthand: ClassVar[str | None] = None  # the key that a bare value stands for

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if cls.shorthand and isinstance(given, str | list):
            return {cls.shorthand: given}
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise unknown("key", str(key), cls.model_fields)
        return given


class Model(Section):
    shorthand = "name"

    name: Text | None = None  # a job's detector may supply it
    revision: Text | None = None
    adapter: Text | None = None
    prompt: str = "{text}"
    chat: bool = False
    source_language: Text | None = None
    target_language: Text | None = None
    max_input_tokens: PositiveInt | None = None
    long_inputs: Literal["head", "windows"] = "head"
    vocabulary: Text | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _is_quoted(cls, prompt: Any) -> Any:
        if isinstance(prompt, dict):
            raise ValueError("put it in quotes, as YAML reads braces as a mapping")
        return prompt

    @field_validator("prompt")
    @classmethod
    def _has_a_place_for_the_text(cls, prompt: str) -> str:
        if "{text}" not in prompt:
            raise ValueError("write {text} where each row's text goes")
        return prompt


class NamedModel(Section):
    shorthand = "name"

    name: Text
    revision: Text | None = None
    max_input_tokens: PositiveInt | None = None


class Ensemble(Section):
    members: list[Text] = []
    dropout: int = 0

    @model_validator(mode="after")
    def _has_several_members(self) -> Self:
        if self.members and self.dropout:
            raise ValueError("give either `members` or `dropout`, not both")
        if self.size < 2:
            raise ValueError(f"an ensemble needs at least two members, and has {self.size}")
        return self

    @property
    def size(self) -> int:
        return len(self.members) or self.dropout


class Generation(BaseModel):
    """Further keys go by transformers' names, over the model's own. The engine checks them."""

    model_config = ConfigDict(frozen=True, extra="allow")

    beams: PositiveInt = 4
    max_new_tokens: PositiveInt | None = 64

    @model_validator(mode="before")
    @classmethod
    def _type_the_values(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if "num_beams" in given or "beam" in given:
            raise ValueError("the number of beams is set with `beams`")
        replaced = {"max_new_tokens": None} if given.get("max_length") else {}
        return replaced | {key: _typed(value) for key, value in given.items()}

    def for_transformers(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"beams"}) | {"num_beams": self.beams}


def _typed(value: Any) -> Any:
    """A job file's scalars arrive as text, and no field here says what they should become."""
    if isinstance(value, list):
        return [_typed(inner) for inner in value]
    if not isinstance(value, str):
        return value
    for kind in (int, float, bool):
        with contextlib.suppress(ValidationError):
            if kind is not int or "." not in value:
                return TypeAdapter(kind).validate_python(value)
    return value  # a word, such as `never`


class Pooling(Section):
    tokens: Literal["mean", "max"] = "mean"
    layers: Literal["last", "all"] = "last"


class Rde(Section):
    components: PositiveInt = 100


class Bleuvar(Section):
    samples: Annotated[int, Field(ge=2)] = 10


class Flag(Section):
    score: Annotated[str, AfterValidator(_known_score)] | None = None
    rate: Annotated[float, Field(gt=0, lt=1)] = 0.01


def _as_share(percentile: float) -> float:
    return percentile / 100 if percentile > 1 else percentile


class Alert(Section):
    over: Literal["all", "new"] = "all"
    flagged_share: Share | None = None
    failed_share: Share | None = None
    group_share: Share | None = None
    truncated_share: Share | None = None
    expected_wrong: Share | None = None
    mean_percentile: Annotated[float, Field(ge=0, le=100), AfterValidator(_as_share)] | None = None
    min_rows: NonNegativeInt | None = None
    min_flagged: NonNegativeInt = 0
    webhook_env: Annotated[str, AfterValidator(_variable_name)] | None = None


class Report(Section):
    examples: Annotated[int, Field(ge=0, le=100)] = 10


class Retain(Section):
    scores_days: PositiveInt | None = None
    store_days: PositiveInt | None = None


class Resources(Section):
    executor: Literal["auto", "local", "ray"] = "auto"
    actors: PositiveInt | Literal["auto"] = "auto"
    members_per_actor: PositiveInt | Literal["auto"] = "auto"
    cpus_per_actor: PositiveInt | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    wait: bool = False
    timeout_s: PositiveFloat = 180
    verify: bool = False


def _one_character(escape: str) -> str:
    # YAML keeps both backslashes unless they are within double quotes.
    if len(escape := escape.replace("\\\\", "\\")) != 1 or escape.isspace():
        raise ValueError("give one character, such as '\\'")
    return escape


class Kept(str):
    """The name that a kept column has in the output."""

    column: str  # its name in the corpus


def _kept(given: Any) -> list[Kept]:
    """`keep` holds names, mappings of a new name to a column, or both."""
    kept: dict[str, Kept] = {}
    for item in given if isinstance(given, list | tuple) else [given]:
        for name, column in item.items() if isinstance(item, dict) else [(item, item)]:
            column = getattr(column, "column", name if column is None else column)
            if not all(isinstance(word, str | int) and word != "" for word in (name, column)):
                raise ValueError("give column names, or new names as in {their_error: error}")
            if name in ("id", "error", "flagged", "p_value", "n_tokens", "truncated"):
                name, column = column, name  # every output has these, so none is a new name
            name, column = Kept(name), str(column)
            name.column = column
            if kept.setdefault(name, name).column != column:
                raise ValueError(f"two columns would be named `{name}`")
    return list(kept.values())


Keep = Annotated[
    list[Kept],
    PlainValidator(_kept),
    PlainSerializer(lambda kept: [str(k) if k == k.column else {str(k): k.column} for k in kept]),
]


class Corpus(Section):
    shorthand = "path"

    path: Texts = []
    table: Table = None
    rows: PositiveInt | None = None
    sample: PositiveInt | None = None
    text: Text = "text"
    text_pair: Text | None = None
    id: Text | None = None
    label: Text | None = None
    reference: Text | None = None
    output: Text | None = None
    logprobs: Text | None = None
    tokens: Text | None = None
    time: Text | None = None
    by: Annotated[Texts, Field(max_length=20)] = []
    keep: Keep = []
    format: Literal["parquet", "arrow", "csv", "tsv", "jsonl", "json", "text"] | None = None
    delimiter: Text | None = None
    quotes: bool | None = None
    escape: Annotated[str, AfterValidator(_one_character)] | None = None
    encoding: Text = "utf-8"
    skip_rows: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _names_its_rows(self) -> Self:
        if not (self.path or self.table) and getattr(self, "permute", None) is None:
            raise ValueError("give a `path`")
        if self.path and self.table:
            raise ValueError("give either `path` or `table`, not both")
        if self.rows and self.sample:
            raise ValueError("give either `rows` or `sample`, not both")
        if self.tokens and not self.logprobs:
            raise ValueError("`tokens` names the tokens of `logprobs`, so give that too")
        return self


class Rated(Corpus):
    """Rows whose answers were judged."""

    correct: Text | None = None
    quality: Text | None = None
    at_least: float | None = None

    @model_validator(mode="after")
    def _has_one_rule(self) -> Self:
        named = [key for key in ("correct", "quality", "reference", "label") if getattr(self, key)]
        if len(named) > 1:
            raise ValueError(f"give either `{named[0]}` or `{named[1]}`, to say what is right")
        is_graded = bool(self.quality or self.reference)
        if is_graded and self.at_least is None:
            raise ValueError(f"with `{named[0]}`, give `at_least`: the least that counts as right")
        if named and not is_graded and self.at_least is not None:
            raise ValueError(f"`at_least` has no use with `{named[0]}`, so remove it")
        return self

    def with_rule(self, is_of_classes: bool) -> "Rated":
        """If no column is named that says what is right, the one that goes by its key's name."""
        if self.correct or self.quality or self.reference or self.label:
            return self
        key = "quality" if self.at_least is not None else "label" if is_of_classes else "correct"
        return self.model_copy(update={key: key})


class Dataset(Corpus):
    domain: Literal["in", "out"] | None = None
    permute: str | None = None
    top_up: Texts = []

    @property
    def known_domain(self) -> str | None:
        return self.domain or (None if self.permute is None else "out")

    @model_validator(mode="after")
    def _permutes_or_reads(self) -> Self:
        others = sorted(self.model_fields_set - {"permute", "domain"})
        if self.permute is not None and others:
            raise ValueError(f"`permute` takes another dataset's rows, so remove `{others[0]}`")
        return self


class ScoringConfig(Section):
    """The keys that decide how a text is scored. A detector keeps them."""

    model: Model | None = None
    ensemble: Ensemble | None = None
    classifier: NamedModel | None = None
    language_model: NamedModel | None = None
    sentence_encoder: NamedModel | None = None
    trust_remote_code: bool = False
    generation: Generation = Generation()
    pooling: Pooling = Pooling()
    rde: Rde = Rde()
    bleuvar: Bleuvar = Bleuvar()
    scores: Annotated[Texts, Field(min_length=1)] = ["ood"]
    flag: Flag | None = None
    precision: Literal["auto", "float32", "bfloat16", "int8"] = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @field_validator("scores")
    @classmethod
    def _known_scores(cls, names: list[str]) -> list[str]:
        return [_known_score(name) for name in dict.fromkeys(names)]

    def as_json(self) -> dict[str, Any]:
        """As a job file would give them, with the defaults written out."""
        return self.model_dump(mode="json")


class Job(ScoringConfig):
    detector: Text | None = None
    data: Text | None = None
    fit: Corpus | None = None
    calibration: Corpus | None = None
    rated: Rated | None = None
    datasets: dict[Annotated[str, AfterValidator(_folder_name)], Dataset] = {}
    alert: Alert | None = None
    groups: bool | None = None  # by default, whether the job has `ood`
    report: Report = Report()
    retain: Retain | None = None
    metric: Literal["bleu", "rouge2", "exact_match"] = "bleu"
    repeats: Annotated[int, Field(ge=1, le=100)] = 1
    embeddings: bool = False
    shard_rows: Annotated[int, Field(ge=1, le=1_000_000)] = 1024
    resources: Resources = Resources()
    output: Text | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        others = not self.model and any(getattr(self, key) for key in OTHER_MODELS)
        corpora = filter(None, [self.fit, self.rated, *self.datasets.values()])
        others |= not self.model and any(corpus.logprobs for corpus in corpora)
        if not ((self.model and self.model.name) or others or self.detector):
            raise ValueError(
                "give `model.name`, a `classifier`, a `detector` that an earlier run saved, or "
                "the `logprobs` of logged answers"
            )
        if self.detector and self.repeats > 1:
            raise ValueError("a `detector` has its own seed, so remove `repeats`")
        if self.detector and (self.fit or self.calibration):
            raise ValueError("a `detector` is fitted already, so remove `fit` and `calibration`")
        if self.detector and self.rated:
            raise ValueError("a `detector` is fitted already, so remove `rated`")
        if not (self.datasets or self.fit or self.calibration or self.rated):
            raise ValueError("give the corpora to score under `datasets`")
        readable = [name for name, dataset in self.datasets.items() if dataset.permute is None]
        for name, dataset in self.datasets.items():
            if dataset.top_up and not self.topped_up_to:
                raise ValueError(
                    f"datasets.{name}.top_up: no dataset has `domain: in` to give the size"
                )
            if dataset.permute not in (None, *readable):
                raise ValueError(
                    f"datasets.{name}.permute: '{dataset.permute}' is not one of the datasets "
                    f"that have a path ({', '.join(readable)})"
                )
        return self

    @property
    def watches_new_rows(self) -> bool:
        return bool(self.alert and self.alert.over == "new")

    @property
    def topped_up_to(self) -> list[str]:
        """The datasets whose largest gives the size that `top_up` fills to."""
        return [
            n
            for n, d in self.datasets.items()
            if d.domain == "in" and d.permute is None and not d.top_up
        ]

    def as_json(self) -> dict[str, Any]:
        datasets = {
            n: d.model_dump(mode="json", exclude_unset=True) for n, d in self.datasets.items()
        }
        return super().as_json() | {"datasets": datasets}

    def map_paths(self, change: Callable[[Key, str], str]) -> "Job":
        """The same job with `change(key, path)` in place of each path and model name."""

        def visit(key: Key, value: Any) -> Any:
            if isinstance(value, dict):
                return {name: visit((*key, name), inner) for name, inner in value.items()}
            if isinstance(value, list):
                return [visit(key, inner) for inner in value]
            is_path = key in _PATH_KEYS or names_a_corpus(key)
            return change(key, value) if is_path and value is not None else value

        return Job.model_validate(visit((), self.model_dump(exclude_unset=True)))


OTHER_MODELS = ("classifier", "language_model", "sentence_encoder")
MODEL_KEYS = {
    ("ensemble", "members"),
    ("model", "adapter"),
    *((key, "name") for key in ("model", *OTHER_MODELS)),
}
_PATH_KEYS = MODEL_KEYS | {("model", "vocabulary"), ("detector",), ("data",), ("output",)}


def names_a_corpus(key: Key) -> bool:
    return len(key) == (3 if key[:1] == ("datasets",) else 2) and key[-1] in ("path", "top_up")
