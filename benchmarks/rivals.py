"""Other ways to run the same model. They give its outputs or its states, and none of the scores."""

import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from benchmarks.trials import Trial, measure, peak_gb
from benchmarks.workloads import Workload
from raybatch.models.device import attention_kernels

TOOLS = Path(__file__).parents[1] / ".tools"
PEERS_PYTHON = TOOLS / "peers/bin/python"
# The files that peers.py makes. Which is the fastest depends on the CPU and on the rows.
EXPORTS = (
    ("onnx", "plain", "float32"),
    ("onnx", "O3", "float32"),
    ("openvino", "plain", "float32"),
    ("openvino", "plain", "bfloat16"),
    ("onnx", "dynamic", "int8"),
    ("onnx", "O3_dynamic", "int8"),
    ("openvino", "static", "int8"),
    ("openvino", "static_f32", "int8"),
)


def plain(work: Workload, batch_rows: int) -> Trial:
    """transformers' `generate`, or its encoder's mean state, on batches sorted by length."""
    dtype = getattr(torch, work.precision)
    model = AutoModelForSeq2SeqLM.from_pretrained(work.model, dtype=dtype).to(work.device)
    tokenizer = AutoTokenizer.from_pretrained(work.model)

    @torch.inference_mode()
    def run(rows: int) -> list[str]:
        ids = _ids(tokenizer, work, rows)
        order = sorted(range(rows), key=lambda row: -len(ids[row]))
        outputs: dict[int, str] = {}
        for start in range(0, rows, batch_rows):
            chosen = order[start : start + batch_rows]
            batch = tokenizer.pad({"input_ids": [ids[row] for row in chosen]}, return_tensors="pt")
            batch = batch.to(work.device)
            if work.decodes:
                sequences = model.generate(**batch, **work.generation, max_length=None)
                texts = tokenizer.batch_decode(sequences, skip_special_tokens=True)
                outputs.update(zip(chosen, texts, strict=True))
            else:
                states, mask = model.get_encoder()(**batch)[0], batch["attention_mask"][..., None]
                ((states * mask).sum(1) / mask.sum(1)).cpu()
        return [outputs[row] for row in sorted(outputs)]

    with attention_kernels():
        return measure(work, run)


def sentence_transformers(work: Workload, batch_rows: int) -> Trial:
    """It sorts by length itself."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(work.model, device=work.device)
    model.to(getattr(torch, work.precision))

    def run(rows: int) -> list[str]:
        model.encode(work.texts[:rows], batch_size=batch_rows)
        return []

    return measure(work, run)


@contextmanager
def peer(work: Workload, backend: str, export: str, scratch: Path) -> Iterator[Callable]:
    """sentence-transformers on another runtime, as a function from a batch size to a trial.

    One process takes all the turns, because OpenVINO compiles kernels for each new shape.
    """
    texts, name = scratch / "texts.parquet", f"{backend}-{export}-{work.precision}"
    pq.write_table(pa.table({"text": work.texts}), texts)
    exports, log = TOOLS / "peers/exports" / work.model / backend, scratch / f"{name}.log"
    command = [PEERS_PYTHON, "-I", Path(__file__).with_name("peers.py"), work.model, exports]
    command += [backend, export, work.precision, str(work.threads), texts]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with log.open("w") as errors, subprocess.Popen(command, stderr=errors, **pipes) as process:

        def answer() -> str:
            return process.stdout.readline() or sys.exit(log.read_text())

        def trial(batch_rows: int) -> Trial:
            print(batch_rows, file=process.stdin, flush=True)
            return Trial(float(answer()), peak_gb(process.pid), [])

        answer()  # it has loaded the model
        yield trial


def convert(work: Workload, folder: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(work.model).convert(str(folder), force=True)


def ctranslate2(work: Workload, folder: Path, compute_type: str, batch_rows: int) -> Trial:
    """It sorts by length itself. On a CPU each core takes whole batches, if there are enough."""
    from ctranslate2 import Translator

    on_cpu = work.device == "cpu"
    replicas = min(work.threads, math.ceil(len(work.texts) / batch_rows)) if on_cpu else 1
    translator = Translator(
        str(folder),
        work.device,
        compute_type=compute_type,
        inter_threads=replicas,
        intra_threads=work.threads // replicas,
    )
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    own = GenerationConfig.from_pretrained(work.model)
    forced = own.forced_bos_token_id
    prefix = [] if forced is None else tokenizer.convert_ids_to_tokens([forced])

    def run(rows: int) -> list[str]:
        results = translator.translate_batch(
            [tokenizer.convert_ids_to_tokens(ids) for ids in _ids(tokenizer, work, rows)],
            target_prefix=[prefix] * rows if prefix else None,
            max_batch_size=batch_rows,
            beam_size=work.generation["num_beams"],
            max_decoding_length=work.generation["max_new_tokens"] - bool(own.forced_eos_token_id),
            min_decoding_length=max(0, (own.min_length or 0) - 1),
            length_penalty=own.length_penalty or 1,
            no_repeat_ngram_size=own.no_repeat_ngram_size or 0,
        )
        ids = [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]
        return tokenizer.batch_decode(ids, skip_special_tokens=True)

    trial = measure(work, run)
    return trial if on_cpu else replace(trial, peak_gb=math.nan)


def _ids(tokenizer, work: Workload, rows: int) -> list[list[int]]:
    return tokenizer(work.prompted[:rows], truncation=True, max_length=work.task.window).input_ids
