"""What a machine may lack. Stand-ins take the place of the card and of torch's CUDA calls."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import raybatch
from raybatch.models import device, gpus, linear
from raybatch.models.spec import Weights
from raybatch.oov.local_model import LocalModel
from raybatch.runners.encoder import ENCODER
from raybatch.train.loop import fine_tune
from raybatch.train.spec import Example, TrainingSpec
from tests.jobs import locally
from tests.models.reference import assert_same, run, spec_of
from tests.models.refusals import refused
from tests.tiny_pretrained import save_classifier, save_language_model, save_sentence_encoder

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)."
OLD_CARD = "CUDA error: no kernel image is available for execution on the device\nFor debugging"


@pytest.fixture
def card(tmp_path, monkeypatch):
    """A card, and a torch built for CUDA 13 that raises `card.fault` when it is used."""
    card, ones = SimpleNamespace(fault=OLD_DRIVER), torch.ones

    def on_the_card(*size, device=None, **options):
        if device == "cuda" and card.fault:
            raise RuntimeError(card.fault)
        return ones(*size, **options)

    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(gpus, "DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch, "ones", on_the_card)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120"])
    return card


def train_a_step(model, folder):
    rows = [Example("my parcel is late", "late")]
    spec = TrainingSpec("seq2seq", rows, rows, "{text}", 1, 1e-3, 1, None, ())
    fine_tune(Weights(model), spec, 0, folder, threads=torch.get_num_threads(), report=id)


@pytest.mark.parametrize(("fault", "wanted"), [(OLD_DRIVER, "auto"), (OLD_CARD, "gpu")])
def test_a_run_refuses_a_gpu_that_torch_cannot_use(card, job, fault, wanted):
    card.fault = fault
    with refused(fault[:40], "driver 580 or later", "Turing", "7.5 to 12.0", "device: cpu"):
        raybatch.run(job | {"resources": {"executor": "local", "device": wanted}})


def test_training_refuses_it_too(card, tiny_members, tmp_path):
    with refused("driver 580"):
        train_a_step(tiny_members[0], tmp_path)


def test_the_cpu_can_still_be_chosen(card, monkeypatch):
    assert device.choose_device("cpu") == device.default_device() == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.choose_device() == "cpu"


def test_a_full_gpu_is_no_fault_of_the_job(card):
    card.fault = "CUDA error: out of memory"
    with pytest.raises(raybatch.RunError, match="once the GPU is free"):
        device.choose_device()


@pytest.mark.parametrize(("compiler", "stays_on"), [("", False), ("cc", True)])
def test_triton_is_turned_off_without_a_compiler(card, monkeypatch, tmp_path, compiler, stays_on):
    card.fault = None
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(device.sysconfig, "get_path", lambda name: tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    triton = pytest.importorskip("torch.backends.python_native").triton
    try:
        assert (device.choose_device(), triton.enabled) == ("cuda", stays_on)
    finally:
        triton.enabled = True


@pytest.fixture
def cudnn_allowed(monkeypatch):
    """Whether torch could have picked cuDNN, at each call of its attention."""
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention

    def watched(*arguments, **options):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr("raybatch.decoding.attention.scaled_dot_product_attention", watched)
    monkeypatch.setattr("raybatch.models.kernels.available", lambda: False)  # as on a GPU
    assert torch.backends.cuda.cudnn_sdp_enabled()
    return seen


@pytest.mark.parametrize(
    ("key", "save", "score"),
    [
        ("model", save_sentence_encoder, "md_enc"),
        ("classifier", save_classifier, "class_msp"),
        ("language_model", save_language_model, "ppl"),
        ("sentence_encoder", save_sentence_encoder, "meta_density"),
    ],
)
def test_no_runner_lets_torch_pick_cudnn_attention(cudnn_allowed, job, tmp_path, key, save, score):
    job = {name: job[name] for name in ("fit", "datasets", "output")}
    raybatch.run(locally(job) | {key: save(tmp_path / "model"), "scores": [score]})
    assert set(cudnn_allowed) == {False}


def test_training_and_probing_do_not_either(cudnn_allowed, checkpoint, tmp_path):
    model = checkpoint("bart")
    cudnn_allowed.clear()  # of the calls that made it
    train_a_step(model, tmp_path)
    calls = len(cudnn_allowed)
    list(LocalModel(Weights(model)).ask(["my parcel"], max_tokens=2))
    assert 0 < calls < len(cudnn_allowed)
    assert set(cudnn_allowed) == {False}


@pytest.mark.parametrize("operator", ["_reorder_linear_weight", "_linear_pointwise"])
def test_without_onednns_private_operators_results_are_the_same(checkpoint, monkeypatch, operator):
    spec = spec_of(checkpoint("t5"))
    monkeypatch.setattr(linear, "prefers_panels", lambda device, dtype: False)
    assert linear.can_pack(torch.device("cpu"), torch.float32)
    packed = run(spec, ENCODER)
    monkeypatch.setattr(torch.ops.mkldnn, operator, lambda changed_signature: None)
    monkeypatch.setattr(linear, "can_pack", linear.can_pack.__wrapped__)
    assert_same(run(spec, ENCODER), packed)


def test_the_manifest_has_the_workers_versions_and_a_rerun_keeps_them(job):
    for _ in range(2):
        raybatch.run(locally(job) | {"scores": ["md_enc"]})
        manifest = json.loads(Path(job["output"], "manifest.json").read_text())
        (versions,) = manifest["worker_versions"].values()
        assert versions["torch"] == torch.__version__
