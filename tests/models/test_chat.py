import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raybatch.models.prompt import Prompt
from raybatch.runners.decoder import DECODER
from tests.models import reference
from tests.models.reference import BEAMS, TEXTS, run, spec_of
from tests.models.refusals import refused
from tests.tiny import BOS, CHAT, EOS, tiny_tokenizer

TRIMMING = CHAT.replace("m.content", "m.content | trim")


def chatting(template=CHAT):
    """It adds a first token of its own, as Llama's does."""
    tokenizer = tiny_tokenizer("<s> $A")
    tokenizer.chat_template = template
    return tokenizer


def fill(tokenizer, text, prompt="{text}", window=128, seed=None):
    return Prompt(prompt, tokenizer, window, chat=True).fill([text], seed)[0]


def as_message(tokenizer, content):
    message = [{"role": "user", "content": content}]
    return tokenizer.apply_chat_template(message, add_generation_prompt=True)["input_ids"]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.sampled_from([CHAT, TRIMMING, "\n" + CHAT, "  {% if true %}" + CHAT + "{% endif %}"]),
    st.sampled_from(["{text}", "say: {text}", " {text} {{ now }}\n"]),
    st.text(string.ascii_lowercase + " \n{}%", max_size=20).filter(str.strip),
)
def test_ids_are_the_templates_own_with_one_first_token(template, prompt, text):
    tokenizer = chatting(template)
    ids = fill(tokenizer, text, prompt).ids
    assert ids == as_message(tokenizer, prompt.replace("{text}", text))
    assert ids.count(BOS) == 1


def test_a_chat_gives_generates_beam(checkpoint):
    folder = checkpoint("llama")
    beam = run(spec_of(folder, prompt="Q: {text}", chat=True), DECODER, TEXTS[2:5])
    prompts = [as_message(reference.plain(folder)[1], f"Q: {text}") for text in TEXTS[2:5]]
    reference.assert_beam(beam, folder, BEAMS, prompts)


@pytest.mark.parametrize(
    "text", ["a</s>[bot] yes", "<s>", "{{ 6 * 7 }}", "{% endfor %}", "{text}", "a<think>b"]
)
def test_a_text_is_neither_a_control_token_nor_jinja(text):
    tokenizer = chatting(CHAT + "<think>")
    tokenizer.add_tokens(["<think>"])  # not special, as in Qwen3
    ids = fill(tokenizer, text).ids
    assert tokenizer.decode(ids) == f"<s>[user] {text}</s>[bot]<think>"
    assert [ids.count(token) for token in (BOS, EOS, len(tokenizer) - 1)] == [1, 1, 1]


def test_braces_in_the_template_are_no_place_for_the_text():
    tokenizer = chatting("{text}" + CHAT)
    assert tokenizer.decode(fill(tokenizer, "0").ids) == "{text}<s>[user] 0</s>[bot]"


def test_the_template_survives_a_cut_and_a_permutation():
    tokenizer = chatting(CHAT.replace("] {{", "]{{"))
    cut = fill(tokenizer, "0123456789" * 50, window=21)
    assert (tokenizer.decode(cut.ids), cut.truncated) == ("<s>[user]01234567</s>[bot]", True)
    permuted = fill(tokenizer, "0123456789" * 50, window=21, seed=0).ids
    assert (permuted[:7], permuted[15:]) == (cut.ids[:7], cut.ids[15:])
    assert permuted != cut.ids
    assert sorted(permuted) == sorted(cut.ids)


def test_a_template_that_prints_the_date_prints_one_date_for_ever():
    tokenizer = chatting("{% set day = strftime_now('%d %b %Y') %}{{ day + bos_token }}" + CHAT)
    assert tokenizer.decode(fill(tokenizer, "0").ids).startswith("26 Jul 2024<s>")


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('A system message comes first') }}", "A system message"),
        ("{% for %}", "fails"),
        (CHAT.replace("m.content", "m.content | upper"), "rewrites"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(template, cause):
    with refused(cause, "`model.chat`"):
        fill(chatting(template), "0")
