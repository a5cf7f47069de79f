"""Which of a small instruct model's answers to `nq_open` are wrong, by ten drawn samples.

    python -m benchmarks.draws --data DIR --output OUT [--wrong N] [--model M [--endpoint URL]]

An answer is right if it holds one of the references, whatever its case, punctuation and articles.
Few are, so samples are drawn for every right answer and for N random wrong ones, which leaves an
AUROC unbiased. Each row's `p_error` is fitted on the other four fifths. OUT keeps the results.
The manual's figures are from `--precision int8 --wrong 100`.
"""

import argparse
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

import raybatch

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SCORES = ["output_nll", "disagreement", "semantic_entropy"]
RESAMPLES = 1000
# These model-written turns teach the model to answer in a few words.
OPENING = [
    ("system", "Answer each question in a few words."),
    ("user", "what is the largest planet in the solar system"),
    ("assistant", "Jupiter"),
    ("user", "who painted the ceiling of the sistine chapel"),
    ("assistant", "Michelangelo"),
    ("user", "when did the berlin wall fall"),
    ("assistant", "1989"),
]


def as_chat(question: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in [*OPENING, ("user", question)]]


def is_right(answer: str | None, references: list[str]) -> bool:
    def words(text: str) -> str:
        kept = (word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the"))
        return f" {' '.join(kept)} "

    return any(words(r).strip() and words(r) in words(answer or "") for r in references)


def scored(job: dict[str, Any], rows: pa.Table, output: Path) -> pa.Table:
    raybatch.run(job | {"datasets": {"nq": {"table": rows}}}, output)
    return pq.read_table(output / "scores" / "nq")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--wrong", type=int, default=1000)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--endpoint")
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)

    questions = pq.read_table(arguments.data / "nq_open/dev.parquet")[: arguments.rows]
    rows = pa.table({"text": list(map(as_chat, questions["text"].to_pylist()))})
    job = {
        "model": {"name": arguments.model, "endpoint": arguments.endpoint, "chat": True},
        "generation": {"beams": 1, "max_new_tokens": 12},
        "scores": ["output_nll"],
        "precision": arguments.precision,
        "resources": {"executor": "local"},
    }
    table = scored(job, rows, arguments.output)
    pairs = zip(table["output"].to_pylist(), questions["answers"].to_pylist(), strict=True)
    rows = rows.append_column("correct", [[is_right(*pair) for pair in pairs]])
    is_wrong = ~rows["correct"].to_numpy()
    has_nll = table["output_nll"].is_valid().to_numpy()
    baseline = roc_auc_score(is_wrong[has_nll], table["output_nll"].drop_null())
    print(f"{sum(~is_wrong)} of {len(rows)} answers are right. `output_nll` on all: {baseline:.3f}")
    if not arguments.wrong:
        return

    some_wrong = np.random.default_rng(0).permutation(np.flatnonzero(is_wrong))[: arguments.wrong]
    rows = rows.take(np.sort([*np.flatnonzero(~is_wrong), *some_wrong]))
    job |= {"generation": job["generation"] | {"samples": 10}, "scores": SCORES}
    table = scored(job, rows, arguments.output)
    has_all = np.all([table[name].is_valid().to_numpy() for name in SCORES], axis=0)
    rows, table = rows.filter(has_all), table.filter(has_all)
    wrong = ~rows["correct"].to_numpy()
    print(f"{sum(~wrong)} right and {sum(wrong)} wrong answers have every score.")

    values = {name: table[name].to_numpy() for name in SCORES} | {"p_error": np.zeros(len(wrong))}
    for fitted, held in StratifiedKFold(5, shuffle=True, random_state=0).split(wrong, wrong):
        rated = {"table": rows.take(fitted), "correct": "correct", "sampling": "feedback"}
        with_ratings = job | {"rated": rated, "scores": ["p_error", *SCORES]}
        values["p_error"][held] = scored(with_ratings, rows.take(held), arguments.output)["p_error"]

    draws = np.random.default_rng(0).integers(len(wrong), size=(RESAMPLES, len(wrong)))
    aurocs = {
        name: np.array([roc_auc_score(wrong[places], scores[places]) for places in draws])
        for name, scores in values.items()
    }
    print("| Score | AUROC | 95% interval | Its gain over `output_nll` |\n|---|---|---|---|")
    for name, resampled in aurocs.items():
        own, gain = (
            np.quantile(x, [0.025, 0.975]) for x in (resampled, resampled - aurocs["output_nll"])
        )
        print(
            f"| `{name}` | {roc_auc_score(wrong, values[name]):.3f} | {own[0]:.2f} to {own[1]:.2f} "
            f"| {gain[0]:+.2f} to {gain[1]:+.2f} |"
        )


if __name__ == "__main__":
    main()
