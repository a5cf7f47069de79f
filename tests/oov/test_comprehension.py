import json
import re
from unittest.mock import Mock

import pytest

from raybatch.oov import Vocabulary
from raybatch.oov.comprehension import is_correct
from tests.oov.mock import oov

# The model answers with the passage's last word, less the characters that it loses.
ROWS = [
    ("dijo niño", ["niño"]),  # wrong, and right once patched
    ("dijo río", ["el día"]),  # wrong either way
    ("dijo {question} pan", ["pan"]),
    ("el año del mar", ["mar"]),
    ("dijo sol", ["sol", "astro"]),
    ("dijo luz", ["sal"]),  # wrong either way
    ("dijo nada", []),
]


def reader(prompt):
    passage = prompt.splitlines()[-3]
    return re.sub("[íñ]", "", passage.split()[-1])


@pytest.fixture
def evaluate(server, tmp_path):
    server.model = reader
    Vocabulary(known="îó", oov="íñ").save(tmp_path / "v.json")
    rows = [{"text": "Cual?", "context": context, "answers": answers} for context, answers in ROWS]
    (tmp_path / "qa.json").write_text(json.dumps(rows))

    def run(*options):
        output = tmp_path / "gains.json"
        options = ("--vocabulary", tmp_path / "v.json", "-o", output, *options)
        result = oov(
            "eval", tmp_path / "qa.json", "--model", "m", "--endpoint", server.url, *options
        )
        return result, json.loads(output.read_bytes()) if output.exists() else None

    return run


@pytest.mark.parametrize(
    ("reply", "answers", "correct"),
    [
        (" the cat", ["cat"], False),
        (" a cat sat", ["cat"], True),
        ("my cat", ["cat"], True),
        ("the cat", ["cat", "puss"], True),
        ("Cat", ["cat"], False),
    ],
)
def test_an_answer_must_lie_within_twice_the_longest_gold_answer(reply, answers, correct):
    assert is_correct(reply, answers) == correct


def test_accuracy_and_prediction_are_as_worked_out_on_paper(evaluate, server):
    result, found = evaluate()
    assert found["accuracy"] == {
        "all": {"questions": 6, "scored": 6, "plain": 3 / 6, "patched": 4 / 6},
        "lost": {"questions": 2, "scored": 2, "plain": 0, "patched": 1 / 2},
        "others": {"questions": 4, "scored": 4, "plain": 3 / 4, "patched": 3 / 4},
    }
    # Of the 9 pairs of a wrong and a right answer, a lost answer orders 6 and ties 3. By oov_rate
    # the two shortest prompts with a loss win 6, and the wrong one with none ties 2.
    assert found["prediction"] == pytest.approx(
        {"precision": 1, "recall": 2 / 3, "auroc_lost_answer": 7.5 / 9, "auroc_oov_rate": 7 / 9}
    )
    assert (found["skipped_rows"], found["replies"][0]["patched"]) == (1, ["niño"] * 5)
    assert re.search(r"lost character +2 +2 +0\.0% +50\.0%", result.stdout)
    assert any("Passage: dijo {question} pan\n" in prompt for prompt in server.prompts)


def test_the_papers_settings_are_sent_and_an_unchanged_prompt_is_asked_once_a_run(evaluate, server):
    evaluate()
    assert {(r["temperature"], r["top_p"]) for r in server.requests} == {(0.2, 1)}
    assert len(server.requests) == 1 + 5 * (6 + 3)


def test_a_sample_of_the_others_stands_for_them_all(evaluate, server):
    server.model = lambda prompt: reader(prompt).replace("luz", "sal")  # so all four are right
    accuracy = evaluate("--others", 1, "--runs", 1)[1]["accuracy"]
    assert accuracy["all"] == pytest.approx(
        {"questions": 6, "scored": 3, "plain": 4 / 6, "patched": 5 / 6}
    )
    assert evaluate("--others", 0)[1]["accuracy"]["all"]["plain"] is None


def test_a_question_with_no_reply_is_counted_and_not_called_wrong(evaluate, server):
    server.model = lambda prompt: (200, {"choices": []}) if "luz" in prompt else reader(prompt)
    result, found = evaluate("--runs", 1, "--retries", 0)
    assert found["accuracy"]["others"] == {"questions": 4, "scored": 3, "plain": 1, "patched": 1}
    assert "could not be had" in result.stderr


def test_the_prompt_is_english_native_or_the_users_own(evaluate, server):
    for options, start in [
        ([], "In this task"),
        (["--language", "es"], "Se te dan"),
        (["--prompt", "{question}\n{context}\n>"], "Cual?\n"),
    ]:
        evaluate("--runs", 1, *options)
        assert server.prompts[-1].startswith(start)
    assert evaluate("--language", "xx")[0].exit_code == 2
    assert evaluate("--prompt", "{context}")[0].exit_code == 2


def test_unprobed_characters_of_the_passages_are_warned_of(evaluate, tmp_path):
    Vocabulary(known="".join(map(chr, range(33, 127))), oov="í").save(tmp_path / "v.json")
    warning = evaluate("--runs", 1)[0].stderr
    assert "such as ñ," in warning
    assert "--text text --text context" in warning


@pytest.mark.parametrize("name", ["v.json", "qa.json", "qa.json/gains.json"])
def test_an_output_that_is_an_input_or_unwritable_is_refused_first(
    evaluate, server, tmp_path, name
):
    assert (evaluate("-o", tmp_path / name)[0].exit_code, server.requests) == (2, [])


def test_the_replies_are_kept_if_the_server_goes_down(evaluate, server, monkeypatch):
    monkeypatch.setattr("raybatch.oov.endpoint.MOST_FAILURES_IN_A_ROW", 2)
    server.model = lambda prompt: reader(prompt) if len(server.prompts) <= 3 else (500, {})
    result, found = evaluate("--runs", 1, "--retries", 0, "--concurrency", 1)
    assert result.exit_code == 1
    assert "in a row unanswered" in found["stopped"]
    assert found["accuracy"]["all"]["scored"] == 1
    assert (found["replies"][0]["patched"], found["replies"][5]["plain"]) == (["niño"], [None])


def test_an_interrupted_evaluation_does_not_promise_to_resume(evaluate, monkeypatch):
    monkeypatch.setattr("raybatch.oov.evaluation.evaluate", Mock(side_effect=KeyboardInterrupt))
    result, _ = evaluate()
    assert result.exit_code == 130
    assert "starts again" in result.stderr
