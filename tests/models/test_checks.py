import json

import pytest
from safetensors.torch import load_file, save_file

from raybatch.engine.engine import Engine
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.runners.profile import PROFILE
from raybatch.runners.samples import SAMPLES
from tests.models.reference import PASSES, check, spec_of
from tests.models.refusals import edit, refused


def test_the_check_needs_no_weights_but_loading_does(copy_of, tmp_path):
    spec = spec_of(copy_of(), dropout_members=2)
    (tmp_path / "model.safetensors").unlink()
    check(spec, set(PASSES))
    with refused("weights", tmp_path):
        Engine(spec).load({ENCODER})


@pytest.mark.parametrize("family", ["t5", "bart", "mbart", "marian", "pegasus", "m2m_100"])
def test_a_checkpoint_without_a_tokenizer_is_refused(copy_of, tmp_path, family):
    copy_of(family)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with refused("tokenizer"):
        check(spec_of(str(tmp_path)), {ENCODER})


@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_a_faulty_weight_is_refused_by_name(copy_of, tmp_path, fault):
    name, spec = "decoder.final_layer_norm.weight", spec_of(copy_of())
    weights = load_file(tmp_path / "model.safetensors")
    weight = weights.pop(name)
    save_file(weights | ({} if fault == "missing" else {name: weight[:3]}), tmp_path / "new")
    (tmp_path / "new").replace(tmp_path / "model.safetensors")
    with refused(tmp_path, name):
        Engine(spec).load({DECODER})


def test_members_with_another_vocabulary_are_refused_by_name(checkpoint, copy_of, tmp_path):
    swapped = copy_of()
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["A"], vocabulary["B"] = vocabulary["B"], vocabulary["A"]
    edit(tmp_path / "tokenizer.json", model=tokenizer["model"])
    for odd in (swapped, checkpoint(vocab_size=200)):
        with refused(odd, "different vocabularies"):
            check(spec_of(checkpoint(), members=[checkpoint(), odd]), {ENSEMBLE})


@pytest.mark.parametrize("members", [0, 1])
def test_an_ensemble_needs_two_members(checkpoint, members):
    with refused("at least 2 members"):
        check(spec_of(checkpoint(), members=[checkpoint()] * members), {ENSEMBLE})


@pytest.mark.parametrize("one_pass", [ENSEMBLE, SAMPLES])
@pytest.mark.parametrize(("family", "rate"), [("t5", "dropout_rate"), ("bart", "dropout")])
def test_a_dropout_rate_of_zero_is_refused(checkpoint, family, rate, one_pass):
    spec = spec_of(checkpoint(family, **{rate: 0.0}), dropout_members=2)
    check(spec, {DECODER})
    with refused("dropout rate of 0"):
        Engine(spec).load({one_pass})


@pytest.mark.parametrize(
    ("generation", "words"),
    [
        ({"repetiton_penalty": 2}, ["`repetiton_penalty`", "`repetition_penalty`"]),
        ({"do_sample": True}, ["`do_sample` is not supported"]),
        ({"temperature": 0.7}, ["`temperature` is not supported"]),
        ({"num_beams": 0}, ["`num_beams`", "from 1"]),
        ({"num_beams": 1001}, ["`num_beams`", "to 1000"]),
        ({"length_penalty": "long"}, ["`length_penalty`", "a number"]),
        ({"bad_words_ids": [[5000]]}, ["`bad_words_ids`", "below 160"]),
        ({"max_new_tokens": 129}, ["128 tokens", "129", "`max_new_tokens`"]),
        ({"max_new_tokens": 1}, ["every token is forced"]),
    ],
)
def test_a_wrong_generation_setting_is_refused_by_name(checkpoint, generation, words):
    with refused(*words):
        check(spec_of(checkpoint("bart"), generation), {DECODER})


def test_a_checkpoints_unsupported_setting_is_refused_only_where_it_would_count(copy_of, tmp_path):
    folder = copy_of()
    edit(tmp_path / "generation_config.json", encoder_no_repeat_ngram_size=3)
    check(spec_of(folder), {ENCODER})
    check(spec_of(folder, {"encoder_no_repeat_ngram_size": None}), {DECODER})
    with refused(folder, "encoder_no_repeat_ngram_size"):
        check(spec_of(folder), {DECODER})


@pytest.mark.parametrize("family", ["bart", "gpt2", "bert"])
def test_a_job_that_only_encodes_minds_no_setting_but_a_misspelt_one(checkpoint, family):
    hopeless = {"max_new_tokens": 5000, "do_sample": True, "bad_words_ids": [[5000]]}
    check(spec_of(checkpoint(family), hopeless), {ENCODER, PROFILE})
    with refused("`num_beams`"):
        check(spec_of(checkpoint(family), {"num_beam": 2}), {ENCODER})


@pytest.mark.parametrize(
    ("family", "member", "words"),
    [("t5", "gpt2", ["decoder-only", "sequence-to-sequence"]), ("gpt2", "bert", ["an encoder"])],
)
def test_members_of_another_kind_are_refused_by_name(checkpoint, family, member, words):
    members = [checkpoint(family), checkpoint(member)]
    with refused(members[1], *words):
        check(spec_of(members[0], members=members), {ENSEMBLE})


def test_a_window_that_cannot_work_is_refused(checkpoint):
    with refused("no room"):
        check(spec_of(checkpoint(), prompt="0" * 127 + "{text}"), {ENCODER})
    with refused("max_input_tokens", "128"):
        check(spec_of(checkpoint("bart"), max_input_tokens=129), {ENCODER})
    with refused("handles only 64 tokens"):
        members = [checkpoint("bart"), checkpoint("bart", max_position_embeddings=64)]
        check(spec_of(members[0], members=members), {ENSEMBLE})


@pytest.mark.parametrize(
    ("name", "content"),
    [("generation_config.json", '{"repetition_penalty": 3'), ("tokenizer.json", "{}")],
)
def test_a_damaged_file_is_refused_and_not_passed_over(copy_of, tmp_path, name, content):
    folder = copy_of()
    (tmp_path / name).write_text(content)
    with refused("Cannot read", folder):
        check(spec_of(folder), {DECODER})
