"""Real checkpoints against `generate` and teacher forcing, as the tests check tiny random ones.

    python -m benchmarks.checkpoints --data DIR [--cases bart roberta]

DIR holds cnn_dailymail/train.parquet and wmt_en_de/test.parquet. The models are downloaded. The
exit status is 1 if an output differs or a gap passes the tolerance.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raybatch.engine.engine import Engine
from raybatch.models.spec import EngineSpec, Weights
from raybatch.passes import Pass
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from tests.models import reference

TOLERANCE = 1e-4  # of a log-probability for each token, and of a state for each unit of its size
NEWS, SENTENCES = "cnn_dailymail/train.parquet", "wmt_en_de/test.parquet"
SMOL = EngineSpec(
    Weights("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "Say in other words: {text}",
    generation={"num_beams": 4, "max_new_tokens": 32},
)


@dataclass(frozen=True)
class Case:
    spec: EngineSpec
    corpus: str
    rows: range
    window: int  # what the model is known to read


CASES = {
    "bart": Case(
        EngineSpec(Weights("facebook/bart-large-cnn"), generation={"max_new_tokens": 80}),
        NEWS,
        rows=range(3, 6),  # one is longer than the window
        window=1024,
    ),
    "smollm": Case(SMOL, SENTENCES, rows=range(6), window=4096),
    "smollm-chat": Case(replace(SMOL, chat=True), SENTENCES, rows=range(6), window=4096),
    "gpt2": Case(
        EngineSpec(
            Weights("openai-community/gpt2"),
            generation=SMOL.generation | {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2},
        ),
        NEWS,
        rows=range(3, 5),
        window=768,
    ),
    "roberta": Case(
        EngineSpec(Weights("FacebookAI/roberta-base")), NEWS, rows=range(8), window=512
    ),
}


def compare(case: Case, texts: list[str]) -> bool:
    spec, name = case.spec, case.spec.model.location
    passes = {ENCODER, DECODER} if spec.generation else {ENCODER}
    engine = Engine(spec)
    batched = engine.run(pa.table({"text": texts}), passes).results
    alone = [engine.run(pa.table({"text": [text]}), passes).results for text in texts]
    del engine

    inputs = [_ids(case, text) for text in texts]
    encoded = batched[ENCODER]
    whole = [len(_ids(replace(case, window=10**6), text)) for text in texts]
    print(f"  tokens {whole}, read {encoded.n_tokens.tolist()}")
    agrees = encoded.n_tokens.tolist() == [len(ids) for ids in inputs]
    agrees &= encoded.truncated.tolist() == [count > case.window for count in whole]

    def check(label: str, one_pass: Pass, field: str, expected: Any, scale: Callable) -> bool:
        ours = getattr(batched[one_pass], field)
        single = np.concatenate([getattr(row[one_pass], field) for row in alone])
        gaps = [np.max(np.abs(ours - other) / scale(ours)) for other in (expected, single)]
        print(f"  {label:28}{gaps[0]:9.1e} from transformers{gaps[1]:9.1e} from the row alone")
        return bool(np.max(gaps) < TOLERANCE)

    def size(states: np.ndarray) -> np.ndarray:
        return np.abs(states).max(1, keepdims=True)

    states = [reference.input_states(name, ids)[-1].mean(0).numpy() for ids in inputs]
    agrees &= check("input's states", ENCODER, "embedding", states, size)
    if DECODER in passes:
        beam = batched[DECODER]
        rows = [reference.beam_fields(name, ids, spec.generation) for ids in inputs]
        equal = sum(row["output"] == output for row, output in zip(rows, beam.output, strict=True))
        print(f"  {equal} of {len(rows)} outputs equal; the first is {beam.output[0]!r}")
        agrees &= equal == len(rows)
        for label, field, scale in (
            ("log-probability a token", "log_probability", lambda _: beam.length),
            ("entropy", "entropy", np.ones_like),
            ("output's states", "embedding", size),
        ):
            agrees &= check(label, DECODER, field, [row[field] for row in rows], scale)
    reference.plain.cache_clear()
    return agrees


def _ids(case: Case, text: str) -> list[int]:
    """By the tokenizer's own cut and its own chat template."""
    tokenizer = reference.plain(case.spec.model.location)[1]
    prompted = case.spec.prompt.replace("{text}", text)
    if case.spec.chat:
        message = [{"role": "user", "content": prompted}]
        return tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]
    return tokenizer(prompted, truncation=True, max_length=case.window)["input_ids"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()

    failed = []
    for name in options.cases:
        case = CASES[name]
        print(name, flush=True)
        texts = pq.read_table(options.data / case.corpus)["text"].take(list(case.rows)).to_pylist()
        if not compare(case, texts):
            failed.append(name)
    sys.exit(f"These differ: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
