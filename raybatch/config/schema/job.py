"""The top level of a job file, and the rules between its sections."""

import re
import sys
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from raybatch.config.schema.corpora import Corpus, Dataset, Rated
from raybatch.config.schema.models import (
    Bleuvar,
    Ensemble,
    Generation,
    Model,
    NamedModel,
    NliModel,
    Pooling,
    Rde,
    SentenceEncoder,
    names_a_served_model,
)
from raybatch.config.schema.monitoring import Alert, Flag, Report, Retain
from raybatch.config.schema.resources import Resources
from raybatch.config.schema.section import Section, Text, Texts, unknown
from raybatch.scores import SCORES

Key = tuple[str, ...]


def _folder_name(name: str) -> str:
    if not name or name.startswith(".") or set(name) & set("/\\") or len(name.encode()) > 255:
        raise ValueError(
            "a dataset's name becomes a folder's: give it 1 to 255 bytes, "
            "with no path separator and no leading dot"
        )
    return name


def _score_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z]\w{0,63}", name, re.ASCII):
        raise ValueError("a score's name is a letter, then up to 63 letters, digits or underscores")
    return name


def _function_name(given: Any) -> str:
    if callable(given):
        module, function = (getattr(given, name, "") for name in ("__module__", "__qualname__"))
        if getattr(sys.modules.get(module), function, given) is not given:
            raise ValueError(f"it is another function than {module}:{function}, whose name it has")
        given = f"{module}:{function}"
    module, _, function = given.partition(":") if isinstance(given, str) else ("", "", "")
    if module.endswith(".py") or not all(map(str.isidentifier, [*module.split("."), function])):
        raise ValueError(
            "name a function at the top level of a module, as `checks:too_long` names `too_long` "
            "in checks.py"
        )
    return str(given)


CustomScores = dict[
    Annotated[str, AfterValidator(_score_name)], Annotated[str, BeforeValidator(_function_name)]
]


class ScoringConfig(Section):
    """The keys that decide how a text is scored. A detector keeps them."""

    model: Model | None = Field(default=None, examples=["my-org/my-model"])
    """Names the text model to watch. A job may leave it out if it has another kind of model, or if
    its log has all that the scores need, such as `logprobs`.
    """
    ensemble: Ensemble | None = Field(default=None, examples=[{"dropout": 5}])
    """Names several versions of `model` that decode together, for the `pe_*` and `ep_*` scores.
    They use its tokenizer and generation settings.
    """
    classifier: NamedModel | None = Field(default=None, examples=["./classifier"])
    """Names the classifier to watch. It is a sequence classification checkpoint, or a folder from
    `raybatch train --kind classifier`, of which `ood` and the predictions use the first seed's last
    epoch. Regression and multi-label heads are refused.

    If it is a LoRA adapter, call `model.config.save_pretrained` on its folder too, because PEFT
    does not save the names of the classes.
    """
    language_model: NamedModel | None = Field(default=None, examples=["distilbert/distilgpt2"])
    """Names a causal language model that measures how surprising a text is. It may be a folder from
    `raybatch train --kind lm`. The scores `ppl` and `meta` need it, and `ood` uses it in a job with
    a classifier.
    """
    sentence_encoder: SentenceEncoder | None = Field(
        default=None, examples=["sentence-transformers/all-MiniLM-L6-v2"]
    )
    """Names a model that turns a text's meaning into a vector, which helps `ood` to see new topics.
    `meta` and `p_error` use it too. If no `model` or `classifier` gives hidden states, `ood` reads
    this encoder alone.
    """
    nli_model: NliModel | None = Field(
        default=None, examples=["cross-encoder/nli-deberta-v3-small"]
    )
    """Names the model that judges whether one text follows from another, for `ungrounded`,
    `disagreement` and `semantic_entropy`. It is a sequence classifier with a class for entailment,
    or a checker with two classes such as MiniCheck's RoBERTa, though no trained checker of that
    kind has been tried.
    """
    trust_remote_code: bool = Field(default=False, examples=[True])
    """Lets the job's checkpoints run their own Python code, on every machine of the run. Pin each
    `revision` to the code that you have read. Such a model decodes through `generate`, and a saved
    detector does not pass the permission on.
    """
    generation: Generation = Field(
        default=Generation(), examples=[{"beams": 2, "no_repeat_ngram_size": 3}]
    )
    """Sets how `model` writes its outputs."""
    pooling: Pooling | None = Field(default=None, examples=[{"tokens": "max", "layers": "all"}])
    """Sets how a model's hidden states become one vector a row, for the `md_*` and `rde_*` scores.
    Those that end in `_enc` pool the input with its prompt, and those in `_dec` the best output.

    The default, which did best in our runs, is the mean of the last layer, or a
    sentence-transformers checkpoint's own modules. Any `pooling` replaces those modules, and `ood`
    then reads the mean of the last layer.
    """
    rde: Rde = Field(default=Rde(), examples=[{"components": 50}])
    """Holds the options of the scores `rde_enc` and `rde_dec`."""
    bleuvar: Bleuvar = Field(default=Bleuvar(), examples=[{"samples": 5}])
    """Holds the options of the score `bleuvar`."""
    scores: Annotated[Texts, Field(min_length=1)] = Field(
        default=["ood"], examples=[["ood", "msp"]]
    )
    """Lists the [scores](scores.md) to compute. `all` stands for every one that the job's models
    and corpora allow. Without this key, the job's other keys decide:

    - A `model` gives `ood`, and a `classifier` with `fit` and no `model` gives `ood` and
      `class_msp`.
    - Any other job with no `model` gets the first that can run of `class_msp`, `ood` and `ppl`. A
      `sentence_encoder` is enough for `ood`.
    - `rated` adds `p_error`, and logged answers add `output_nll`.
    - A `context` in every dataset adds `ungrounded`, and `samples` in every one adds
      `disagreement`.
    """
    custom_scores: CustomScores = Field(default={}, examples=[{"too_long": "checks:too_long"}])
    """Adds scores that your own Python functions compute. Each is named as `module:function`, and
    the module may lie beside the job file. They are among the default `scores`, and a job that has
    no others needs no model.

    The function gets a pyarrow table with `text`, the corpus's `keep` and `by` columns, and any
    `output`, `text_pair`, `messages`, `context`, `samples` and `logprobs`. The `output` is the
    logged one, or else the model's if another score decodes. The calibration and rated rows keep
    the datasets' columns too, if they have them.

    It returns one number a row, which is higher for a worse row and depends on no other row. A row
    on which it raises, or for which it returns no finite number, is kept, and its `error` or
    `missing_reason` says why. A function that fails on all of the job's first rows is refused.

    The numbers are stored, and computed again when their shard or the detector changes, or the
    module, or a module beside it that it imports. A change to a data file goes unnoticed. Those
    modules travel to the workers, and other files do not. A saved detector holds no code: whoever
    uses it must name the functions again, and it refuses one that has changed.
    """
    flag: Flag | None = Field(default=None, examples=[{"score": "ood", "rate": 0.02}])
    """Sets which rows are flagged as unfamiliar."""
    precision: Literal["auto", "float32", "bfloat16", "int8"] = Field(
        default="auto", examples=["int8"]
    )
    """Sets the number type in which the models compute. A lower one is faster, and changes the
    results slightly.

    `auto` is `bfloat16` where the hardware has it natively, and otherwise `float32`. The first run
    in an output folder settles it for later ones. `int8` quantises the linear layers. It is refused
    on a GPU, and for an architecture that raybatch does not know. Each precision has its own stored
    results.
    """
    seed: Annotated[int, Field(ge=0, lt=2**32)] = Field(default=0, examples=[1])
    """Seeds all of the job's random choices, such as its samples, its dropout and the rows that are
    held out of `fit`.
    """

    @field_validator("scores")
    @classmethod
    def _once_each(cls, names: list[str]) -> list[str]:
        return list(dict.fromkeys(names))

    @model_validator(mode="after")
    def _names_known_scores(self) -> Self:
        known = [*SCORES, *self.custom_scores]
        flagged_by = [self.flag.score] if self.flag and self.flag.score else []
        named = {"scores": self.scores, "flag.score": flagged_by}
        for key, names in () if getattr(self, "detector", None) else named.items():
            for name in (name for name in names if name not in ("all", *known)):
                raise ValueError(f"{key}: {unknown('score', name, known)}")
        return self

    @model_validator(mode="before")
    @classmethod
    def _decodes_greedily_on_a_server(cls, given: Any) -> Any:
        is_served = isinstance(given, dict) and names_a_served_model(given.get("model"))
        if is_served and isinstance(generation := given.get("generation", {}), dict):
            return given | {"generation": {"beams": 1} | generation}
        return given

    @model_validator(mode="after")
    def _asks_no_search_of_a_server(self) -> Self:
        if self.model and self.model.name and self.model.endpoint:
            if self.generation.beams > 1 or self.ensemble:
                key = "ensemble" if self.ensemble else "generation.beams"
                raise ValueError(f"a served model answers greedily and alone, so remove `{key}`")
            for key in self.generation.model_extra or ():
                raise ValueError(
                    f"generation.{key} is a setting of transformers. Give the server's own "
                    "settings under `model.request`"
                )
        return self

    def is_served(self, model: str) -> bool:
        """Whether the model under this job key is behind a server."""
        return bool(getattr(getattr(self, model), "endpoint", None))

    def as_json(self) -> dict[str, Any]:
        """As a job file would give them, with the defaults written out."""
        return self.model_dump(mode="json")


class Job(ScoringConfig):
    detector: Text | None = Field(default=None, examples=["runs/watch/detector"])
    """Scores with what an earlier run has fitted, in place of `model`, `fit`, `calibration` and
    `rated`. The job may set another `flag` or fewer `scores`, and may name the new place of a model
    that has moved. Other weights or settings than the detector's are refused.
    """
    data: Text | None = Field(default=None, examples=["/mnt/corpora"])
    """Names the folder at which the corpora's relative paths start. The default is the job file's
    folder.
    """
    code: Text | None = Field(default=None, examples=["../src"])
    """Names the folder in which the modules of `custom_scores` are looked for first, before
    Python's own path. The default is the job file's folder.
    """
    fit: Corpus | None = Field(default=None, examples=["train.csv"])
    """Names the in-domain rows from which scores learn what is familiar, such as the model's
    training data.
    """
    calibration: Corpus | None = Field(default=None, examples=["dev.csv"])
    """Names the in-domain rows that set the threshold for flags. The model should not have been
    trained on them. Any that are also fit rows are left out, and copies of a text count once.
    Without this key, a fifth of the texts of `fit` are held out for it, up to 2,000.
    """
    rated: Rated | None = Field(default=None, examples=["rated.csv"])
    """Names rows whose answers were judged right or wrong, from which `p_error` learns. It needs 50
    rows, of which 10 are right and 10 are wrong, and it samples 20,000 at most.
    """
    datasets: dict[Annotated[str, AfterValidator(_folder_name)], Dataset] = Field(
        default={}, examples=[{"tonight": "logs/"}]
    )
    """Lists the corpora to score, each under a name of your choice. The name becomes a folder's, so
    it may hold no path separator, no leading dot and no control character.
    """
    alert: Alert | None = Field(default=None, examples=[{}])
    """Makes the run exit with status 3 when its rows look wrong."""
    groups: bool | None = Field(default=None, examples=[False])
    """Turns the search for groups of rows of a new kind on or off. It is on by default if `scores`
    has `ood`.
    """
    report: Report = Field(default=Report(), examples=[{"examples": 25}])
    """Sets what the reports show."""
    retain: Retain | None = Field(default=None, examples=[{"scores_days": 90, "store_days": 30}])
    """Limits how long the output folder keeps the rows that have left the corpus. Without it they
    stay for good. [Retention](../retention.md) lists what each limit covers.
    """
    metric: Literal["bleu", "rouge2", "exact_match"] = Field(
        default="bleu", examples=["exact_match"]
    )
    """Chooses how outputs are compared with a corpus's `reference`, on a scale from 0 to 100. It
    needs a score that decodes.

    `bleu` is sacreBLEU's corpus BLEU, with 13a tokens and exponential smoothing. `rouge2` is the
    mean F1 on lower-case, unstemmed words, and needs the package `rouge-score`. `exact_match`
    ignores case, punctuation and English articles. The last two take the best of several
    references. Scripts without spaces, such as Chinese and Thai, are compared character by
    character.
    """
    repeats: Annotated[int, Field(ge=1, le=100)] = Field(default=1, examples=[5])
    """Runs the job with this many consecutive seeds, and reports each AUROC's mean and deviation.
    The output holds the first seed's scores.
    """
    embeddings: bool = Field(default=False, examples=[True])
    """Adds each row's pooled vector to the output, as the column `embedding_enc`. If a score
    decodes with `model`, it also adds `embedding_dec`.
    """
    shard_rows: Annotated[int, Field(ge=1, le=1_000_000)] = Field(default=1024, examples=[65536])
    """Sets how many rows a worker takes at a time. Such a *shard* is also what is tried again after
    a fault, and what one output file holds.
    """
    resources: Resources = Field(default=Resources(), examples=[{"device": "gpu", "actors": 4}])
    """Sets where the work is done. An *actor* is one of Ray's worker processes."""
    output: Text | None = Field(default=None, examples=["runs/watch"])
    """Names the folder or `s3://` URI that the run writes to. It must be new, empty or the folder
    of an earlier run.
    """

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        others = not self.model and any(getattr(self, key) for key in OTHER_MODELS)
        corpora = filter(None, [self.fit, self.rated, *self.datasets.values()])
        others |= not self.model and any(c.may_have_logprobs or c.is_checkable for c in corpora)
        if not ((self.model and self.model.name) or others or self.detector or self.custom_scores):
            raise ValueError(
                "give `model.name`, a `classifier`, a `detector` that an earlier run saved, or "
                "the `logprobs` of logged answers, or their `context` or `samples`"
            )
        for key in () if self.detector else ("model", "sentence_encoder"):
            if (section := getattr(self, key)) and not section.name:
                raise ValueError(f"give `{key}.name`")
        if self.generation.samples and not (self.model or self.detector):
            raise ValueError("`generation.samples` are drawn from `model`, so give one")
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
            is_served = key in MODEL_KEYS and self.is_served(key[0])
            is_path = (key in _PATH_KEYS and not is_served) or names_a_corpus(key)
            return change(key, value) if is_path and value is not None else value

        return Job.model_validate(visit((), self.model_dump(exclude_unset=True)))


OTHER_MODELS = ("classifier", "language_model", "sentence_encoder", "nli_model")
MODEL_KEYS = {
    ("ensemble", "members"),
    ("model", "adapter"),
    *((key, "name") for key in ("model", *OTHER_MODELS)),
}
_PATH_KEYS = MODEL_KEYS | {
    ("model", "vocabulary"),
    ("detector",),
    ("data",),
    ("code",),
    ("output",),
}


def names_a_corpus(key: Key) -> bool:
    is_of_a_corpus = len(key) == (3 if key[:1] == ("datasets",) else 2)
    return is_of_a_corpus and key[-1] in ("path", "requests", "top_up")
