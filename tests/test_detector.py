import json
import shutil
import sys
from pathlib import Path

import pytest

import raybatch
from tests.jobs import assert_same, contents, finish, scores, sentences, write

pytestmark = pytest.mark.slow


@pytest.fixture
def detector(job):
    raybatch.run(job)
    return f"{job['output']}/detector"


def test_scoring_in_process_gives_the_batch_jobs_numbers(job, tmp_path):
    texts = [*sentences(20, 3), None, " "]
    write(tmp_path / "new.parquet", texts)
    raybatch.run(job | {"scores": ["md_dec", "usp", "ep_t_mi"], "ensemble": {"dropout": 2}})
    detector = raybatch.Detector.load(Path(job["output"], "detector"))
    assert_same(detector.score(texts), scores(job["output"]))
    assert len(detector.score([])) == 0


def test_scoring_in_process_needs_no_ray(detector):
    program = (
        "import sys, raybatch; table = raybatch.Detector.load(sys.argv[1]).score(['my lid']);"
        "print(table['error'].null_count, 'ray' in sys.modules)"
    )
    assert finish([sys.executable, "-c", program, detector]).stdout.split() == ["1", "False"]


def test_a_job_with_a_detector_fits_nothing_and_gives_the_same_scores(
    job, detector, tmp_path, model_calls
):
    model_calls.clear()
    raybatch.run({"detector": detector, "datasets": job["datasets"]}, tmp_path / "again")
    assert sum(len(texts) for _, texts in model_calls) == 40
    assert_same(scores(tmp_path / "again"), scores(job["output"]))


def test_a_job_with_a_detector_permutes_by_the_detectors_seed(job, tmp_path):
    job["datasets"]["mixed"] = {"permute": "new"}
    raybatch.run(job | {"seed": 5})
    again = {"detector": f"{job['output']}/detector", "datasets": job["datasets"]}
    raybatch.run(again, tmp_path / "again")
    assert_same(scores(tmp_path / "again", "mixed"), scores(job["output"], "mixed"))
    report = raybatch.run(again | {"seed": 0}, tmp_path / "again")
    assert report["datasets"]["mixed"]["computed"] == 40


def test_scoring_into_the_detectors_own_output_leaves_the_detector_whole(job, detector):
    before = contents(detector)
    raybatch.run(
        {"detector": detector, "datasets": job["datasets"], "scores": ["msp"]}, job["output"]
    )
    assert contents(detector) == before


def test_a_job_may_flag_at_another_rate_than_its_detector(job, detector, tmp_path):
    again = {"detector": detector, "datasets": job["datasets"], "flag": {"rate": 0.5}}
    raybatch.run(again, tmp_path / "again")
    p_values = scores(job["output"])["p_value"].to_pylist()
    assert scores(tmp_path / "again")["flagged"].to_pylist() == [p <= 0.5 for p in p_values]


def test_moved_weights_are_accepted_and_other_weights_refused_by_name(
    detector, tiny_members, tmp_path
):
    moved = shutil.copytree(tiny_members[0], tmp_path / "moved")
    assert raybatch.Detector.load(detector, model=moved).score(["a lid"])["error"].null_count == 1
    with pytest.raises(raybatch.JobError, match=f"other weights than those of {tiny_members[1]}"):
        raybatch.Detector.load(detector, model=tiny_members[1])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("pooling.tokens=max", "another `pooling`"),
        ("model.prompt={text}", "another `prompt`"),
        ("scores=[nsp]", "has no score nsp"),
    ],
)
def test_settings_that_the_detector_was_not_fitted_with_are_refused(
    job, detector, tmp_path, change, cause
):
    with pytest.raises(raybatch.JobError, match=cause):
        raybatch.run(
            {"detector": detector, "datasets": job["datasets"]}, tmp_path / "o", overrides=[change]
        )


def test_a_newer_or_missing_detector_is_refused(detector, tmp_path):
    index = Path(detector, "detector.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 2}))
    with pytest.raises(raybatch.JobError, match="format 2"):
        raybatch.Detector.load(detector)
    with pytest.raises(raybatch.JobError, match="no detector at"):
        raybatch.Detector.load(tmp_path)
