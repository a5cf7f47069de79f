"""Long rows and chats, against scoring each window and each message as a text of its own."""

import json
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import raybatch
from raybatch.cli import main
from raybatch.corpus.messages import conversation
from raybatch.models import prompt, windows
from raybatch.models.inputs import Frame, Reader
from raybatch.pipeline.conversations import CONVERSATION, shared_openings, with_conversations
from raybatch.store.keys import keyed
from tests.jobs import assert_same, numbers, scores, sentences, write
from tests.tiny import save_tiny, tiny_tokenizer
from tests.tiny_pretrained import save_classifier, save_sentence_encoder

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
    model = {"name": name, "max_input_tokens": ROOM + 2}
    return job | {"model": model, "scores": ["ood", "md_enc"]}


def windows_of(text):
    gaps = -(-len(text) // ROOM) - 1
    return [text[n * (len(text) - ROOM) // max(gaps, 1) :][:ROOM] for n in range(gaps + 1)]


def chat(*texts):
    turns = (
        [{"role": "user", "content": t}, {"role": "assistant", "content": "so"}] for t in texts
    )
    return [message for turn in turns for message in turn][:-1]


def chats(count, seed):
    """They all start alike and end alike."""
    texts = iter(sentences(2 * count, seed))
    return [chat("hi", next(texts), next(texts), "ok") for _ in range(count)]


def test_a_row_has_the_columns_of_its_most_unfamiliar_window(job):
    raybatch.run(job)
    found, detector = scores(job["output"]), raybatch.Detector.load(Path(job["output"], "detector"))
    assert not any(found["truncated"].to_pylist())
    assert_same(detector.score(articles(20, 3)), found.drop_columns("group"))
    for row, text in zip(found.to_pylist(), articles(20, 3), strict=True):
        alone = detector.score(windows_of(text)).to_pylist()
        highest = max(alone, key=lambda window: window["ood"])
        for column in ("ood", "ood_order", "ood_topic"):
            assert row[column] == pytest.approx(highest[column], abs=1e-3)
        assert row["md_enc"] == pytest.approx(max(w["md_enc"] for w in alone), rel=1e-3)


def test_junk_past_the_head_is_seen_only_by_windows_and_heads_are_not_computed_again(
    job, tmp_path, model_calls
):
    heads = [text[:ROOM] for text in articles(50, 4) if len(text) > ROOM]
    junk = [f"{head}{number * 2}" for head, number in zip(heads, numbers(50, 0), strict=False)]
    job["datasets"]["junk"] = write(tmp_path / "junk.parquet", junk)
    by_head = raybatch.run(job | {"model": job["model"] | {"long_inputs": "head"}})["datasets"]
    model_calls.clear()
    by_window = raybatch.run(job)["datasets"]
    assert set().union(*(passes for passes, _ in model_calls)) == {
        "profile_windows",
        "encoder_windows",
    }
    assert by_head["junk"]["flagged_share"] < 0.4 and by_window["junk"]["flagged_share"] > 0.9
    assert by_window["new"]["flagged_share"] < 0.4


def test_shards_change_nothing_and_a_detector_keeps_its_setting(job, tmp_path, monkeypatch):
    job["datasets"]["mixed"] = {"permute": "new"}
    raybatch.run(job)
    monkeypatch.setattr("raybatch.engine.windows.CHARACTERS_AT_A_TIME", 2000)
    raybatch.run(job | {"shard_rows": 1000}, tmp_path / "other")
    for dataset in job["datasets"]:
        assert_same(scores(tmp_path / "other", dataset), scores(job["output"], dataset), 1e-3)
    later = {"detector": f"{job['output']}/detector", "datasets": job["datasets"]}
    with pytest.raises(raybatch.JobError, match="long_inputs"):
        raybatch.run(later | {"model": {"long_inputs": "head"}}, tmp_path / "later")


def test_a_row_past_the_most_windows_is_marked_as_cut(job, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "MOST_WINDOWS", 2)
    raybatch.run(job)
    expected = [len(text) > 2 * ROOM for text in articles(20, 3)]
    assert scores(job["output"])["truncated"].to_pylist() == expected


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text("abcdefg", min_size=1, max_size=90), st.integers(6, 20))
def test_the_windows_are_full_prompted_and_leave_no_token_out(text, window):
    tokenizer = tiny_tokenizer("$A")
    template = prompt.Prompt("x{text}yz", tokenizer, window)
    divided, is_cut = template.windows(text, None)
    inputs = [tokenizer.decode(each.content).replace(" ", "") for each in divided]
    assert divided[0].content == template.fill([text])[0].ids
    assert not is_cut and all(len(each.content) == window for each in divided[1:])
    assert [text[each.start : each.stop] for each in divided] == [each[1:-2] for each in inputs]
    assert all(own.startswith("x") and own.endswith("yz") for own in inputs)
    starts = np.linspace(0, len(text) - len(inputs[0]) + 3, len(inputs)) + 1e-9
    assert [own[1:-2] for own in inputs] == [text[int(n) :][: window - 3] for n in starts]
    assert all(np.diff(starts.astype(int)) <= window - 3)


def test_each_side_of_a_pair_is_divided_beside_the_head_of_the_other():
    tokenizer = tiny_tokenizer()
    reader = Reader(
        tokenizer, 8 + Frame.of(tokenizer, 2).size, *(Frame.of(tokenizer, n) for n in (1, 2))
    )
    divided, is_cut = reader.windows("ABCDEFGH", "IJKLMNOPQRST", None)
    texts = [tokenizer.decode(each.content.ids, skip_special_tokens=True) for each in divided]
    expected = ["ABCDIJKL", "EFGHIJKL", "ABCDMNOP", "ABCDQRST"]
    assert [text.replace(" ", "") for text in texts] == expected and not is_cut


def test_short_rows_have_no_pass_of_windows_and_are_not_computed_again(job, model_calls):
    job["model"] = job["model"]["name"]
    job["datasets"] = {"new": {"table": [chat(text) for text in sentences(9, 3)]}}
    job |= {"fit": {"table": sentences(40, 1)}, "calibration": {"table": sentences(19, 2)}}
    raybatch.run(job | {"model": {"name": job["model"], "long_inputs": "head"}})
    model_calls.clear()
    raybatch.run(job)
    assert not model_calls
    job["datasets"]["more"] = {"table": sentences(9, 4)}
    raybatch.run(job)
    assert set().union(*(passes for passes, _ in model_calls)) == {"profile", "encoder"}


@pytest.mark.parametrize("kind", ["classifier", "both", "sentence_encoder", "meta_density"])
def test_other_models_read_a_long_row_to_its_end(job, tmp_path, kind):
    model = job.pop("model")
    if kind == "classifier":
        name = save_classifier(tmp_path / "classifier")
        job |= {"classifier": model | {"name": name}, "scores": ["ood"]}
    elif kind == "both":  # they cut a row in other places
        job |= {"model": model, "sentence_encoder": model | {"max_input_tokens": 21}}
        job["scores"] = ["ood"]
    else:
        job |= {"sentence_encoder": model, "scores": [kind]}
        if kind == "sentence_encoder":
            del job["scores"]
    del job["generation"]
    detector = raybatch.Detector.fit(job.pop("fit")["path"], **job | {"datasets": {}})
    head, ending = articles(5, 4)[4][: 3 * ROOM], (numbers(1, 0)[0] * 2)[:ROOM]
    junk, usual, alone = detector.score([head + ending, head, ending]).to_pylist()
    column = {"both": "ood_meaning", "meta_density": "meta_density"}.get(kind, "ood")
    assert junk["flagged"] and junk[column] > usual[column]
    if kind != "both":
        assert junk[column] == pytest.approx(alone[column], abs=1e-2)


def test_a_chat_that_turns_to_a_new_topic_and_ends_with_ok_is_flagged_and_shown(job):
    topics = numbers(12, 0)
    turned = [
        chat("hi", text, topic, "ok") for text, topic in zip(sentences(12, 4), topics, strict=True)
    ]
    job |= {"model": job["model"]["name"], "fit": {"table": chats(200, 1)}, "scores": ["ood"]}
    going_on = [chat("hi", topics[0], *sentences(turns, 5)) for turns in range(1, 6)]
    tables = {"usual": chats(40, 2), "turned": turned, "going_on": going_on}
    job["datasets"] = {name: {"table": table} for name, table in tables.items()}
    del job["calibration"]
    report = raybatch.run(job)
    datasets = report["datasets"]
    assert datasets["turned"]["flagged_share"] == 1 and datasets["usual"]["flagged_share"] < 0.3
    assert {row["text"] for row in report["examples"]["turned"]} <= set(topics)
    assert report["drift"]["going_on"]["distinct"] == {"texts": 1, "flagged": 1, "copies": 5}
    listed = Path(job["output"]).with_name("rows.jsonl")
    CliRunner().invoke(main, ["rows", job["output"], "--dataset", "turned", "-o", str(listed)])
    rows = [json.loads(line) for line in listed.read_text().splitlines()]
    assert {(row["text"], row["passage"]) for row in rows} == {("ok", topic) for topic in topics}
    assert {row["reason"] for row in rows} == {"mostly digits or symbols"}

    detector = raybatch.Detector.load(Path(job["output"], "detector"))
    alone = detector.score(topics)["ood"]
    np.testing.assert_allclose(scores(job["output"], "turned")["ood"], alone, rtol=1e-3)


def test_beside_a_chat_model_a_sentence_encoder_reads_each_message(job, tmp_path):
    models = {"model": save_tiny(tmp_path / "llama", "llama"), "sentence_encoder": job["model"]}
    detector = raybatch.Detector.fit(chats(60, 1), flag={"rate": 0.1}, **models)
    [topic] = numbers(1, 0)
    whole, alone = detector.score([chat("hi", topic, "ok"), chat(topic)]).to_pylist()
    assert whole["flagged"]
    assert whole["ood_meaning"] == pytest.approx(alone["ood_meaning"], abs=1e-2)


def test_a_released_detector_with_windows_reads_no_earlier_message(job, tmp_path):
    detector = raybatch.Detector.fit(job["fit"]["path"], model=job["model"], flag={"rate": 0.1})
    detector.save(tmp_path / "saved")
    index = json.loads((path := tmp_path / "saved/detector.json").read_text())
    path.write_text(
        json.dumps({k: v for k, v in index.items() if k not in ("whole_rows", "checksum")})
    )
    text = articles(5, 4)[4]
    released = raybatch.Detector.load(tmp_path / "saved").score([chat("#123/456", text)])
    assert released["ood"][0].as_py() == pytest.approx(detector.score([text])["ood"][0].as_py())


def test_a_released_detector_reads_only_the_head_of_the_last_message():
    folder = Path(__file__).parents[1] / "fixtures/format1"
    detector = raybatch.Detector.load(folder / "out/detector", model=folder / "model")
    head = "the parcel is late " * 40
    texts = [chat("ok"), chat("#123/456", "ok"), chat(head), chat(head + "#123/456" * 30)]
    values = detector.score(texts)
    assert values["truncated"].to_pylist() == [False, False, True, True]
    np.testing.assert_allclose(*np.reshape(values["ood"], (2, 2)).T, atol=1e-4)


def test_a_long_row_is_shown_by_the_passage_that_was_unfamiliar(job, tiny_members):
    ending = "#123/456 " * 9
    long_rows = [" ".join(sentences(45, seed)) for seed in range(61)]
    job |= {"fit": {"table": long_rows[:40]}, "calibration": {"table": long_rows[40:60]}}
    job |= {"model": {"name": tiny_members[0], "max_input_tokens": 300}, "scores": ["ood"]}
    job["datasets"] = {"new": {"table": [long_rows[60] + ending]}}
    [example] = raybatch.run(job)["examples"]["new"]
    assert example["text"].startswith("…") and example["text"].endswith(ending)


@pytest.mark.parametrize("opening", [[], ["hi"], ["an example", "another example"]])
def test_the_turns_of_a_conversation_are_held_out_together(opening):
    draw, texts = random.Random(0), iter(sentences(200, 1))
    said = [[next(texts) for _ in range(draw.randint(1, 4))] + ["ok"] for _ in range(30)]
    turns = [(n, opening + of_chat[:k]) for n, of_chat in enumerate(said) for k in range(1, 6)]
    last, messages = zip(*(conversation(chat(*texts)) for _, texts in turns), strict=True)
    rows = keyed(pa.record_batch({"text": last, "messages": messages}))
    numbers = with_conversations(rows, shared_openings([rows]))[CONVERSATION].to_pylist()
    assert len(set(numbers)) == len({*zip(numbers, (n for n, _ in turns), strict=True)}) == 30
