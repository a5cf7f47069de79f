import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, GenerationMixin, GPT2Config

from raybatch import JobError
from raybatch.models.spec import Weights
from raybatch.oov.local_model import LocalModel
from tests.oov.mock import oov
from tests.tiny import EOS, TOKENS, WINDOW, tiny_tokenizer

PROMPTS = ["a", "the parcel is late", "año", "aío", "send a new lid, please"]


@pytest.fixture(scope="module")
def decoder_only(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    shape = {"n_embd": 24, "n_layer": 1, "n_head": 3, "n_positions": WINDOW}
    tokens = {"vocab_size": len(TOKENS), "eos_token_id": EOS, "bos_token_id": EOS}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(GPT2Config(**shape, **tokens, initializer_range=0.5))
    model.generation_config.repetition_penalty = 9.0
    model.save_pretrained(folder)
    tokenizer = tiny_tokenizer("$A")
    tokenizer.chat_template = "<s>{{ messages[0].content }} Reply:"
    tokenizer.save_pretrained(folder)
    return str(folder)


def replies(model, prompts, **options):
    found = [[] for _ in prompts]
    for index, reply in model.ask(prompts, max_tokens=8, **options):
        found[index].append(reply)
    return found


def alone(model, text, *, continues):
    tokenizer = tiny_tokenizer("$A" if continues else "$A </s>")
    ids = torch.tensor([tokenizer.encode(text)])
    output = model.generate(ids, max_new_tokens=8, repetition_penalty=1.0)[0]
    reply = tokenizer.decode(output[ids.shape[1] * continues :], skip_special_tokens=True)
    return reply.split("\n")[0]


def test_a_batch_of_seq2seq_replies_equals_generate_on_each_prompt(tiny_members):
    plain = AutoModelForSeq2SeqLM.from_pretrained(tiny_members[0])
    expected = [[alone(plain, prompt, continues=False)] * 2 for prompt in PROMPTS]
    assert replies(LocalModel(Weights(tiny_members[0])), PROMPTS, samples=2) == expected
    assert len({reply for reply, _ in expected}) > 2


@pytest.mark.parametrize("form", ["{}", "<s>{} Reply:"], ids=["plain", "chat"])
def test_a_decoder_only_model_continues_each_prompt_without_its_penalties(decoder_only, form):
    plain = AutoModelForCausalLM.from_pretrained(decoder_only)
    expected = [alone(plain, form.format(prompt), continues=True) for prompt in PROMPTS]
    found = replies(LocalModel(Weights(decoder_only), chat=form != "{}"), PROMPTS)
    assert [reply.lstrip() for (reply,) in found] == [reply.lstrip() for reply in expected]


def test_samples_differ_and_follow_the_seed(decoder_only):
    first, again, other = (
        replies(LocalModel(Weights(decoder_only), seed=seed), ["a"], temperature=1, samples=4)[0]
        for seed in (0, 0, 9)
    )
    assert first == again != other
    assert len(set(first)) == 4


def test_a_prompt_that_leaves_no_room_for_a_reply_is_unanswered(decoder_only):
    prompts = ["x" * (WINDOW - 8), "x" * (WINDOW - 7), "x" * 10**6]
    found = replies(LocalModel(Weights(decoder_only)), prompts)
    assert [reply is None for (reply,) in found] == [False, True, True]


def test_chat_needs_a_template(tiny_members):
    with pytest.raises(JobError, match="Leave out --chat"):
        LocalModel(Weights(tiny_members[0]), chat=True)


def test_generation_ends_with_the_first_line(decoder_only):
    model, script = LocalModel(Weights(decoder_only)), iter("ok\nmore text")

    def write(module, inputs, logits):
        logits[..., TOKENS.index(next(script))] = 1e9

    model._model.lm_head.register_forward_hook(write)
    assert replies(model, ["a"]) == [["ok"]]
    assert "".join(script) == "more text"


def test_a_local_probe_finds_what_the_tokenizer_loses(tiny_members, tmp_path, monkeypatch):
    def copy_the_prompt(model, input_ids, **settings):
        return input_ids.where(input_ids != TOKENS.index("\n"), TOKENS.index(" "))

    monkeypatch.setattr(GenerationMixin, "generate", copy_the_prompt)
    file = tmp_path / "v.json"
    result = oov("probe", "--model", tiny_members[0], "--chars", "0071-007A,00ED,00F1", "-o", file)
    found = json.loads(file.read_bytes())
    assert (result.exit_code, found["known"], found["oov"]) == (0, "qrstuvwxyz", "íñ")
