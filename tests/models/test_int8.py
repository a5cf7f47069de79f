import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification
from transformers.pytorch_utils import Conv1D

import raybatch
from raybatch.engine.classifier import Classifier
from raybatch.engine.engine import Engine
from raybatch.engine.language_model import LanguageModel
from raybatch.errors import JobError
from raybatch.models import int8, kernels, products
from raybatch.runners.classes import CLASSES
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.runners.language import LANGUAGE
from tests.jobs import locally, scores
from tests.models.reference import SHORT, TEXTS, assert_same, check, rows_of, run, spec_of

LONG = [*TEXTS, "0123456789" * 9]  # more queries than the attention kernel takes at once


def layer_and_states(kind, width):
    torch.manual_seed(0)
    layer = torch.nn.Linear(width, 21) if kind == "linear" else Conv1D(21, width)
    layer.requires_grad_(False).weight.add_(0.02)
    return layer, torch.randn(2, 19, width) * torch.logspace(-3, 3, 19)[:, None]


@pytest.mark.parametrize("means", ["fastest", "no compiler", "oneDNN", "floats"])
@pytest.mark.parametrize(("kind", "width"), [("linear", 96), ("conv", 27)])
def test_a_layer_gives_each_row_its_product_to_two_percent(monkeypatch, means, kind, width):
    if means in ("no compiler", "floats"):
        monkeypatch.setattr(kernels, "available", lambda: False)
    if means == "oneDNN":
        monkeypatch.setattr(products, "available", lambda: False)
    if means == "floats":
        monkeypatch.setattr(int8, "has_onednn", lambda: False)
    layer, states = layer_and_states(kind, width)
    quantised, exact = int8.int8_layer(layer), layer(states)
    errors = (quantised(states) - exact).norm(dim=-1) / (exact - layer.bias).norm(dim=-1)
    assert errors.min() > 1e-4 and errors.max() < 0.02
    assert torch.equal(quantised(states[1, 4:5]), quantised(states)[1, 4:5])


@pytest.mark.parametrize("has_compiler", [True, False])
def test_zeros_give_the_bias_and_a_nan_spoils_its_own_row(monkeypatch, has_compiler):
    if not has_compiler:
        monkeypatch.setattr(kernels, "available", lambda: False)
    layer, states = layer_and_states("linear", 32)
    states[0, 0], states[0, 1, 5], states[0, 2, 5] = 0, torch.nan, torch.inf
    product = int8.int8_layer(layer)(states[0, :4])
    assert torch.equal(product[0], layer.bias)
    assert product.isfinite().any(1).tolist() == [True, False, False, True]


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2", "llama", "bert", "mpnet"])
def test_states_are_close_to_float32s_and_the_same_in_any_batch(checkpoint, family):
    spec = spec_of(checkpoint(family), SHORT, precision="int8", prompt="Answer this one: {text}")
    passes = {ENCODER} if family in ("bert", "mpnet") else {ENCODER, DECODER}
    engine = Engine(spec)
    together = engine.run(rows_of(LONG), passes).results
    for row in (0, 3, 7):
        for name, alone in engine.run(rows_of([LONG[row]]), passes).results.items():
            assert_same(alone, together[name], [row], tolerance=1e-5)
    exact = run(spec_of(checkpoint(family), prompt=spec.prompt), ENCODER, LONG).embedding
    assert 1e-4 < np.abs(together[ENCODER].embedding - exact).mean() < 0.03


@pytest.mark.parametrize("one_pass", [DECODER, ENSEMBLE])
def test_logged_answers_and_dropout_members_are_the_same_in_any_batch(checkpoint, one_pass):
    engine = Engine(spec_of(checkpoint(), SHORT, precision="int8", dropout_members=2))
    rows = rows_of(LONG, output=LONG[::-1])
    together = engine.run(rows, {one_pass}).results[one_pass]
    assert_same(engine.run(rows[3:5], {one_pass}).results[one_pass], together, [3, 4], 1e-4)


def test_a_language_model_is_the_same_in_any_batch(checkpoint):
    runner = LanguageModel(spec_of(checkpoint("gpt2"), precision="int8"))
    together = runner.run(rows_of(TEXTS), {LANGUAGE}).results[LANGUAGE]
    assert_same(runner.run(rows_of(TEXTS[3:5]), {LANGUAGE}).results[LANGUAGE], together, [3, 4])


def test_an_architecture_whose_layers_stay_is_refused(checkpoint):
    with pytest.raises(JobError, match="cannot run at `precision: int8`"):
        check(spec_of(checkpoint("convbert"), precision="int8"), {ENCODER})


def test_such_a_classifier_is_refused_when_checked_and_when_loaded(checkpoint):
    folder = checkpoint("convbert", loader=AutoModelForSequenceClassification)
    for attempt in (Classifier, lambda spec: Classifier.check([spec], {CLASSES})):
        with pytest.raises(JobError, match="cannot run at `precision: int8`"):
            attempt(spec_of(folder, precision="int8"))


def test_a_job_keeps_each_precisions_results_apart(job):
    job, computed, values = locally(job) | {"scores": ["md_enc"]}, [], []
    for precision in ("float32", "int8", "float32"):
        report = raybatch.run(job | {"precision": precision})
        computed.append(report["datasets"]["new"]["computed"])
        values.append(scores(job["output"])["md_enc"].to_numpy())
        assert report["precision"] == precision
    assert computed == [40, 40, 0]
    assert 0.95 < np.corrcoef(values[:2])[0, 1] < 1


def test_auto_does_not_inherit_it_from_an_earlier_run(job):
    job = locally(job) | {"scores": ["md_enc"]}
    raybatch.run(job | {"precision": "int8"})
    assert raybatch.run(job | {"precision": "auto"})["precision"] in ("float32", "bfloat16")
