import asyncio
import json
import pickle
import runpy
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
from aiohttp.test_utils import TestClient, TestServer

import raybatch
from raybatch.engine.classifier import Classifier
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


def test_copies_and_threads_share_one_model_that_is_loaded_on_first_use(job, detector, model_calls):
    model_calls.clear()
    loaded = raybatch.Detector.load(detector)
    sent, texts = pickle.dumps(loaded), sentences(40, 3)
    assert not model_calls
    with ThreadPoolExecutor(4) as threads:
        tables = threads.map(lambda n: pickle.loads(sent).score(texts[n : n + 5]), range(0, 40, 5))
    assert_same(pa.concat_tables(tables).drop(["id"]), scores(job["output"]).drop(["id"]))
    assert_same(loaded.score(texts), scores(job["output"]))
    assert [passes for passes, _ in model_calls].count(set()) == 1
    assert pickle.dumps(loaded) == sent


def test_a_classifier_is_loaded_once(checker):
    detector = raybatch.Detector.fit(sentences(30, 1), classifier=checker, precision="float32")
    with patch.object(
        Classifier, "__init__", autospec=True, side_effect=Classifier.__init__
    ) as new:
        first, second = (detector.score(["a lid"]) for _ in range(2))
    assert (new.call_count, first) == (1, second)


def test_a_new_process_and_a_forked_one_give_the_same_numbers_without_ray(job, detector, tmp_path):
    (tmp_path / "sent").write_bytes(pickle.dumps(raybatch.Detector.load(detector)))
    program = """
import multiprocessing, pickle, sys, torch, raybatch
torch.set_num_threads(2)
torch.ones(1 << 20).exp()  # starts the threads for which a forked process would wait
sent, folder, *texts = sys.argv[1:]
tables = [pickle.load(open(sent, "rb")).score(texts)]
with multiprocessing.get_context("fork").Pool(1) as pool:
    tables += pool.map_async(raybatch.Detector.load(folder).score, [texts]).get(120)
assert "ray" not in sys.modules
print(pickle.dumps(tables).hex())
"""
    done = finish([sys.executable, "-c", program, f"{tmp_path}/sent", detector, *sentences(40, 3)])
    assert done.returncode == 0, done.stderr
    for table in pickle.loads(bytes.fromhex(done.stdout)):
        assert_same(table, scores(job["output"]))


def test_a_batch_of_numpy_columns_is_scored_under_its_own_ids(job, detector):
    batch = {"id": np.arange(40), "text": np.array(sentences(40, 3), object)}
    loaded, batch["pixels"] = raybatch.Detector.load(detector), np.zeros((40, 2, 2))
    assert_same(loaded.score({n: v[7:] for n, v in batch.items()}), scores(job["output"])[7:])


def test_the_example_serves_scores_over_http(job, detector):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "web_service.py"))

    async def ask():
        app = example["application"](raybatch.Detector.load(detector))
        async with TestClient(TestServer(app, host="127.0.0.1")) as client:
            for wrong in ("no JSON", "[]", '{"texts": "one"}', '{"texts": [1]}'):
                assert (await client.post("/score", data=wrong)).status == 400
            return await (await client.post("/score", json={"texts": sentences(40, 3)})).json()

    expected = scores(job["output"]).select(["flagged", "p_value", "error"])
    assert asyncio.run(ask()) == expected.to_pylist()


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
