"""What `engine.py` times. Each trial has a process of its own, so its peak memory is its own."""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import distributed

from raybatch.models.engine import Engine, Spread
from raybatch.models.spec import EngineSpec, Precision, Weights
from raybatch.passes import Hypotheses, Pass

MODEL = "google-t5/t5-small"
PROMPT = "translate English to German: {text}"
VOCABULARY = 32128

transformers.logging.disable_progress_bar()


@dataclass(frozen=True)
class Workload:
    model: str
    texts: list[str]
    device: str
    threads: int
    baseline_batch: int
    generation: dict[str, int] = field(
        default_factory=lambda: {"num_beams": 4, "max_new_tokens": 64}
    )
    precision: Precision = "float32"
    members: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trial:
    seconds: float  # tokenising included, loading not
    peak_gb: float  # of the process, or on a GPU of its tensors
    outputs: list[str]
    steps: int = 0


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def side_by_side(function: Callable[..., Trial], work: Workload, size: int) -> Trial:
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as store, ProcessPoolExecutor(size, context) as pool:
        ranks = [pool.submit(function, work, Spread(rank, size), store) for rank in range(size)]
        return max((rank.result() for rank in ranks), key=lambda trial: trial.seconds)


def save_pretrained(folder: str) -> None:
    transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def save_random(folder: str) -> None:
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    words = ["<pad>", "</s>", "<unk>", *map(str, range(3, VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    ).save_pretrained(folder)


def generate(work: Workload) -> Trial:
    def decode(model: Any, tokenizer: Any, batch: Any) -> list[str]:
        sequences = model.generate(**batch, **work.generation)
        return tokenizer.batch_decode(sequences, skip_special_tokens=True)

    return _baseline(work, decode)


def encode(work: Workload) -> Trial:
    def pool(model: Any, _: Any, batch: Any) -> list[str]:
        states, mask = model.get_encoder()(**batch)[0], batch["attention_mask"][..., None]
        ((states * mask).sum(1) / mask.sum(1)).cpu()
        return []

    return _baseline(work, pool)


def engine(work: Workload, passes: Sequence[Pass], spread: Spread | None = None) -> Trial:
    spec = EngineSpec(
        Weights(work.model),
        PROMPT,
        generation=work.generation,
        members=tuple(map(Weights, work.members)),
        precision=work.precision,
    )
    progress: list[int] = []
    runner = Engine(spec, work.device, spread=spread, on_progress=progress.append)

    def run(texts: list[str]) -> list[str]:
        progress.clear()
        outcome = runner.run(texts, passes)
        if outcome.errors:
            raise RuntimeError(f"Rows failed: {outcome.errors}")
        last = outcome.results[passes[-1]]
        return list(last.output) if isinstance(last, Hypotheses) else []

    trial = _measure(work, run)
    return replace(trial, steps=progress.count(0))


def gang_rank(work: Workload, spread: Spread, store: str) -> Trial:
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if work.device == "cuda":
        torch.cuda.set_device(spread.rank)
    distributed.init_process_group(
        "nccl" if work.device == "cuda" else "gloo",
        store=distributed.FileStore(f"{store}/gang", spread.size),
        rank=spread.rank,
        world_size=spread.size,
    )
    try:
        return engine(work, (Pass.ENSEMBLE,), spread)
    finally:
        distributed.destroy_process_group()


def _baseline(work: Workload, each_batch: Callable[[Any, Any, Any], list[str]]) -> Trial:
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(work.model).to(work.device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model)

    @torch.inference_mode()
    def run(texts: list[str]) -> list[str]:
        prompted = [PROMPT.format(text=text) for text in texts]
        ids = tokenizer(prompted)["input_ids"]
        order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
        outputs: list[str] = []
        for start in range(0, len(order), work.baseline_batch):
            rows = [prompted[row] for row in order[start : start + work.baseline_batch]]
            batch = tokenizer(rows, padding=True, return_tensors="pt").to(work.device)
            outputs += each_batch(model, tokenizer, batch)
        return [output for _, output in sorted(zip(order, outputs, strict=False))]

    return _measure(work, run)


def _measure(work: Workload, run: Callable[[list[str]], list[str]]) -> Trial:
    torch.set_num_threads(work.threads)
    run(work.texts[:1])  # loads the weights and warms the kernels
    start = time.perf_counter()
    outputs = run(work.texts)
    seconds = time.perf_counter() - start
    if work.device == "cuda":
        return Trial(seconds, torch.cuda.max_memory_allocated() / 1e9, outputs)
    unit = 1 if sys.platform == "darwin" else 1024
    return Trial(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9, outputs)
