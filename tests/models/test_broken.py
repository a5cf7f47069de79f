"""A damaged checkpoint, under any model key, is refused in one line that names it."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import raybatch
from raybatch.models.spec import Weights
from raybatch.oov.local_model import LocalModel
from raybatch.train.run import train
from tests.jobs import sentences, write
from tests.models.refusals import edit, refused
from tests.tiny import save_tiny
from tests.tiny_pretrained import (
    save_classifier,
    save_classifier_run,
    save_language_model,
    save_sentence_encoder,
)

KEYS = {
    "model": (save_tiny, "msp"),
    "member": (save_tiny, "pe_t_mi"),
    "classifier": (save_classifier, "class_msp"),
    "language_model": (save_language_model, "ppl"),
    "sentence_encoder": (save_sentence_encoder, "meta_density"),
}


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


def put(name, content):
    return lambda folder: (folder / name).write_text(json.dumps(content))


def change(name, **fields):
    return lambda folder: edit(folder / name, **fields)


def lose(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def lose_a_shard(folder):
    names = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "one.safetensors")
    shards = {name: ("one.safetensors", "two.safetensors")[n % 2] for n, name in enumerate(names)}
    put("model.safetensors.index.json", {"metadata": {}, "weight_map": shards})(folder)


def misshape(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor[1:].clone() for name, tensor in tensors.items()}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def garble_a_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


DAMAGE = {
    "cut weights": cut("model.safetensors"),
    "no weights": lose("model.safetensors"),
    "a lost shard": lose_a_shard,
    "other shapes": misshape,
    "no pickle": garble_a_pickle,
    "cut config": cut("config.json"),
    "config is a list": put("config.json", [1]),
    "size is a text": change("config.json", vocab_size="many"),
    "head is a number": change("config.json", architectures=[3]),
    "no tokenizer": lose("tokenizer.json", "tokenizer_config.json"),
    "no tokenizer.json": lose("tokenizer.json"),
    "cut tokenizer": cut("tokenizer.json"),
    "empty tokenizer": put("tokenizer.json", {}),
    "cut tokenizer config": cut("tokenizer_config.json"),
    "window is a text": change("tokenizer_config.json", model_max_length="long"),
}
POOLING = [{"type": "sentence_transformers.models.Pooling", "path": "."}]
OWN_DAMAGE = [
    ("model", cut("generation_config.json")),
    ("model", put("generation_config.json", [1])),
    ("model", change("generation_config.json", eos_token_id="end")),
    ("model", change("generation_config.json", decoder_start_token_id=10**6)),
    ("sentence_encoder", lambda folder: (folder / "modules.json").write_text("[{")),
    ("sentence_encoder", put("modules.json", {"type": 1})),
    ("sentence_encoder", put("modules.json", [{"path": ""}])),
    ("sentence_encoder", put("modules.json", POOLING)),
    ("sentence_encoder", put("sentence_bert_config.json", [1])),
    ("sentence_encoder", put("sentence_bert_config.json", {"max_seq_length": "long"})),
]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return {key: save(tmp_path_factory.mktemp(key)) for key, (save, _) in KEYS.items()}


def assert_refused(key, folder, sound):
    rows = write(folder.parent / "rows.parquet", sentences(30, 1))
    job = {"datasets": {"new": rows}, "scores": [KEYS[key][1]], "resources": {"executor": "local"}}
    if key == "member":
        job |= {"model": sound["model"], "ensemble": {"members": [sound["model"], str(folder)]}}
    else:
        job |= {key: str(folder), "fit": rows if key == "sentence_encoder" else None}
    with pytest.raises(raybatch.JobError) as refusal:
        raybatch.run(job, folder.parent / "out")
    assert str(folder) in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("key", "damage"),
    [pytest.param(k, d, id=f"{k}, {name}") for k in KEYS for name, d in DAMAGE.items()]
    + OWN_DAMAGE,
)
def test_a_damaged_checkpoint_is_refused_by_name(sound, tmp_path, key, damage):
    folder = Path(shutil.copytree(sound[key], tmp_path / "broken"))
    damage(folder)
    assert_refused(key, folder, sound)


@pytest.mark.parametrize("record", ["{", "[]", '{"epochs": null}', '{"epochs": "two"}'])
def test_a_damaged_record_of_training_is_refused_by_name(sound, tmp_path, record):
    folder = Path(save_classifier_run(tmp_path / "broken", seeds=1, epochs=1))
    (folder / "seed0" / "training.json").write_text(record)
    assert_refused("classifier", folder, sound)


@pytest.mark.parametrize("damage", ["cut config", "head is a number", "window is a text"])
def test_training_and_probing_refuse_it_too(sound, tmp_path, damage):
    folder = Path(shutil.copytree(sound["language_model"], tmp_path / "broken"))
    DAMAGE[damage](folder)
    rows = write(tmp_path / "rows.parquet", sentences(30, 1))
    with refused(folder):
        train("lm", folder, rows, tmp_path / "out", seeds=1, epochs=1)
    with refused(folder):
        LocalModel(Weights(str(folder)))
