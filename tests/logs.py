"""Model-written logs, in which an answer is more often wrong the less likely its tokens are."""

import json
from pathlib import Path

import numpy as np

from tests.jobs import sentences

LOGGED = {"output": "answer", "logprobs": "logprobs"}


def logged_rows(count, seed, doubt=0.0):
    draw, rows = np.random.default_rng(seed), []
    for number, (text, answer) in enumerate(
        zip(sentences(count, seed), sentences(count, 100 + seed), strict=True)
    ):
        level = draw.normal(doubt, 0.7)
        stars = int(np.clip(round(3.7 - 2 * level + draw.normal(0, 0.7)), 1, 5))
        logprobs = -np.exp(level - 1 + draw.normal(0, 0.3, len(answer.split())))
        row = {"id": number, "text": text, "answer": answer, "logprobs": logprobs.round(4).tolist()}
        rows.append(row | {"stars": stars, "correct": stars >= 4})
    return rows


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
