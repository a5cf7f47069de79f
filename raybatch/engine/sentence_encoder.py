"""A sentence encoder's unit vector for each text, and the likeness of a text and its answer."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForTextEncoding, PreTrainedConfig

from raybatch.decoding import unpadded
from raybatch.decoding.batching import by_length, tokens_a_pass
from raybatch.engine.batched import Batch
from raybatch.engine.prefetch import Text
from raybatch.engine.pretrained import PretrainedRunner
from raybatch.engine.windows import Divided
from raybatch.errors import JobError
from raybatch.models import checkpoint, families, sentence
from raybatch.models.inputs import Input, collate
from raybatch.models.prompt import Prompt
from raybatch.models.sentence_config import SentenceConfig, read_sentence_config
from raybatch.models.spec import EngineSpec
from raybatch.models.windows import Window
from raybatch.passes import Pass
from raybatch.text import with_pair

_T5 = ("t5", "mt5", "umt5")  # sentence-transformers keeps only the encoder of these


def _weighted(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(1) / weights.sum(1)


@dataclass(frozen=True)
class Embedded:
    vectors: Tensor  # [rows, pooled width], of unit length
    states: Tensor  # [rows, positions, width], the last layer's
    is_text: Tensor  # [rows, positions], false for special tokens and padding

    def take(self, rows: list[int]) -> "Embedded":
        index = torch.tensor(rows, device=self.states.device)
        return Embedded(self.vectors[index], self.states[index], self.is_text[index])

    def likeness(self, other: "Embedded") -> Tensor:
        """To the same rows of `other`: the cosine, and BERTScore's precision and recall."""
        ours, theirs = (nn.functional.normalize(x.states, dim=-1) for x in (self, other))
        is_pair = self.is_text[:, :, None] & other.is_text[:, None]
        cosines = (ours @ theirs.mT).where(is_pair, -1)
        precision = _weighted(cosines.amax(2), self.is_text)
        recall = _weighted(cosines.amax(1), other.is_text)
        return torch.stack([(self.vectors * other.vectors).sum(1), precision, recall])


class SentenceBatch(Batch["SentenceEncoder"]):
    def texts(self) -> Embedded:
        return self.once("texts", lambda: self.runner.embed(self.rows))

    def answers(self) -> Iterator[tuple[list[int], Embedded]]:
        """Those that have a token, a few at a time, with their rows' places."""
        answers = {n: a for n, row in enumerate(self.rows) if (a := row.answer) and a.has_text}
        lengths = {place: len(answer.ids) for place, answer in answers.items()}
        # Alone in a model that may let padding reach a result.
        may_pad = self.runner.is_known and not self.runner.is_int8
        tokens = tokens_a_pass(self.runner.device) if may_pad else 1
        for places in by_length(lengths, tokens):
            yield places, self.runner.embed([answers[place] for place in places])


class SentenceReader:
    """A pair is joined to its text with a space."""

    def __init__(self, settings: SentenceConfig, prompt: Prompt) -> None:
        self.settings, self.prompt = settings, prompt
        self._without_text = prompt.fill([""])[0].ids

    def read(
        self, texts: Sequence[str], pairs: Sequence[str | None], permute_seed: int | None = None
    ) -> list[Input]:
        rows = self.prompt.fill(list(map(with_pair, texts, pairs)), permute_seed)
        return [self._input(row.ids, row.truncated) for row in rows]

    def windows(self, text: str, pair: str | None, permute_seed: int | None) -> Divided:
        windows, is_cut = self.prompt.windows(with_pair(text, pair), permute_seed)
        return [Window(self._input(w.content, False), w.start, w.stop) for w in windows], is_cut

    def _input(self, ids: list[int], truncated: bool) -> Input:
        return Input(ids, None, truncated, is_pair=False, has_text=ids != self._without_text)


class SentenceEncoder(PretrainedRunner):
    batch_class = SentenceBatch

    def _read_model_info(self) -> None:
        super()._read_model_info()
        is_t5 = checkpoint.read_config(self.spec.model).model_type in _T5
        self.auto_class = AutoModelForTextEncoding if is_t5 else AutoModel

    @classmethod
    def inspect(cls, spec: EngineSpec) -> tuple[PreTrainedConfig, SentenceReader]:
        config = checkpoint.read_config(spec.model)
        settings = read_sentence_config(spec.model, spec.engine_version)
        is_t5 = config.model_type in _T5
        if (config.is_encoder_decoder or is_t5) and not (is_t5 and settings):
            raise JobError(
                f"{spec.model.location} is a sequence-to-sequence model, not a sentence encoder. "
                "Name one such as sentence-transformers/all-MiniLM-L6-v2."
            )
        settings, tokenizer = settings or SentenceConfig(), checkpoint.read_tokenizer(spec.model)
        sentence.check_modules(settings, spec.model)
        sentence.adapt_tokenizer(tokenizer, settings)
        window = families.window(config, tokenizer, spec.max_input_tokens)
        prompt = sentence.default_prompt(settings, tokenizer, window)
        return config, SentenceReader(settings, prompt)

    def load(self, passes: Collection[Pass]) -> None:
        if self.model is None:
            settings, prompt = self._reader.settings, self._reader.prompt
            self._head = sentence.SentenceHead(settings, self.spec.model, prompt, self.device)
        super().load(passes)

    def _tokenise(self, texts: Sequence[Text], permute_seed: int | None) -> list[Input]:
        rows = super()._tokenise(texts, permute_seed)
        logged = {place: row.output for place, row in enumerate(texts) if row.output is not None}
        answers = self._reader.read(list(logged.values()), [None] * len(logged))
        for place, answer in zip(logged, answers, strict=True):
            rows[place] = replace(rows[place], answer=answer)
        return rows

    def embed(self, rows: Sequence[Input]) -> Embedded:
        batch = collate(rows, self.model.config.get_text_config().pad_token_id or 0, self.device)
        is_token, (before, after) = batch["attention_mask"].bool(), self._reader.prompt.margins
        if unpadded.can_run(self.model):
            states = unpadded.last_states(self.model, batch["input_ids"], is_token).float()
        else:
            states = self.call(batch).last_hidden_state.float()
        positions = torch.arange(states.shape[1], device=self.device)
        is_text = (positions >= before) & (positions < is_token.sum(1, keepdim=True) - after)
        vectors = nn.functional.normalize(self._head.unscaled(states, is_token))
        return Embedded(vectors, states, is_text)
