"""The job keys that name the models and say how they are run."""

import contextlib
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_validator,
)

from raybatch.config.schema.section import Section, Text
from raybatch.served.spec import checked_url

_OF_A_SERVER = ("key_variable", "concurrency", "timeout_s", "request")
_OF_WEIGHTS = ("adapter", "source_language", "target_language", "max_input_tokens", "vocabulary")


class Servable(Section):
    shorthand = "name"

    name: Text | None = Field(default=None, examples=["s3://bucket/models/v3"])
    """Says where the model is, as a hub id, a folder or an `s3://` URI. With `endpoint`, it is the
    name by which the server knows the model. A job that has a `detector` may leave it out.
    """
    revision: Text | None = Field(default=None, examples=["df1b051"])
    """Pins the model to a commit, branch or tag on the hub. Without a commit, a new upload is
    picked up and every row is computed again. With `endpoint` it is a label of your own, which you
    change when other weights answer under `name`.
    """
    endpoint: Annotated[str, AfterValidator(checked_url)] | None = Field(
        default=None, examples=["http://127.0.0.1:8000/v1"]
    )
    """Has the OpenAI-compatible server at this URL run the model. Results are stored under `name`
    and `revision`, so the server may move.
    """
    key_variable: str | None = Field(default=None, examples=["MY_KEY"])
    """Names the environment variable that holds the server's key. Only the process that runs the
    job reads it, and no file holds the key. Without it, `OPENAI_API_KEY` goes to OpenAI's own
    server or to one on this machine, and other servers get no key.
    """
    concurrency: Annotated[int, Field(ge=1, le=512)] = Field(default=8, examples=[16])
    """Limits how many requests the whole run has under way at the server."""
    timeout_s: Annotated[float, Field(gt=0, le=86400)] = Field(default=120, examples=[300])
    """Limits how many seconds the server may take over one request."""
    request: dict[str, Any] = Field(default={}, examples=[{"user": "audit"}])
    """Adds fields to every request to the server. Null leaves one out, as in `{max_tokens: null,
    max_completion_tokens: 2000}`. A request for samples keeps its own `temperature` and `seed`.
    """

    @field_validator("key_variable")
    @classmethod
    def _is_no_key(cls, name: str | None) -> str | None:
        """A key that was pasted here would be stored with the job."""
        if name is not None and not (name.isidentifier() and (name.isupper() or len(name) <= 20)):
            raise ValueError("give the name of an environment variable, and not the key itself")
        return name

    @field_validator("request")
    @classmethod
    def _leaves_the_input_alone(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(fields.keys() & {"model", "messages", "prompt", "input", "stream"}):
            raise ValueError(f"raybatch sets `{name}` itself, so remove it")
        for name in sorted(fields.keys() & {"api_key", "headers", "extra_headers"}):
            raise ValueError(f"remove `{name}`; the key comes from `key_variable`")
        return _typed(fields)

    @model_validator(mode="after")
    def _has_a_server_for_its_keys(self) -> Self:
        if self.name and not self.endpoint:
            for key in self.model_dump(include=set(_OF_A_SERVER), exclude_defaults=True):
                raise ValueError(f"`{key}` is for a served model: give its `endpoint`")
        return self


class Model(Servable):
    adapter: Text | None = Field(default=None, examples=["./adapter"])
    """Applies a LoRA adapter to the model, from a folder that PEFT's `save_pretrained` wrote. The
    adapter's own tokenizer, chat template and generation settings apply if it has them.

    Any key that names a model may also name an adapter alone. Its base is then the one in
    `adapter_config.json`, where a relative path starts at the working folder. A folder that holds
    both a whole model and an adapter counts as the whole model.

    Other kinds of PEFT adapter are refused, as are LoRA that cannot be merged, an adapter over
    another adapter, and a resized BART. DeBERTa's `pooler` must be among `modules_to_save`. A wrong
    base of the very same shape cannot be detected.
    """
    prompt: str = Field(default="{text}", examples=["translate English to German: {text}"])
    """Puts each row's text into this prompt, in the place of `{text}`. Nothing in the text is
    interpreted, so `{}` and `</s>` stay text, and each window of a long text gets the whole prompt.
    A sentence-transformers checkpoint uses its own default prompt unless you give another.
    """
    chat: bool = Field(default=False, examples=[True])
    """Sends the prompt as a user's message, through the tokenizer's chat template.

    The template's default system message applies. For one of your own, leave this off and write the
    template's words in `prompt`. A template that prints today's date always prints 26 July 2024, so
    that a row scores the same on any day.

    With `endpoint` it is on by default, and `false` uses the route `completions` in place of
    `chat/completions`.
    """
    chat_template_kwargs: dict[str, Any] = Field(default={}, examples=[{"enable_thinking": False}])
    """Passes arguments to the chat template. They apply with `chat`, and to rows that are
    conversations. One that the template does not read is refused.
    """
    source_language: Text | None = Field(default=None, examples=["de_DE"])
    """Tells a multilingual model the input's language. Spell it as the model does: `de_DE` for
    mBART, `de` for M2M-100 and `deu_Latn` for NLLB. The default is the tokenizer's, which is
    usually English.
    """
    target_language: Text | None = Field(default=None, examples=["en_XX"])
    """Tells a multilingual model which language to write. Spell it like `source_language`, or as
    `deu` for a Marian model with several targets. Without it, a many-to-many model writes whichever
    language it likes.
    """
    max_input_tokens: PositiveInt | None = Field(default=None, examples=[256])
    """Limits how many tokens the model reads at a time, with the prompt and special tokens. A
    longer row is read as `long_inputs` says, and is marked `truncated` if a model left some of it
    unread.

    The default is the lower of the tokenizer's limit and the model's positions, up to 4,096, or 512
    if the model has no limit. A decoder-only model also leaves 256 positions for its output, or
    half of them if that is fewer. A model with `longrope` positions is held to its original length,
    past which a row's states would depend on its batch. A sentence-transformers checkpoint's
    `max_seq_length` takes the place of the tokenizer's limit.
    """
    long_inputs: Literal["head", "windows"] = Field(default="windows", examples=["head"])
    """Chooses whether a long row is read whole, in `windows`, or only by its `head`. Of a chat,
    `windows` reads every user message, and `head` only the start of the last. It applies to `ood`,
    `md_enc`, `rde_enc` and `meta_density`, and a job with no `model` always reads windows.

    A text is cut into as few overlapping windows as cover it, up to 256, and the row gets the
    scores of its most unfamiliar one. Calibration rows are scored alike, so the false-alarm rate
    holds, but long rows are flagged more often than short ones. The fit takes one window of each
    text or message. Answers, predictions, their scores, `embeddings` and `n_tokens` are those of
    the head. A saved detector keeps the setting that it was fitted with.
    """
    vocabulary: Text | None = Field(default=None, examples=["vocabulary.json"])
    """Patches the characters that the model loses in each input, and restores them in each output.
    It names a file from `raybatch oov probe`.
    """

    @model_validator(mode="before")
    @classmethod
    def _chats_with_a_server(cls, given: Any) -> Any:
        return {"chat": True} | given if names_a_served_model(given) else given

    @model_validator(mode="after")
    def _asks_no_weights_of_a_server(self) -> Self:
        for key in (key for key in _OF_WEIGHTS if self.endpoint and getattr(self, key)):
            raise ValueError(f"`{key}` needs the model's own files, so remove it or `endpoint`")
        return self

    @property
    def gives_logprobs(self) -> bool:
        return bool(self.request.get("logprobs", True) not in (None, False))

    @field_validator("chat_template_kwargs")
    @classmethod
    def _type_the_values(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        return _typed(arguments)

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


class SentenceEncoder(Servable):
    max_input_tokens: PositiveInt | None = Field(default=None, examples=[128])
    """Limits how many tokens the encoder reads at a time. The default is the model's own limit.
    With `endpoint` it is 256, and a word counts as a token for every four bytes.
    """


def names_a_served_model(section: Any) -> bool:
    """Of a section as it was written. One with no `name` only moves a detector's model."""
    return isinstance(section, dict) and bool(section.get("endpoint") and section.get("name"))


class NamedModel(Section):
    shorthand = "name"

    name: Text = Field(examples=["s3://bucket/models/v3"])
    """Says where the model is, as a hub id, a folder or an `s3://` URI."""
    revision: Text | None = Field(default=None, examples=["df1b051"])
    """Pins the model to a commit, branch or tag on the hub."""
    max_input_tokens: PositiveInt | None = Field(default=None, examples=[128])
    """Limits how many tokens the model reads at a time. The default is the model's own limit."""


class NliModel(NamedModel):
    name: Text = Field(default="cross-encoder/nli-MiniLM2-L6-H768", examples=["./entailment"])
    """Says where the model is, as a hub id, a folder or an `s3://` URI. The default knows only
    English.
    """
    label: Text | None = Field(default=None, examples=["LABEL_0"])
    """Names the class that means entailment. The default is the one with a name such as
    `entailment` or `supported`, or class 1 of two that have no names. A model that was trained on
    GLUE's RTE needs `LABEL_0`.
    """
    sentences: PositiveInt = Field(default=4, examples=[8])
    """Sets how many of an answer's sentences the model judges for `ungrounded`, the most doubtful
    first. The others are scored by their words alone. `disagreement` judges three times as many
    pairs of texts a row.
    """


class Ensemble(Section):
    members: list[Text] = Field(default=[], examples=[["members/seed0", "members/seed1"]])
    """Lists the members' checkpoints or LoRA adapters. They must be of the same kind as `model`,
    and have its vocabulary. Adapters over one base share its weights within a process.
    """
    dropout: int = Field(default=0, examples=[3])
    """Makes this many members from `model` with dropout on, in place of `members`. The model needs
    a dropout rate above 0, which most of the Llama family lack.
    """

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
    """Beside the keys below, it takes transformers' own, which override the checkpoint's settings.

    Null unsets one. These are supported: `length_penalty`, `early_stopping`, `max_length`,
    `min_new_tokens`, `min_length`, `exponential_decay_length_penalty`, `repetition_penalty`,
    `no_repeat_ngram_size`, `decoder_start_token_id`, `eos_token_id`, `forced_bos_token_id`,
    `forced_eos_token_id`, `bad_words_ids`, `suppress_tokens`, `begin_suppress_tokens`,
    `sequence_bias`, `renormalize_logits` and `remove_invalid_values`. Any other is refused by name,
    and a checkpoint's own sampling is switched off. A decoder-only model takes no `max_length`,
    `forced_bos_token_id` or `decoder_start_token_id`, and its penalties and `min_length` count the
    prompt.
    """

    model_config = ConfigDict(frozen=True, extra="allow")

    beams: PositiveInt = Field(default=4, examples=[1])
    """Sets the width of the beam search, up to 1,000. One beam is greedy decoding, which is all
    that a served model has.
    """
    max_new_tokens: PositiveInt | None = Field(default=64, examples=[256])
    """Limits how many tokens the model writes for a row, with any reasoning. It does not apply to
    logged answers.
    """
    samples: Annotated[int, Field(ge=0, le=100)] = Field(default=0, examples=[10])
    """Draws this many other answers for each row, in place of a corpus's `samples`. Each draw is
    seeded by `seed` and the row's input, so a local model's draws depend on neither the batch nor
    the shard.
    """
    temperature: Annotated[float, Field(gt=0, le=100)] | None = Field(default=1.0, examples=[0.7])
    """Sets the temperature at which `samples` are drawn. A local model draws from its whole
    vocabulary, after any penalties. It has no effect on the answer itself.
    """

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
        ours = {"beams", "samples", *["temperature"] * bool(self.temperature)}  # null is theirs
        return self.model_dump(mode="json", exclude=ours) | {"num_beams": self.beams}


def _typed(value: Any) -> Any:
    """A job file's scalars arrive as text, and no field here says what they should become."""
    if isinstance(value, list):
        return [_typed(inner) for inner in value]
    if isinstance(value, dict):
        return {key: _typed(inner) for key, inner in value.items()}
    if not isinstance(value, str):
        return value
    for kind in (int, float, bool):
        with contextlib.suppress(ValidationError):
            if kind is not int or "." not in value:
                return TypeAdapter(kind).validate_python(value)
    return value  # a word, such as `never`


class Pooling(Section):
    tokens: Literal["mean", "max"] = Field(default="mean", examples=["max"])
    """Chooses between the mean over the tokens and each coordinate's largest value."""
    layers: Literal["last", "all"] = Field(default="last", examples=["all"])
    """Chooses between the last layer's states and the mean of all layers."""


class Rde(Section):
    components: PositiveInt = Field(default=100, examples=[20])
    """Limits how many principal components are kept. Each needs four different fit rows."""


class Bleuvar(Section):
    samples: Annotated[int, Field(ge=2)] = Field(default=10, examples=[3])
    """Sets how many times each row is decoded with dropout."""
