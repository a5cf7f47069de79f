"""The job keys that say where a corpus is and how its rows are read."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    model_validator,
)

from raybatch.config.schema.section import Section, Text, Texts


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


def _one_character(escape: str) -> str:
    # YAML keeps both backslashes unless they are within double quotes.
    if len(escape := escape.replace("\\\\", "\\")) != 1 or escape.isspace():
        raise ValueError("give one character, such as '\\'")
    return escape


def _date_pattern(pattern: str) -> str:
    moment = datetime(2026, 3, 31, tzinfo=UTC)
    with suppress(ValueError, re.error):
        if datetime.strptime(moment.strftime(pattern), pattern).date() == moment.date():
            return pattern
    raise ValueError('give a `strptime` pattern with a day, a month and a year, such as "%d/%m/%Y"')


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
    """These keys say where a corpus's rows are, and which of its columns hold what.

    A column's name is matched exactly, or else without regard to case, outer spaces, and `_` or `-`
    for a space. It may be a dotted path into nested data or JSON text, such as
    `choices.0.message.content`, where -1 is a list's last item. A column whose own name has the dot
    comes first. A row that lacks the path has a null there, and keeps the scores that do without.
    """

    shorthand = "path"

    path: Texts = Field(default=[], examples=["logs/{date}/*.jsonl"])
    """Says where the rows are, as a file, folder, glob or URI, or a list of them. `{date}` stands
    for the run's `--date`.

    A folder is read with its subfolders, in name order, and one such as `lang=de/` gives its files
    a column `lang`. Globs take `*`, `?`, `[a-z]` and `**`. Both pass over the output folder, names
    that start with `.` or `_`, READMEs, licences and files of no known format, and the report's
    notes name those. A file that is named twice is read once. A saved `DatasetDict` is read with
    all its splits.
    """
    requests: Texts = Field(default=[], examples=["batch_input.jsonl"])
    """Names the input files of an API's batch, whose results are in `path`. Each result gets the
    request that has its `custom_id`, which is also the default `id`, and `text` is a path within
    these files. A result with no request, or with several different ones, gets an `error`.
    """
    table: Table = None
    """Gives rows that are in memory, in place of `path`. It works only from Python, as in `{"fit":
    {"table": frame}}`.
    """
    rows: PositiveInt | None = Field(default=None, examples=[1000])
    """Reads only the first rows, up to this many."""
    sample: PositiveInt | None = Field(default=None, examples=[5000])
    """Takes this many rows at random, in input order. The same `seed` picks the same rows in any
    format.
    """
    text: Text = Field(default="text", examples=["request.messages"])
    """Names the column to score. Each row holds a text, a list of messages or a whole request, as
    an object or as its JSON text. If the job names none of `text`, `output` and `logprobs`, and no
    column is called `text`, raybatch looks for a request and a response in the first 100 rows of
    the first, middle and last file.

    A decoder-only model with a chat template reads the whole conversation, without a final
    assistant message, and loses the oldest turns first if it is too long. Any other model reads
    each user message by itself, and answers or classifies the last. Parts that are not text, such
    as images, are left out.
    """
    verbatim: bool = Field(default=False, examples=[True])
    """Scores each text as it stands, even if it is the JSON of a request."""
    text_pair: Text | None = Field(default=None, examples=["hypothesis"])
    """Names the column of a second text. A classifier reads the two as a pair, and other models
    read them joined with a space. A job with a `classifier` or no `model` reads a column called
    `text_pair` by default.
    """
    id: Text | None = Field(default=None, examples=["ticket"])
    """Names the column that identifies a row. The default is `id` if there is one. Otherwise ids
    are `<file>:<row number>`, from 1.
    """
    label: Text | None = Field(default=None, examples=["intent"])
    """Names the column of a row's true class, which may be a number, a boolean or a name. Under
    `fit`, it helps `ood` to see new topics. `meta` and `meta_labelled` read a column called `label`
    without this key.

    Under `rated`, a row is right if the classifier predicts its label. There it must be a class's
    name, in upper or lower case, or its number from 0, and -1 means no label.
    """
    reference: Text | None = Field(default=None, examples=["translation"])
    """Names the column of the wanted output, as a text or a list of texts. The model's outputs are
    compared with it by `metric`.
    """
    output: Text | None = Field(default=None, examples=["answer"])
    """Names the column of the answer that the model gave in production. It holds a text, a message,
    a list of parts or a whole response. Nothing is then generated, and scores that decode are of
    this answer, up to 2,048 tokens and without any reasoning.
    """
    logprobs: Text | None = Field(default=None, examples=["choices.0.logprobs.token_logprobs"])
    """Names the column of the log-probabilities of the answer's tokens. It holds a list of numbers
    or of objects with a `logprob`, a whole response, or the JSON text of any of them. A job with no
    `model` takes them from a whole response in `output` by default. Where a row lacks them, the
    job's `model` computes them if it can. Without `output`, the scores that decode are refused.

    OpenAI writes -9999 for a token outside its top 20. That is read as the least of the step's
    `top_logprobs`, and as ln(1/21), or -3.04, at most. Other values under -100 are read as -100,
    and those up to 0.001 as 0.
    """
    tokens: Text | None = Field(default=None, examples=["choices.0.logprobs.tokens"])
    """Names the column of the answer's tokens, as a list of strings. They tell which
    log-probabilities are those of the reasoning. The default is the `token` fields of `logprobs`.
    """
    context: Text | None = Field(default=None, examples=["passages"])
    """Names the column of the passages that the answer should rest on, for `ungrounded`. It holds a
    text, an object, or a list of either, as it is or as JSON text, of up to 16 MB a row.

    When `model` writes, draws or scores an answer, the passages follow the row's text in the
    prompt, each after a blank line. Those that the text or its chat already holds are not repeated.
    """
    samples: Text | None = Field(default=None, examples=["other_answers"])
    """Names the column of other answers to the same input, for `disagreement` and
    `semantic_entropy`. It holds a list of texts, messages or responses, or its JSON text. If it is
    the same column as `output`, the samples are that response's other choices.
    """
    time: Text | None = Field(default=None, examples=["created_at"])
    """Names the column that says when a row arrived, which gives the report a timeline. It holds
    timestamps, dates, text such as `2026-03-31T09:14Z`, `31.03.2026` or `Mar 31, 2026 9:14 AM`,
    Excel's serial numbers, digits such as 20260331091400, or seconds or a finer unit since 1970.

    A time with no zone is UTC, and one whose zone is only a name, such as `CST`, cannot be read. A
    row whose time cannot be read is still scored.
    """
    time_format: Annotated[Text, AfterValidator(_date_pattern)] | None = Field(
        default=None, examples=["%d/%m/%Y %H:%M"]
    )
    """Says how to read `time`, as a `strptime` pattern. It is needed where every date can be read
    in two ways, as 01/02/2026 can. A time that does not match it is read as usual, with the
    pattern's order of day and month.
    """
    by: Annotated[Texts, Field(max_length=20)] = Field(default=[], examples=[["country", "app"]])
    """Lists up to 20 columns by which the report breaks the flags down. The rows with one value of
    such a column are a *slice*. Each column is copied to the output as `by.COLUMN`.
    """
    keep: Keep = Field(default=[], examples=[["queue", {"their_error": "error"}]])
    """Lists the columns to copy to the output. To rename one, as you must if raybatch uses its
    name, put the new name first.
    """
    format: Literal["parquet", "arrow", "csv", "tsv", "xlsx", "jsonl", "json", "text"] | None = (
        Field(default=None, examples=["jsonl"])
    )
    """Reads every file that is not hidden in this format, whatever its name.

    By default the extension decides: `.parquet` or `.pq`; `.arrow`, `.arrows`, `.feather` or
    `.ipc`; `.csv`; `.tsv`; `.xlsx` or `.xlsm`; `.jsonl` or `.ndjson`; `.json`; `.txt` or `.text`.
    It may be followed by `.gz`, `.bz2`, `.xz`, `.zst`, `.lz4` or `.zip`. A text format's may also
    be followed by a log rotation's number or date, so a backup such as `a.csv.20260101` is read
    too. A `.json` file holds an object a line, an array of objects or strings, an object around one
    such array, or an object of columns.
    """
    sheet: Text | None = Field(default=None, examples=["March"])
    """Chooses a workbook's sheet, by its name or its number from 1. The default is the one visible
    sheet that has the text column.
    """
    delimiter: Text | None = Field(default=None, examples=["|"])
    """Sets the character between the cells of a CSV or TSV file. Write `tab` for a tab. By default
    the header shows whether it is a comma, a semicolon or a tab.
    """
    quotes: bool | None = Field(default=None, examples=[False])
    """Says whether the cells of a CSV or TSV file may be quoted. Set it to `false` if quotes are
    plain text, as in many TSV files. While it is unset, a TSV file is refused if a quoted cell has
    three or more lines that all look like rows.
    """
    escape: Annotated[str, AfterValidator(_one_character)] | None = Field(
        default=None, examples=["\\"]
    )
    """Sets the character that stands before a quote within a CSV or TSV cell. Spark writes a
    backslash.
    """
    encoding: Text = Field(default="utf-8", examples=["cp1252"])
    """Sets the files' text encoding, which may be any that Python knows, such as `utf-16-le`. It is
    never guessed, but a file that starts with a byte-order mark is read as the mark says.
    """
    skip_rows: NonNegativeInt | None = Field(default=None, examples=[2])
    """Skips this many lines at the top of a CSV, TSV, JSON Lines or text file, or rows at the top
    of a sheet. By default a table's header is the first line that names the text column, and a
    title of up to 49 lines above it is passed over. If those lines could be rows, the file is
    refused.
    """

    @property
    def may_have_logprobs(self) -> bool:
        """Whether it names them, or they may yet be found in its responses."""
        named = self.model_fields_set
        may_be_found = self.output or self.requests or "text" not in named
        return bool(self.logprobs or (may_be_found and "logprobs" not in named))

    @property
    def is_checkable(self) -> bool:
        """Whether it names something that its answers can be checked against."""
        return bool(self.context or self.samples)

    @model_validator(mode="after")
    def _names_its_rows(self) -> Self:
        if not (self.path or self.table) and getattr(self, "permute", None) is None:
            raise ValueError("give a `path`")
        if self.path and self.table:
            raise ValueError("give either `path` or `table`, not both")
        if self.rows and self.sample:
            raise ValueError("give either `rows` or `sample`, not both")
        if self.requests and not self.path:
            raise ValueError("`requests` are those of the results in `path`, so give that too")
        if self.tokens and not self.logprobs:
            raise ValueError("`tokens` names the tokens of `logprobs`, so give that too")
        if self.time_format and not self.time:
            raise ValueError("`time_format` says how to read `time`, so give that too")
        return self


class Rated(Corpus):
    """These keys say which of the rated answers are right.

    Give one of `correct`, `quality`, `reference` and `label`. With none of them, raybatch reads the
    column `quality` if `at_least` is given, `label` for a classifier, and otherwise `correct`.
    The run stops if over 2% of the lines cannot be read.

    A file that `raybatch sample` wrote needs only its `path`. It is known by its columns `id`,
    `text`, `output`, `correct` and `weight`, and the run says which keys it took from them.
    """

    correct: Text | None = Field(default=None, examples=["ok"])
    """Names the column that says whether the answer is right. It holds booleans, 1 with 0 or -1, 👍
    and 👎, or words such as `yes` and `no`, `y` and `n` or `WAHR` and `FALSCH`, in upper or lower
    case. A blank row is left out, and any other value stops the run.
    """
    quality: Text | None = Field(default=None, examples=["stars"])
    """Names the column of a numeric rating, such as 4.5 or 4,5, which is compared with `at_least`.
    """
    at_least: float | None = Field(default=None, examples=[4])
    """Sets the lowest `quality` that counts as right. With `reference`, it is the lowest value of
    the job's `metric`, from 0 to 100.
    """
    weight: Text | None = Field(default=None, examples=["weight"])
    """Names the column that says how many rows each rated row stands for, as `raybatch sample`
    writes it. Only the ratios matter. `p_error` and every figure from the ratings then count each
    row by its weight.
    """
    sampling: Literal["random", "feedback"] | None = Field(default=None, examples=["feedback"])
    """Says how the rated rows were chosen, which decides whether the report estimates the share of
    wrong answers. A saved detector keeps this setting.

    - `random` means that they were drawn at random, or by `raybatch sample`. The share is given.
    - `feedback` means that people chose to rate them, as with thumbs. `p_error` then only ranks the
      answers.
    - Without the key, a dataset gets a share only if its rows cannot be told from the rated rows.
    """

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
    domain: Literal["in", "out"] | None = Field(default=None, examples=["out"])
    """Marks a test set as in or out of domain. The report then measures how well each score tells
    each such pair apart. Alerts watch only the datasets that have no domain.
    """
    permute: str | None = Field(default=None, examples=["news"])
    """Makes a test set by shuffling the subwords of each row of another dataset. It takes the place
    of `path`, and the domain is `out` by default.
    """
    top_up: Texts = Field(default=[], examples=["more.csv"])
    """Names more files, from which rows are drawn at random until this dataset is as large as the
    largest one with `domain: in`.
    """

    @property
    def known_domain(self) -> str | None:
        return self.domain or (None if self.permute is None else "out")

    @model_validator(mode="after")
    def _permutes_or_reads(self) -> Self:
        others = sorted(self.model_fields_set - {"permute", "domain"})
        if self.permute is not None and others:
            raise ValueError(f"`permute` takes another dataset's rows, so remove `{others[0]}`")
        return self
