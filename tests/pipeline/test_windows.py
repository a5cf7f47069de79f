"""`long_inputs: windows`, against scoring each window as a text of its own."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raybatch
from raybatch.models import prompt
from tests.jobs import assert_same, numbers, scores, sentences, write
from tests.tiny import tiny_tokenizer
from tests.tiny_pretrained import save_sentence_encoder

pytestmark = pytest.mark.slow

ROOM = 30  # the tiny tokenizer has a token for each capital, and adds two


def articles(count, seed):
    texts = (" ".join(sentences(1 + n % 5, f"{seed} {n}")) for n in range(count))
    return [text.upper().replace(" ", "_") for text in texts]


@pytest.fixture
def job(job, tmp_path):
    for name, count, seed in (("fit", 120, 1), ("dev", 39, 2), ("new", 20, 3)):
        write(tmp_path / f"{name}.parquet", articles(count, seed))
    name = save_sentence_encoder(tmp_path / "encoder")
    model = {"name": name, "max_input_tokens": ROOM + 2, "long_inputs": "windows"}
    return job | {"model": model, "scores": ["ood", "md_enc"]}


def windows_of(text):
    gaps = -(-len(text) // ROOM) - 1
    return [text[n * (len(text) - ROOM) // max(gaps, 1) :][:ROOM] for n in range(gaps + 1)]


def test_a_row_has_the_columns_of_its_most_unfamiliar_window(job):
    raybatch.run(job)
    found, detector = scores(job["output"]), raybatch.Detector.load(Path(job["output"], "detector"))
    assert not any(found["truncated"].to_pylist())
    assert_same(detector.score(articles(20, 3)), found.drop_columns("group"))
    for row, text in zip(found.to_pylist(), articles(20, 3), strict=True):
        windows = detector.score(windows_of(text)).to_pylist()
        highest = max(windows, key=lambda window: window["ood"])
        for column in ("ood", "ood_order", "ood_topic"):
            assert row[column] == pytest.approx(highest[column], abs=1e-3)
        assert row["md_enc"] == pytest.approx(max(w["md_enc"] for w in windows), rel=1e-3)


def test_junk_past_the_head_is_seen_only_by_windows_and_heads_are_not_computed_again(
    job, tmp_path, model_calls
):
    heads = [text[:ROOM] for text in articles(50, 4) if len(text) > ROOM]
    junk = [f"{head}{number * 2}" for head, number in zip(heads, numbers(50, 0), strict=False)]
    job["datasets"]["junk"] = write(tmp_path / "junk.parquet", junk)
    by_head = raybatch.run(job | {"model": job["model"] | {"long_inputs": "head"}})["datasets"]
    model_calls.clear()
    by_window = raybatch.run(job)["datasets"]
    assert set().union(*(passes for passes, _ in model_calls)) == {"windows"}
    assert by_head["junk"]["flagged_share"] < 0.4 and by_window["junk"]["flagged_share"] > 0.9
    assert by_window["new"]["flagged_share"] < 0.4


def test_shards_change_nothing_and_a_detector_keeps_its_setting(job, tmp_path):
    job["datasets"]["mixed"] = {"permute": "new"}
    raybatch.run(job)
    raybatch.run(job | {"shard_rows": 1000}, tmp_path / "other")
    for dataset in job["datasets"]:
        assert_same(scores(tmp_path / "other", dataset), scores(job["output"], dataset), 1e-3)
    later = {"detector": f"{job['output']}/detector", "datasets": job["datasets"]}
    with pytest.raises(raybatch.JobError, match="long_inputs"):
        raybatch.run(later | {"model": {"long_inputs": "head"}}, tmp_path / "later")


def test_a_row_past_the_most_windows_is_marked_as_cut(job, tmp_path, monkeypatch):
    monkeypatch.setattr(prompt, "MOST_WINDOWS", 2)
    raybatch.run(job)
    expected = [len(text) > 2 * ROOM for text in articles(20, 3)]
    assert scores(job["output"])["truncated"].to_pylist() == expected


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text("abcdefg", min_size=1, max_size=90), st.integers(6, 20))
def test_the_windows_are_full_prompted_and_leave_no_token_out(text, window):
    tokenizer = tiny_tokenizer("$A")
    template = prompt.Prompt("x{text}yz", tokenizer, window)
    later, covered = template.later_windows(text, None)
    inputs = [
        tokenizer.decode(ids).replace(" ", "") for ids in (template.fill([text])[0].ids, *later)
    ]
    assert covered and all(len(ids) == window for ids in later)
    assert all(own.startswith("x") and own.endswith("yz") for own in inputs)
    starts = np.linspace(0, len(text) - len(inputs[0]) + 3, len(inputs)) + 1e-9
    assert [own[1:-2] for own in inputs] == [text[int(n) :][: window - 3] for n in starts]
    assert all(np.diff(starts.astype(int)) <= window - 3)
