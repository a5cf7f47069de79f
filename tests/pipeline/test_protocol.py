"""The options that repeat the paper's protocol: `top_up` and `repeats`."""

import numpy as np
import pytest

import raybatch
from tests.jobs import assert_same, numbers, scores, write


@pytest.fixture
def job(job, tmp_path):
    """40 in-domain rows, and 15 others with 100 more to draw from."""
    job["datasets"]["new"]["domain"] = "in"
    job["datasets"]["codes"] = {
        "path": write(tmp_path / "codes.parquet", numbers(15, 0)),
        "top_up": write(tmp_path / "spare.parquet", numbers(100, 1), ids=range(100, 200)),
        "domain": "out",
    }
    return job | {"scores": ["md_enc"]}


def test_a_small_dataset_is_topped_up_to_the_in_domain_size(job):
    raybatch.run(job)
    ids = scores(job["output"], "codes")["id"].to_pylist()
    assert ids[:15] == list(range(15))
    assert len(ids[15:]) == len(set(ids) & set(range(100, 200))) == 25

    job["datasets"]["new"]["rows"] = 10
    raybatch.run(job)
    assert scores(job["output"], "codes")["id"].to_pylist() == list(range(15))


def test_topping_up_needs_an_in_domain_dataset(job):
    del job["datasets"]["new"]["domain"]
    with pytest.raises(raybatch.JobError, match=r"datasets\.codes\.top_up.*domain: in"):
        raybatch.run(job)


def test_repeats_give_the_mean_and_deviation_of_separate_runs(job, tmp_path, model_calls):
    job["datasets"]["mixed"] = {"permute": "new"}
    job["datasets"]["new"]["sample"] = 30
    alone = [raybatch.run(job | {"seed": s}, tmp_path / f"seed{s}")["detection"] for s in (5, 6, 7)]
    job |= {"seed": 5, "repeats": 3}
    for row, *others in zip(raybatch.run(job)["detection"], *alone, strict=True):
        values = [other["auroc"] for other in others]
        assert row["auroc"] == pytest.approx(values[0])
        assert row["repeats"]["mean"] == pytest.approx(np.mean(values))
        assert row["repeats"]["std"] == pytest.approx(np.std(values, ddof=1))
    assert row["repeats"]["std"] > 0
    assert_same(scores(job["output"], "mixed"), scores(tmp_path / "seed5", "mixed"))

    model_calls.clear()
    raybatch.run(job)
    assert model_calls == []
