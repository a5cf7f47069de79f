"""News articles against others that end in 100 tokens of French, by their heads and by windows.

    python -m benchmarks.windows --data DIR [--model NAME] [--fit-rows 500] [--rows 100]

Each figure is the AUROC, then the share caught at 1% false alarms.
DIR holds cnn_dailymail and wmt14_fr.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
from transformers import AutoTokenizer

import raybatch

FRENCH_TOKENS = 100


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--fit-rows", type=int, default=500)
    parser.add_argument("--rows", type=int, default=100, help="Of each side.")
    parser.add_argument("--output", type=Path, help="Keeps the model's results for the next time.")
    options = parser.parse_args()
    logging.getLogger("raybatch").setLevel(logging.ERROR)
    articles = pq.read_table(options.data / "cnn_dailymail/train.parquet")["text"].unique()
    french = pq.read_table(options.data / "wmt14_fr/test.parquet")["text"].to_pylist()
    tokenizer, rows = AutoTokenizer.from_pretrained(options.model), options.rows

    def ending(number: int) -> str:
        text = " ".join(french[10 * number : 10 * number + 30])
        spans = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return text[: spans["offset_mapping"][FRENCH_TOKENS - 1][1]]

    spoilt = [f"{text} {ending(n)}" for n, text in enumerate(articles[rows : 2 * rows].to_pylist())]
    job = {
        "fit": {"table": articles[2 * rows :][: options.fit_rows]},
        "datasets": {
            "news": {"table": articles[:rows], "domain": "in"},
            "french_ending": {"table": spoilt, "domain": "out"},
        },
        "scores": ["ood", "md_enc"],
    }
    with tempfile.TemporaryDirectory() as scratch:
        for long_inputs in ("head", "windows"):
            model = {"name": options.model, "long_inputs": long_inputs}
            report = raybatch.run(job | {"model": model}, options.output or scratch)
            for found in report["detection"]:
                figures = f"{found['auroc']:.3f} / {found['tpr1']:.2f}"
                print(f"{long_inputs:8}{found['score']:8}{figures}", flush=True)


if __name__ == "__main__":
    main()
