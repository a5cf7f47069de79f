import string
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import T5Tokenizer

from raybatch.errors import JobError
from raybatch.models.prompt import Prompt
from tests.tiny import BOS, EOS, UNK, tiny_tokenizer

TOKENIZER = tiny_tokenizer("<s> $A </s>")
TEMPLATES = ["{text}", "say: {text}", 'Is "{text}" true?', "{text} or {text}", "{a} %s {text} {}"]
quick = settings(derandomize=True, deadline=None, max_examples=60)
texts = st.text(string.ascii_letters + " .{}%", max_size=40)


def fill(template, text, window=128, seed=None, tokenizer=TOKENIZER):
    return Prompt(template, tokenizer, window).fill([text], seed)[0]


def unigram():
    """Built as T5's is: the special tokens are also the likeliest subwords."""
    special = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
    pieces = ["▁", "▁one", "▁two", *string.ascii_lowercase, *'</>"?']
    return T5Tokenizer(vocab=special + [(piece, -5.0) for piece in pieces], extra_ids=0)


@quick
@given(st.sampled_from(TEMPLATES), texts)
def test_ids_are_the_tokenizers_for_the_filled_prompt(template, text):
    row = fill(template, text)
    assert row.ids == TOKENIZER(template.replace("{text}", text))["input_ids"]
    assert not row.truncated


@pytest.mark.parametrize("text", ["a {text} b", "{}", "%s", "a </s> b", "<s><pad>", "<unk>"])
def test_placeholders_and_special_tokens_in_a_text_stay_text(text):
    first, *middle, last = fill("say: {text}", text).ids
    assert (first, last) == (BOS, EOS)
    assert TOKENIZER.decode(middle, skip_special_tokens=True) == f"say: {text}"


def test_a_special_token_that_is_also_a_subword_stays_text():
    tokenizer = unigram()
    ids = fill("{text}", "one</s> two", tokenizer=tokenizer).ids
    assert tokenizer.convert_ids_to_tokens(ids) == ["▁one", "<", "/", "s", ">", "▁two", "</s>"]


def test_a_special_token_in_the_prompt_is_special():
    assert fill("a</s>{text}", "b</s>").ids.count(EOS) == 2


@quick
@given(st.text(string.ascii_letters + " ", min_size=1, max_size=900), st.integers(8, 20))
def test_a_cut_at_the_end_is_the_tokenizers_own(text, window):
    row = fill("say: {text}", text, window)
    assert row.ids == TOKENIZER(f"say: {text}", truncation=True, max_length=window)["input_ids"]
    assert row.truncated == (len(TOKENIZER(f"say: {text}")["input_ids"]) > window)


def test_the_prompts_own_words_survive_a_cut():
    row = fill("Q:{text}/{text}?", "0123456789" * 9, window=16)
    assert (TOKENIZER.decode(row.ids), row.truncated) == ("<s>Q:01234/01234?</s>", True)


def test_a_cut_adds_no_space_where_the_prompt_has_none():
    tokenizer = unigram()
    row = fill('one "{text}"?', "ab two two two two two", window=10, tokenizer=tokenizer)
    assert tokenizer.decode(row.ids) == 'one "ab two two"?</s>'


def test_a_huge_row_is_tokenised_only_as_far_as_the_window_needs():
    prompt = Prompt("{text}", TOKENIZER, 32)
    with mock.patch.object(TOKENIZER, "_encode_plus", wraps=TOKENIZER._encode_plus) as encode:
        (row,) = prompt.fill(["word " * 1_000_000])
    assert (len(row.ids), row.truncated) == (32, True)
    assert 0 < sum(len(str(call)) for call in encode.call_args_list) < 10_000


def test_a_long_text_of_few_tokens_is_read_to_its_end():
    tokenizer = unigram()
    row = fill("{text}", "one" + " " * 50_000 + "two", window=8, tokenizer=tokenizer)
    assert (tokenizer.decode(row.ids), row.truncated) == ("one two</s>", False)


def test_permuting_moves_only_the_texts_subwords():
    template, text = "say: {text} now", "the rain in spain é"
    before = fill(template, text).ids
    after = fill(template, text, seed=0).ids
    assert TOKENIZER.decode(after[:5]) == "<s>say:"
    assert TOKENIZER.decode(after[-4:]) == " now</s>"
    assert sorted(after) == sorted(before)
    assert after != before
    assert UNK in after


def test_a_permutation_depends_on_the_seed_and_the_row_alone():
    prompt, text = Prompt("{text}", TOKENIZER, 128), string.ascii_uppercase
    assert prompt.fill(["other", text], 0)[1] == prompt.fill([text], 0)[0]
    assert prompt.fill([text], 1) != prompt.fill([text], 0)


@pytest.mark.parametrize(
    ("template", "message"), [("0123456789{text}", "no room"), ("say", "has no {text}")]
)
def test_a_prompt_with_no_place_for_the_text_is_refused(template, message):
    with pytest.raises(JobError, match=message):
        Prompt(template, TOKENIZER, 12)
