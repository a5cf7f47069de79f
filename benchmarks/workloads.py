"""What is timed: a model, some texts, and the scores that are wanted of them."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import transformers

from raybatch.doctor.samples import random_texts, save_random
from raybatch.models.spec import Precision
from raybatch.passes import Pass
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE

transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class Task:
    model: str
    prompt: str
    corpus: str
    window: int
    typical_tokens: int  # of the corpus's rows
    shape: transformers.PreTrainedConfig  # of the model
    characters: int | None = None  # that are kept of each text


SHORT = Task(
    "google-t5/t5-small",
    "translate English to German: {text}",
    "wmt_en_de/test.parquet",
    window=512,
    typical_tokens=28,
    shape=transformers.T5Config(decoder_start_token_id=0),
)
SENTENCES = replace(
    SHORT, model="sentence-transformers/all-MiniLM-L6-v2", prompt="{text}", window=256
)
LONG = Task(
    "facebook/bart-large-cnn",
    "{text}",
    "cnn_dailymail/train.parquet",
    window=1024,
    typical_tokens=800,
    shape=transformers.BartConfig(normalize_before=False),
)
# Nearly all of these fit in one window. Of a longer row, only raybatch would read the rest.
PASSAGES = replace(SENTENCES, corpus=LONG.corpus, typical_tokens=215, characters=1000)


@dataclass(frozen=True)
class Workload:
    task: Task
    model: str
    texts: list[str]
    device: str
    threads: int
    passes: tuple[Pass, ...] = (ENCODER, DECODER)
    generation: dict[str, int] = field(
        default_factory=lambda: {"num_beams": 4, "max_new_tokens": 64}
    )
    precision: Precision = "float32"
    members: tuple[str, ...] = ()
    fit_rows: int = 16  # fitting is no part of `score_s`
    detector: str | None = None  # a saved one, in the place of a fit
    groups: bool = True

    @property
    def decodes(self) -> bool:
        return any(name.decodes for name in self.passes)

    @property
    def prompted(self) -> list[str]:
        return [self.task.prompt.format(text=text) for text in self.texts]


@dataclass(frozen=True)
class Bench:
    """Without `data` it makes up models and texts of the real ones' sizes, and downloads nothing.

    A random model hardly ever ends an output early.
    """

    data: Path | None
    scratch: Path
    device: str
    threads: int

    def workload(self, task: Task, rows: int) -> Workload:
        if self.data:
            texts = pq.read_table(self.data / task.corpus)["text"].to_pylist()
            if task.characters:  # raybatch would compute a repeated text only once
                texts = list(dict.fromkeys(text[: task.characters] for text in texts))
            texts = texts[:rows] if rows <= len(texts) else _multiplied(texts, rows)
            return Workload(task, task.model, texts, self.device, self.threads)
        lengths = 1 + np.random.default_rng(0).gamma(4, task.typical_tokens / 4, rows).astype(int)
        texts = random_texts(lengths, task.shape.vocab_size)
        folder = self.scratch / task.shape.model_type
        if not folder.exists():
            save_random(folder, transformers.AutoModelForSeq2SeqLM, task.shape)
        return Workload(task, str(folder), texts, self.device, self.threads)

    def ensemble(self, work: Workload, members: int) -> Workload:
        """Copies of the model. They write its own outputs, and so take as many steps."""
        first, *others = folders = [str(self.scratch / f"member{n}") for n in range(members)]
        transformers.AutoModelForSeq2SeqLM.from_pretrained(work.model).save_pretrained(first)
        transformers.AutoTokenizer.from_pretrained(work.model).save_pretrained(first)
        for folder in others:
            shutil.copytree(first, folder, dirs_exist_ok=True)
        return replace(work, members=tuple(folders), passes=(ENSEMBLE,))


def _multiplied(texts: list[str], rows: int) -> list[str]:
    """Past the end of the corpus, one text's first half is joined to another's second half.

    A repeated text would be computed only once.
    """
    words = [text.split() for text in texts]
    distinct = dict.fromkeys(texts)
    for shift in range(1, len(texts)):
        if len(distinct) >= rows:
            break
        for first, second in zip(words, words[shift:] + words[:shift], strict=True):
            distinct[" ".join(first[: len(first) // 2] + second[len(second) // 2 :])] = None
    return list(distinct)[:rows]
