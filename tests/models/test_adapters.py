"""An adapted model against PEFT's own, and against the checkpoint that PEFT merges."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import IA3Config, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
)

from raybatch import JobError, checkpoints
from raybatch.engine.classifier import Classifier
from raybatch.engine.engine import Engine
from raybatch.models import checkpoint as reader
from raybatch.models.spec import EngineSpec, Weights
from raybatch.runners.classes import CLASSES
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE
from tests.models.reference import FEW, SHORT, assert_same, rows_of, run, spec_of
from tests.models.refusals import edit
from tests.tiny import TOKENS, save_tiny
from tests.tiny_adapters import save_adapter, save_merged

IDS = torch.tensor([[3, 50, 60, 70, 1]])
SEQ2SEQ, CAUSAL = AutoModelForSeq2SeqLM, AutoModelForCausalLM


def found(folder):
    return checkpoints.resolve(str(folder)).fetch()


def spec(folder, **fields):
    return EngineSpec(found(folder), generation=SHORT, **fields)


@pytest.mark.parametrize(
    ("family", "loader", "task"),
    [("t5", SEQ2SEQ, "SEQ_2_SEQ_LM"), ("m2m_100", SEQ2SEQ, None), ("llama", CAUSAL, "CAUSAL_LM")],
)
def test_a_decoder_equals_pefts_generate_and_the_merged_checkpoint(
    checkpoint, tmp_path, family, loader, task
):
    base = checkpoint(family)
    theirs = save_adapter(tmp_path / "lora", loader.from_pretrained(base), task_type=task)
    beam, tokenizer = (
        run(spec(tmp_path / "lora"), DECODER, FEW),
        AutoTokenizer.from_pretrained(base),
    )
    ids = tokenizer(FEW[0], return_tensors="pt")["input_ids"]
    written = theirs.generate(input_ids=ids, **SHORT)[0, ids.shape[1] * (loader is CAUSAL) :]
    assert beam.output[0] == tokenizer.decode(written, skip_special_tokens=True)

    merged = save_merged(tmp_path / "merged", theirs, base)
    assert_same(beam, run(spec_of(merged, SHORT), DECODER, FEW))
    assert not np.allclose(beam.entropy, run(spec_of(base, SHORT), DECODER, FEW).entropy, 0.01)
    rounded = (
        reader.read_model(found(f), torch.bfloat16, loader) for f in (tmp_path / "lora", merged)
    )
    tensors = [dict([*model.named_parameters(), *model.named_buffers()]) for model in rounded]
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize("sharing", ["", "with others"])
@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "rank_pattern": {"c_fc": 2}, "bias": "all"},
        {"use_dora": True},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"target_modules": ["wte", "c_attn"]},  # the head is tied to it, and is not adapted
        {"target_modules": ["lm_head"], "modules_to_save": ["ln_f"]},
        {"trainable_token_indices": [50, 60]},
    ],
    ids=lambda config: str(next(iter(config.items()))),
)
def test_every_kind_of_lora_gives_pefts_logits(checkpoint, tmp_path, config, sharing):
    base = checkpoint("gpt2")
    theirs = save_adapter(tmp_path, CAUSAL.from_pretrained(base), task_type="CAUSAL_LM", **config)
    plain, ours = (
        reader.read_model(replace(found(folder), sharing=sharing), torch.float32, CAUSAL)
        for folder in (base, tmp_path)
    )
    torch.testing.assert_close(ours(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(plain(IDS).logits, CAUSAL.from_pretrained(base)(IDS).logits)


@pytest.mark.parametrize(
    ("family", "loader", "task"),
    [
        ("bert", AutoModel, "FEATURE_EXTRACTION"),
        ("bert", AutoModelForMaskedLM, None),
        ("bert", AutoModelForSequenceClassification, "SEQ_CLS"),
        ("llama", AutoModel, None),
    ],
)
def test_states_are_pefts_whichever_head_was_trained(checkpoint, tmp_path, family, loader, task):
    base = checkpoint(family)
    targets = {"target_modules": ["query", "value", "q_proj"]}
    theirs = save_adapter(tmp_path, loader.from_pretrained(base), task_type=task, **targets)
    ids = AutoTokenizer.from_pretrained(base)(FEW[0], return_tensors="pt")["input_ids"]
    states = theirs(input_ids=ids, output_hidden_states=True).hidden_states[-1]
    ours = run(spec(tmp_path), ENCODER, FEW[:1])
    np.testing.assert_allclose(ours.embedding, states.mean(1), atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "distilbert", "llama"])
def test_a_classifiers_head_and_labels_come_from_the_adapter(checkpoint, tmp_path, family):
    base = checkpoint(family)
    labels = dict(enumerate(["late", "lost", "broken"]))
    model = AutoModelForSequenceClassification.from_pretrained(base, id2label=labels)
    theirs = save_adapter(tmp_path, model, task_type="SEQ_CLS")
    ids = AutoTokenizer.from_pretrained(base)(FEW[0], return_tensors="pt")["input_ids"]
    ours = Classifier(spec(tmp_path)).run(rows_of(FEW), {CLASSES}).results[CLASSES]
    expected = theirs(input_ids=ids).logits.log_softmax(-1)
    np.testing.assert_allclose(ours.log_probability[:1], expected, atol=1e-4)
    assert reader.read_config(found(tmp_path)).id2label[2] == "LABEL_2"
    model.config.save_pretrained(tmp_path)
    assert reader.read_config(found(tmp_path)).id2label == labels


def test_a_head_that_was_trained_and_not_saved_is_refused(checkpoint, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(checkpoint("deberta-v2"))
    save_adapter(tmp_path, model, task_type="SEQ_CLS", target_modules=["query_proj"])
    with pytest.raises(JobError, match=r"random: pooler\.dense"):
        Classifier(spec(tmp_path)).load({CLASSES})


@pytest.mark.parametrize("saved", [None, ["embed_tokens", "lm_head"]])
def test_the_adapters_tokenizer_settings_and_resized_embeddings_win(checkpoint, tmp_path, saved):
    base = checkpoint("llama")
    tokenizer, model = AutoTokenizer.from_pretrained(base), CAUSAL.from_pretrained(base)
    tokenizer.add_tokens(["parcel"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    theirs = save_adapter(tmp_path, model, task_type="CAUSAL_LM", modules_to_save=saved)
    (tmp_path / "chat_template.jinja").write_text("ours")
    assert reader.read_tokenizer(found(tmp_path)).chat_template == "ours"
    tokenizer.save_pretrained(tmp_path)
    GenerationConfig(repetition_penalty=1.5).save_pretrained(tmp_path)

    weights = found(tmp_path)
    ids = reader.read_tokenizer(weights)("parcel", return_tensors="pt")["input_ids"]
    assert ids[0, -1] == len(TOKENS)
    assert reader.read_generation(weights)["repetition_penalty"] == 1.5
    ours = reader.read_model(weights, torch.float32, CAUSAL)
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits, atol=1e-4, rtol=0)


def held_bytes(networks):
    modules = [module for network in networks for module in network.modules()]
    values = (v for m in modules for v in (*vars(m).values(), *m.parameters(), *m.buffers()))
    return sum({id(v): v.numel() * v.element_size() for v in values if torch.is_tensor(v)}.values())


@pytest.mark.parametrize(("family", "loader"), [("t5", SEQ2SEQ), ("gpt2", CAUSAL)])
def test_members_hold_their_base_once_and_equal_merged_ones(checkpoint, tmp_path, family, loader):
    base, adapters, merged = checkpoint(family), [], []
    for seed in range(2):
        theirs = save_adapter(tmp_path / f"lora{seed}", loader.from_pretrained(base), seed, r=1)
        adapters.append(replace(found(tmp_path / f"lora{seed}"), sharing=str(tmp_path)))
        merged.append(save_merged(tmp_path / f"merged{seed}", theirs, base))
    members = (Weights(base, sharing=str(tmp_path)), *adapters)
    shared = Engine(EngineSpec(members[0], generation=SHORT, members=members))
    apart = Engine(spec_of(base, SHORT, [base, *merged]))
    assert_same(*(e.run(rows_of(FEW), {ENSEMBLE}).results[ENSEMBLE] for e in (shared, apart)))
    assert held_bytes(shared.members().values()) < 0.42 * held_bytes(apart.members().values())


def test_in_int8_a_member_over_a_shared_base_is_the_same_in_any_batch(checkpoint, tmp_path):
    save_adapter(tmp_path, CAUSAL.from_pretrained(checkpoint("llama")))
    weights = replace(found(tmp_path), sharing=str(tmp_path))
    engine = Engine(EngineSpec(weights, generation=SHORT, precision="int8"))
    texts = [*FEW, "0123456789" * 9]
    together = engine.run(rows_of(texts), {DECODER}).results[DECODER]
    for row, text in enumerate(texts):
        alone = engine.run(rows_of([text]), {DECODER}).results[DECODER]
        assert_same(alone, together, [row], tolerance=1e-5)


@pytest.fixture
def adapter(checkpoint, tmp_path):
    model = CAUSAL.from_pretrained(checkpoint("llama"))
    save_adapter(tmp_path / "lora", model, target_modules=["q_proj"])
    return tmp_path / "lora"


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"family": "llama", "hidden_size": 16}, "size mismatch"),
        ({"family": "llama", "num_hidden_layers": 1}, "no place for"),
        ({"family": "llama", "num_hidden_layers": 3}, "it lacks"),
        ({"family": "gpt2"}, "not found"),
    ],
)
def test_another_base_is_refused_without_its_weights(adapter, tmp_path, other, cause):
    base = save_tiny(tmp_path / "other", **other)
    Path(base, "model.safetensors").unlink()
    with pytest.raises(JobError, match=f"does not fit {base}: .*{cause}"):
        Engine.check([EngineSpec(Weights(str(adapter), base=Weights(base)))], {ENCODER})


def test_an_adapter_that_lacks_a_tensor_is_refused(adapter):
    tensors = load_file(adapter / "adapter_model.safetensors")
    name, _ = tensors.popitem()
    save_file({key: value.clone() for key, value in tensors.items()}, adapter / "new")
    (adapter / "new").replace(adapter / "adapter_model.safetensors")
    with pytest.raises(JobError, match=f"it lacks {name.removesuffix('weight')}"):
        reader.read_model(found(adapter), torch.float32, CAUSAL)


def test_a_pickle_is_read_for_its_tensors_and_for_nothing_else(adapter):
    expected = reader.read_model(found(adapter), torch.float32, CAUSAL)(IDS).logits
    tensors = load_file(adapter / "adapter_model.safetensors")
    torch.save(tensors, adapter / "adapter_model.bin")
    (adapter / "adapter_model.safetensors").unlink()
    assert reader.read_model(found(adapter), torch.float32, CAUSAL)(IDS).logits.equal(expected)
    torch.save(tensors | {"object": json.JSONDecoder}, adapter / "adapter_model.bin")
    with pytest.raises(JobError, match="UnpicklingError"):
        reader.read_config(found(adapter))


def test_other_kinds_of_adapter_are_refused_by_name(checkpoint, adapter, tmp_path):
    model = CAUSAL.from_pretrained(checkpoint("llama"))
    get_peft_model(model, IA3Config()).save_pretrained(tmp_path / "ia3")
    with pytest.raises(JobError, match="kind IA3, and only LoRA"):
        found(tmp_path / "ia3")
    edit(adapter / "adapter_config.json", alora_invocation_tokens=[5])
    with pytest.raises(JobError, match="alora_invocation_tokens"):
        found(adapter)


def test_a_whole_model_is_not_changed_by_an_adapter_beside_it(checkpoint, adapter, caplog):
    shutil.copytree(checkpoint("llama"), adapter, dirs_exist_ok=True)
    ours = reader.read_model(found(adapter), torch.float32, CAUSAL)
    assert ours(IDS).logits.equal(CAUSAL.from_pretrained(checkpoint("llama"))(IDS).logits)
    assert "Only `model.adapter` applies the adapter" in caplog.text


def test_without_peft_the_extra_is_named(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(JobError, match=r"pip install 'raybatch\[lora\]'"):
        reader.read_model(found(adapter), torch.float32, CAUSAL)
