"""A classifier's checkpoints go over the rows one at a time, and each is stored on its own."""

import gc
import shutil
import weakref
from pathlib import Path

import pytest

import raybatch
from raybatch.engine.classifier import Classifier
from tests.jobs import assert_same, scores
from tests.tiny_pretrained import save_classifier, save_classifier_run

pytestmark = pytest.mark.slow


@pytest.fixture
def job(job, tmp_path):
    del job["model"]
    classifier = save_classifier_run(tmp_path / "classifier", seeds=2, epochs=2)
    return job | {"classifier": classifier, "scores": ["meta_confidence", "meta_mc_bald"]}


@pytest.fixture
def loads(monkeypatch):
    """The checkpoints loaded, in order. Loading one while another is in memory fails."""
    names, alive, load = [], weakref.WeakSet(), Classifier.load

    def watched(self, passes):
        if self.model is None:
            gc.collect()
            assert not alive
            names.append("/".join(Path(self.spec.model.location).parts[-2:]))
            alive.add(self)
        load(self, passes)

    monkeypatch.setattr(Classifier, "load", watched)
    return names


def test_each_checkpoint_is_loaded_once_for_all_shards_and_never_beside_another(job, loads):
    report = raybatch.run(job)
    assert sorted(loads) == ["seed0/epoch1", "seed0/epoch2", "seed1/epoch1", "seed1/epoch2"]
    assert report["datasets"]["new"]["computed"] == 40


def test_a_replaced_checkpoint_is_the_only_one_that_runs_again(job, loads, tmp_path):
    raybatch.run(job)
    save_classifier(Path(job["classifier"], "seed1", "epoch1"), seed=99)
    loads.clear()
    raybatch.run(job)
    assert loads == ["seed1/epoch1"]
    raybatch.run(job, tmp_path / "fresh")
    assert_same(scores(job["output"]), scores(tmp_path / "fresh"))


@pytest.mark.parametrize("gone", ["seed1/epoch2", "seed0/epoch1", "seed0"])
def test_a_missing_checkpoint_is_named(job, gone):
    shutil.rmtree(Path(job["classifier"], gone))
    with pytest.raises(raybatch.JobError, match=f"lacks {gone}"):
        raybatch.run(job)


def test_an_unfinished_seed_and_a_lost_last_epoch_are_refused(job):
    Path(job["classifier"], "seed1", ".training").touch()
    with pytest.raises(raybatch.JobError, match="seed1 has not finished"):
        raybatch.run(job)
    Path(job["classifier"], "seed1", "training.json").write_text('{"epochs": 3}')
    with pytest.raises(raybatch.JobError, match="lacks seed0/epoch3"):
        raybatch.run(job)


def test_a_detector_follows_a_moved_classifier_but_not_one_that_has_lost_a_seed(job):
    raybatch.run(job)
    detector, moved = Path(job["output"], "detector"), Path(job["classifier"]).with_name("moved")
    Path(job["classifier"]).rename(moved)
    assert raybatch.Detector.load(detector, classifier=moved).score(["a lid"])["error"].null_count
    shutil.rmtree(moved / "seed1")
    with pytest.raises(raybatch.JobError, match="other weights"):
        raybatch.Detector.load(detector, classifier=moved)
