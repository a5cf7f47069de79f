import json
import signal
import socket
import subprocess
import sys
import threading
from collections import Counter

import pytest

from raybatch import JobError
from raybatch.oov.characters import characters_of
from tests.oov.mock import KEY, asked_in, oov

LETTERS = "èéêëìíîïðñ"  # 00E8-00F1
OPENING = 2  # prompts: the check of the endpoint, and the control


@pytest.fixture
def probe(server, tmp_path):
    def run(*options, chars="00E8-00F1", url=server.url):
        file = tmp_path / "vocabulary.json"
        options = ("--endpoint", url, "--model", "m", "--chars", chars, "-o", file, *options)
        result = oov("probe", *options)
        return result, json.loads(file.read_bytes()) if file.exists() else None

    return run


def verdicts(found):
    return found["known"], found["oov"], found["unanswered"]


@pytest.mark.parametrize("route", [[], ["--chat"]], ids=["completions", "chat"])
def test_characters_missing_from_every_reply_are_lost(probe, server, route):
    result, found = probe(*route)
    assert result.exit_code == 0
    assert (found["format"], found["model"]) == (1, "m")
    assert verdicts(found) == ("èéêëìîïð", "íñ", "")
    assert "8 known, 2 lost, 0 unanswered" in result.stdout
    assert {"messages" in request for request in server.requests} == {bool(route)}
    assert "Warning" not in result.stderr
    assert KEY not in json.dumps(found) + result.output


def test_a_fumbled_character_is_asked_again_alone_and_then_in_a_word(probe, server):
    def fumbling(prompt):
        reply = server.repeat(prompt)
        reply = reply if reply == "é" else reply.replace("é", "")
        return reply if len(reply) > 2 else reply.replace("ë", "")

    server.model = fumbling
    assert probe()[1]["oov"] == "íñ"
    assert sum("è" in prompt for prompt in server.prompts) == 1
    assert probe("--ask-once", "--overwrite")[1]["oov"] == "éëíñ"


def test_the_size_prompt_examples_and_words_are_options(probe, server):
    options = ["--prompt", "Say {}: {text}\n>", "--example", "xy", "--word", "<{text}>"]
    probe("-k", 3, *options, chars="00EF-00F1")
    assert server.prompts[OPENING:] == [
        f"Say {{}}: xy\n> xy\n\nSay {{}}: {text}\n>" for text in ("ïðñ", "ñ", "<ñ>")
    ]


@pytest.mark.parametrize(
    ("point", "script"),
    [("00E9", "latin"), ("0436", "cyrillic"), ("AC01", "hangul"), ("9B31", "japanese")],
)
def test_the_built_in_examples_are_in_the_characters_script(probe, server, point, script):
    probe(chars=point)
    *examples, _ = server.prompts[OPENING].split("\n\n")
    assert len(examples) == 2
    assert set("".join(map(asked_in, examples))) <= set(characters_of(script))


FAULTS = {
    "429": (429, {"error": {"message": "Slow down"}}),
    "500": (500, "<html>Oops</html>"),
    "empty choices": (200, {"choices": []}),
    "null text": (200, {"choices": [{"text": None}]}),
    "broken JSON": (200, '{"choi'),
    "filtered": (200, {"choices": [{"text": "", "finish_reason": "content_filter"}]}),
    "thinking": (200, {"choices": [{"message": {"content": ""}, "finish_reason": "length"}]}),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_lasting_fault_is_retried_and_then_unanswered_never_lost(probe, server, fault):
    server.model = lambda prompt: fault if "ð" in prompt else server.repeat(prompt)
    result, found = probe("--retries", 2)
    assert result.exit_code == 0
    assert verdicts(found) == ("èéêëìîï", "íñ", "ð")
    assert "Unanswered: ð" in result.stderr
    assert Counter(map(asked_in, server.prompts))["ðñ"] == 3

    server.model, server.prompts = server.repeat, []
    assert verdicts(probe()[1]) == ("èéêëìîïð", "íñ", "")
    assert set(map(asked_in, server.prompts[OPENING:])) == {"ð"}


@pytest.mark.parametrize("fault", ["429", "500", "empty choices"])
def test_a_passing_fault_leaves_no_trace(probe, server, fault):
    def flaky(prompt):
        return FAULTS[fault] if server.prompts.count(prompt) <= 2 else server.repeat(prompt)

    server.model = flaky
    assert verdicts(probe("--ask-once")[1]) == ("èéêëìîïð", "íñ", "")


def test_a_server_that_answers_nothing_fails_the_probe(probe, server):
    server.model = lambda prompt: FAULTS["500"]
    result, found = probe("--retries", 0)
    assert (result.exit_code, verdicts(found)) == (1, ("", "", LETTERS))


def test_a_server_that_goes_down_stops_the_probe_with_its_findings_saved(probe, server):
    server.model = lambda p: server.repeat(p) if asked_in(p) == "가각" else FAULTS["500"]
    result, found = probe("--retries", 0, chars="korean")
    assert result.exit_code == 1
    assert "in a row unanswered" in result.stderr
    assert (found["known"], found["oov"], len(found["unanswered"])) == ("가각", "", 11170)
    assert len(server.requests) < 200


@pytest.mark.parametrize(
    "reply",
    ["{reply}\nRepeat: íñ", "{prompt} {reply}", "{reply}" + "." * 999 + "íñ"],
    ids=["stop", "echo", "max_tokens"],
)
def test_the_client_cuts_a_reply_if_the_server_ignores_a_setting(probe, server, reply):
    server.model = lambda prompt: reply.format(prompt=prompt, reply=server.repeat(prompt))
    assert verdicts(probe()[1]) == ("èéêëìîïð", "íñ", "")


def test_settings_are_added_to_requests_or_taken_out(probe, server):
    probe("--setting", "stop=null", "--setting", "seed=7", "--setting", "max_tokens=20.0")
    assert {("stop" in r, r["seed"], r["temperature"]) for r in server.requests} == {(False, 7, 0)}


def test_requests_run_side_by_side_up_to_the_limit(probe, server):
    three, under_way, most = threading.Barrier(3, timeout=20), [], []

    def waiting(prompt):
        under_way.append(prompt)
        most.append(len(under_way))
        if len(server.prompts) > OPENING:
            three.wait()
        under_way.remove(prompt)
        return asked_in(prompt)

    server.model = waiting
    assert len(probe("--concurrency", 3, chars="0410-0427")[1]["known"]) == 24
    assert max(most) == 3


def test_a_wrong_key_fails_at_once_and_is_not_shown(probe, server, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "sk-wrong")
    result, found = probe("--key-variable", "OTHER_KEY")
    assert (result.exit_code, found, len(server.requests)) == (2, None, 1)
    assert "401" in result.stderr
    assert "$OTHER_KEY" in result.stderr
    assert "sk-wrong" not in result.output


@pytest.mark.parametrize("key", ["sk-pasted", "hf_pasted"])
def test_a_key_given_in_place_of_its_variable_is_not_shown(probe, server, key):
    result, _ = probe("--key-variable", key)
    assert (result.exit_code, server.requests) == (2, [])
    assert key not in result.output


def test_a_preamble_is_quoted_before_any_character_is_asked_for(probe, server):
    def chatty(prompt):
        return "Sure, here is the copy:\nab" if len(server.prompts) <= OPENING else (401, {})

    server.model = chatty
    assert "replied 'Sure, here is the copy:'" in probe("--chat")[0].stderr


def test_an_answer_with_no_reply_is_quoted(probe, server):
    server.model = lambda prompt: (200, {"detail": "Still loading"})
    assert "Still loading" in probe("--retries", 0, chars="0061")[0].stderr


def test_a_wrong_url_fails_at_once_with_the_cause(probe, server):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # and never listens
        closed = f"127.0.0.1:{silent.getsockname()[1]}"
        causes = {
            f"http://{closed}/v1": "refused",
            server.url.removesuffix("/v1"): "404",
            closed: "must be a URL",
            "": "must be a URL",
            f"http://me:hunter2@{closed}/v1": "no password",
        }
        for url, cause in causes.items():
            result, found = probe(url=url)
            assert (result.exit_code, found) == (2, None)
            assert cause in result.stderr
            assert "hunter2" not in result.output
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((200, "<html>Sign in</html>"), "no JSON object"),
        ((400, {"error": "No stop"}), "No stop"),
        ((200, {"error": f"Unexpected endpoint for {KEY}"}), "Unexpected endpoint for ***"),
    ],
)
def test_a_web_page_or_a_refused_setting_fails_at_once(probe, server, answer, cause):
    server.model = lambda prompt: answer
    result, found = probe()
    assert (result.exit_code, found, len(server.requests)) == (2, None, 1)
    assert cause in result.stderr


def test_an_interrupted_probe_resumes(probe, server, tmp_path):
    stuck, released = threading.Event(), threading.Event()

    def sticking(prompt):
        if asked_in(prompt) == "ðñ":
            stuck.set()
            released.wait(60)
        return server.repeat(prompt)

    server.model = sticking
    arguments = ["--endpoint", server.url, "--model", "m", "--chars", "00E8-00F1"]
    arguments += ["--concurrency", "1", "-o", tmp_path / "vocabulary.json"]
    with subprocess.Popen([sys.executable, "-m", "raybatch", "oov", "probe", *arguments]) as child:
        assert stuck.wait(60)
        child.send_signal(signal.SIGTERM)
        assert child.wait(30) == 130
    released.set()
    server.model, server.prompts = server.repeat, []
    assert verdicts(probe()[1]) == ("èéêëìîïð", "íñ", "")
    asked = set(map(asked_in, server.prompts[OPENING:]))
    assert asked == {"ðñ", "ñ", "mañta", "slñva", "komñnata"}


def test_more_characters_extend_a_vocabulary_and_settled_ones_cost_nothing(probe, server):
    probe(chars="00F0-00F1")
    assert verdicts(probe(chars="00EC-00ED")[1]) == ("ìð", "íñ", "")
    server.requests.clear()
    assert probe(chars="00F1")[0].exit_code == 0
    assert not server.requests


def test_another_probes_file_is_left_alone_unless_asked(probe):
    _, first = probe()
    result, found = probe("-k", 3, chars="0061")
    assert (result.exit_code, found) == (2, first)
    assert verdicts(probe("-k", 3, "--overwrite", chars="0061")[1]) == ("a", "", "")


def test_characters_come_from_scripts_ranges_or_a_corpus(tmp_path):
    assert characters_of("0061-0063, U+00f1,0020,000A,D800") == "abcñ"
    mixed = set(characters_of("Hangul,cyrillic"))
    assert mixed > {"ж", "Ѣ", *map(chr, range(0xAC00, 0xD7A4))}
    assert not mixed & set("a1.日")
    (tmp_path / "a,b.csv").write_text("text,context\nel año,x\n,é\n")
    assert characters_of(str(tmp_path / "a,b.csv")) == "aeloñ"
    assert characters_of(str(tmp_path), ["text", "context"]) == "aeloxéñ"


@pytest.mark.parametrize("spec", ["hangol", "", "00FF-00C0", "0-110000", "0020", "absent.csv"])
def test_a_wrong_choice_of_characters_is_refused(spec):
    with pytest.raises(JobError, match=spec or "--chars"):
        characters_of(spec)
