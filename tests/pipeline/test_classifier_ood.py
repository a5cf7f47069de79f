"""`ood` on a classifier's own states and logits, and with the fit rows' labels."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import raybatch
from raybatch.engine.classifier import Classifier
from raybatch.models.spec import EngineSpec, Weights
from raybatch.runners.class_profile import CLASS_PROFILE
from tests.jobs import assert_same, numbers, scores, sentences, write
from tests.tiny_pretrained import save_classifier


@pytest.mark.parametrize("family", ["bert", "gpt2", "bart"])
def test_the_pass_gives_what_transformers_gives_for_each_row_alone(tmp_path, family):
    folder, texts = save_classifier(tmp_path, family), sentences(5, 0)
    outcome = Classifier(EngineSpec(Weights(folder))).run(
        pa.table({"text": texts}), {CLASS_PROFILE}
    )
    found, tokenizer = outcome.results[CLASS_PROFILE], AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    for row, text in enumerate(texts):
        with torch.no_grad():
            inputs = tokenizer(text, return_tensors="pt")
            states, logits = model.base_model(**inputs)[0][0], model(**inputs).logits[0]
        np.testing.assert_allclose(found.logits[row], logits, atol=1e-4)
        np.testing.assert_allclose(found.mean[row], states.mean(0), atol=1e-4)
        np.testing.assert_allclose(found.end[row], states[-1], atol=1e-4)


@pytest.fixture
def alone(job, tmp_path):
    del job["model"], job["scores"]
    return job | {"classifier": save_classifier(tmp_path / "classifier", labels="abcd")}


def test_a_classifier_alone_flags_what_is_foreign_and_saves_a_detector(alone, tmp_path):
    alone["datasets"]["codes"] = write(tmp_path / "codes.parquet", numbers(20, 0))
    report = raybatch.run(alone | {"scores": ["ood"]})
    assert (
        report["datasets"]["codes"]["flagged"] == 20 and report["datasets"]["new"]["flagged"] < 12
    )
    assert "ood_energy" in report["parts"]["ood"]
    assert any("predicted classes" in note for note in report["notes"])
    detector = raybatch.Detector.load(Path(alone["output"], "detector"))
    assert_same(detector.score(sentences(40, 3)), scores(alone["output"]).drop_columns("group"))


@pytest.mark.parametrize(
    ("keys", "first"), [({}, "class_msp"), ({"scores": "all"}, "meta_mc_bald")]
)
def test_a_classifier_is_still_flagged_by_its_own_default(alone, keys, first):
    report = raybatch.run(alone | keys)
    assert report["flag"]["score"] == first
    assert ("ood" in report["scores"]) == bool(keys)


def test_beside_a_model_a_classifier_is_no_part_of_ood(job, tmp_path):
    job["scores"] = ["ood"]
    raybatch.run(job)
    raybatch.run(job | {"classifier": save_classifier(tmp_path / "classifier")}, tmp_path / "both")
    assert_same(
        scores(tmp_path / "both").drop_columns(["prediction", "confidence"]), scores(job["output"])
    )


def test_labels_are_used_only_when_named_and_compute_no_row(job, tmp_path, model_calls):
    texts = [f"{letter * 12} {text}" for letter in "abcdefgh" for text in sentences(15, letter)]
    table = pa.table({"text": texts, "label": [text[0] for text in texts]})
    pq.write_table(table, job["fit"]["path"])
    job["scores"] = ["ood"]
    assert not any("classes" in note for note in raybatch.run(job)["notes"])
    plain = scores(job["output"])
    model_calls.clear()
    notes = raybatch.run(job | {"fit": job["fit"] | {"label": "label"}})["notes"]
    assert any("8 classes left out" in note for note in notes) and not model_calls
    assert scores(job["output"])["ood_topic"] != plain["ood_topic"]
    assert scores(job["output"])["ood_order"] == plain["ood_order"]
