"""A row as the job's `model` reads it: patched, prompted and tokenised, with its logged answer."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from raybatch.engine.inputs import Inputs
from raybatch.engine.model_info import ModelInfo
from raybatch.engine.prefetch import Text
from raybatch.models import answers, conversation
from raybatch.models.answers import Logged
from raybatch.models.chat import TemplateError
from raybatch.models.families import Kind
from raybatch.models.prompt import Prompt
from raybatch.models.spec import EngineSpec
from raybatch.models.text_tokenizer import TextTokenizer
from raybatch.models.windows import Window
from raybatch.vocabulary.patching import Patched, patch


@dataclass(frozen=True)
class Prompted:
    text: str  # with its pair, before any patching
    patched: Patched | None
    ids: list[int]
    truncated: bool
    answer: Logged | None = None
    fault: str | None = None  # why its messages give no input
    is_pair = False

    @property
    def has_text(self) -> bool:
        return bool(self.ids)


def _plain(text: str, ids: list[int], truncated: bool) -> Prompted:
    return Prompted(text, None, ids, truncated)


def as_written(output: str, patched: Patched | None) -> str:
    """What the model wrote for `output` to be restored from it. The two are equally long."""
    if patched is None:
        return output
    return replace(patched, text=patched.original, original=patched.text).restore(output)


class RowReader:
    def __init__(self, spec: EngineSpec, info: ModelInfo) -> None:
        self._spec, self._prompt, self._kind = spec, info.prompt, info.family.kind
        self._may_reason = info.may_reason
        has_template = bool(info.prompt.tokenizer.chat_template)
        self.reads_chats = self._kind is Kind.DECODER_ONLY and has_template

    def read_plain(self, rows: pa.Table, permute_seed: int | None) -> Inputs | None:
        """None unless the model reads nothing of the rows but their texts, as they are."""
        others = {"text_pair", "output", *["messages"] * self.reads_chats} & {*rows.column_names}
        if self._spec.vocabulary or any(rows[name].null_count < len(rows) for name in others):
            return None
        texts = rows["text"].to_numpy()
        return Inputs(*self._prompt.tokenise(texts.tolist(), permute_seed), texts, _plain)

    def read(self, texts: Sequence[Text], permute_seed: int | None) -> list[Prompted]:
        joined = [row.with_pair for row in texts]
        patches = [self._patch(text) for text in joined]
        inputs = [patched.text if patched else joined[n] for n, patched in enumerate(patches)]
        rows = []
        for n, alone in enumerate(self._prompt.fill(inputs, permute_seed)):
            prompt, row = self._prompt, Prompted(joined[n], patches[n], alone.ids, alone.truncated)
            if self.reads_chats and (messages := texts[n].messages) is not None:
                prompt, row = self._in_chat(row, messages, inputs[n], permute_seed)
            if (output := texts[n].output) is not None:
                row = replace(row, answer=self._answer(output, row, prompt))
            rows.append(row)
        return rows

    def windows(
        self, text: Text, head: Prompted, permute_seed: int | None
    ) -> tuple[list[Window[Prompted]], bool]:
        """The inputs that cover a row whose `head` was cut, and whether some of it is in none."""
        prompt, lost_turns = self._prompt, False
        patched = head.patched.text if head.patched else head.text
        if self.reads_chats and text.messages is not None:
            prompt, lost_turns = conversation.prompt_for(
                text.messages, patched, prompt, self._chat_words
            )
        windows, is_cut = prompt.windows(patched, permute_seed)
        inputs = [Window(replace(head, ids=w.content), w.start, w.stop) for w in windows]
        return inputs, is_cut or lost_turns

    def _patch(self, text: str) -> Patched | None:
        vocabulary = self._spec.vocabulary
        return patch(text, vocabulary, context=self._spec.prompt) if vocabulary else None

    def _in_chat(
        self, row: Prompted, messages: str, text: str, permute_seed: int | None
    ) -> tuple[Prompt, Prompted]:
        try:
            prompt, is_cut = conversation.prompt_for(messages, text, self._prompt, self._chat_words)
        except TemplateError as error:
            return self._prompt, replace(row, fault=f"the chat template {error}")
        (filled,) = prompt.fill([text], permute_seed)
        return prompt, replace(row, ids=filled.ids, truncated=is_cut or filled.truncated)

    def _answer(self, output: str, row: Prompted, prompt: Prompt) -> Logged | None:
        written = as_written(output, row.patched)
        if self._kind is Kind.SEQ2SEQ:
            return self._targets.read(output, written)
        if self._kind is Kind.DECODER_ONLY and row.ids:
            return answers.continuation(
                output, written, prompt, row.ids, may_reason=self._may_reason
            )
        return None

    @functools.cached_property
    def _chat_words(self) -> TextTokenizer:
        return TextTokenizer(self._prompt.tokenizer, chat=True)

    @functools.cached_property
    def _targets(self) -> answers.Targets:
        return answers.Targets(self._prompt.tokenizer)
