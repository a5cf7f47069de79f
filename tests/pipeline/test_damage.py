"""A damaged output folder is mended, and a failed export deletes nothing."""

import json
import shutil
from pathlib import Path

import pytest

import raybatch
from raybatch.commands.redraw import redraw
from raybatch.store.output import Output
from tests.jobs import assert_same, contents, scores, sentences, small_job, write

pytestmark = pytest.mark.slow


def zeros(path):
    content = bytearray(path.read_bytes())
    count = min(4096, len(content) // 3)
    content[len(content) // 2 : len(content) // 2 + count] = bytes(count)
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:40])


@pytest.fixture(scope="module")
def sound(tmp_path_factory, tiny_members):
    job = small_job(tmp_path_factory.mktemp("sound"), tiny_members[0]) | {"scores": ["md_enc"]}
    return job, raybatch.run(job)


@pytest.fixture
def job(sound, tmp_path):
    return sound[0] | {"output": str(shutil.copytree(sound[0]["output"], tmp_path / "out"))}


@pytest.mark.parametrize("damage", [zeros, cut_short, Path.unlink])
@pytest.mark.parametrize(
    "pattern",
    [
        "scores/new/00000001.*",
        "rows/new/*-8.arrow",
        "used/*",
        "detector/*.safetensors",
        "detector/*.json",
        "manifest.json",
        "catalog.json",
        "history/*",
        "report.json",
    ],
)
def test_what_the_store_can_give_again_needs_no_model(
    job, sound, model_calls, caplog, pattern, damage
):
    output = Path(job["output"])
    paths = list(output.glob(pattern))
    assert paths
    for path in paths:
        damage(path)
    report = raybatch.run(job | {"precision": "auto"})
    assert model_calls == []
    assert scores(output).equals(scores(sound[0]["output"]))
    examples, expected = report["examples"]["new"], sound[1]["examples"]["new"]
    if pattern.startswith("rows"):  # these rows arrive again, so the others are no longer new
        examples, expected = (
            [row | {"new": None} for row in rows] for rows in (examples, expected)
        )
    assert examples == expected
    assert Output(job["output"]).status().report == report
    assert damage is Path.unlink or pattern == "report.json" or "WARNING" in caplog.text
    assert len(raybatch.Detector.load(output / "detector").score(["a lid"])) == 1


@pytest.mark.parametrize("damage", [zeros, cut_short])
@pytest.mark.parametrize("which", [slice(1), slice(None)])
def test_damaged_results_are_computed_again(job, sound, model_calls, caplog, damage, which):
    output = Path(job["output"])
    segments = sorted(output.glob("store/*/*.arrow"))[which]
    for path in segments:
        damage(path)
    shutil.rmtree(output / "rows")
    shutil.rmtree(output / "detector")
    raybatch.run(job)
    assert_same(scores(output), scores(sound[0]["output"]))
    lost = sum(int(path.stem.rpartition("-")[2]) for path in segments)
    assert sum(len(texts) for _, texts in model_calls) == lost
    assert caplog.text.count("computed again") == len(segments)


def test_damaged_rows_are_refused_by_report_and_written_again_by_a_run(job, sound):
    for path in Path(job["output"]).glob("rows/new/*"):
        zeros(path)
    with pytest.raises(raybatch.JobError, match=r"is damaged.*Run the job again"):
        redraw(Output(job["output"]))
    assert raybatch.run(job)["examples"] == sound[1]["examples"]


def test_a_damaged_detector_that_a_job_names_is_refused(job):
    zeros(next(Path(job["output"]).glob("detector/*.safetensors")))
    with pytest.raises(raybatch.JobError, match="checksum"):
        raybatch.Detector.load(Path(job["output"], "detector"))


def test_a_rebuilt_manifest_keeps_the_precision(job, model_calls):
    raybatch.run(job | {"precision": "bfloat16"})
    Path(job["output"], "manifest.json").unlink()
    model_calls.clear()
    assert raybatch.run(job | {"precision": "auto"})["precision"] == "bfloat16"
    assert model_calls == []
    assert json.loads(Path(job["output"], "manifest.json").read_text())["state"] == "done"


@pytest.mark.parametrize("count", [1, 2, 101])  # so many small files are read in groups
@pytest.mark.parametrize("role", ["dataset", "first rows", "fit"])
def test_a_file_that_becomes_header_only_stops_a_reclaim(job, tmp_path, count, role):
    for number in range(count):
        write(tmp_path / "logs" / f"{number}.parquet", sentences(2, number + 7))
    logs = {"path": [str(tmp_path / "logs")]} | ({"rows": 1000} if role == "first rows" else {})
    if role == "fit":
        job["fit"], job["calibration"] = {"path": [job["fit"]["path"], *logs["path"]]}, None
    else:
        job["datasets"] = {"new": logs}
    raybatch.run(job)
    write(tmp_path / "logs" / "0.parquet", [])
    raybatch.run(job)
    assert_nothing_is_reclaimed(job)


def assert_nothing_is_reclaimed(job):
    stored = contents(next(Path(job["output"]).glob("store/encoder*")))
    notes = raybatch.run(job, reclaim=True)["notes"]
    assert any("Nothing was reclaimed" in note and "empty" in note for note in notes)
    assert contents(next(Path(job["output"]).glob("store/encoder*"))) == stored


def test_damage_that_leaves_valid_json_is_found(job, caplog):
    before = raybatch.run(job)
    output = Path(job["output"])
    history = max(output.glob("history/*.json"))
    for path, sound, damaged in (
        (output / "detector/detector.json", '"seed": 0', '"seed": 8'),
        (history, '"threshold"', '"thresholf"'),
        (output / "catalog.json", " 16,", " 17,"),
    ):
        assert sound in path.read_text()
        path.write_text(path.read_text().replace(sound, damaged))
    with pytest.raises(raybatch.JobError, match="checksum"):
        raybatch.Detector.load(output / "detector")
    after = raybatch.run(job)
    assert after["datasets"]["new"]["rows"] == before["datasets"]["new"]["rows"]
    assert all(name in caplog.text for name in ("detector.json", history.name, "catalog.json"))


def test_a_file_that_was_always_empty_does_not(job, tmp_path):
    write(tmp_path / "logs" / "a.parquet", [])
    write(tmp_path / "logs" / "b.parquet", sentences(5, 7))
    raybatch.run(job | {"datasets": {"new": str(tmp_path / "logs")}}, reclaim=True)
    [segment] = Path(job["output"]).glob("store/*/*.arrow")
    assert segment.stem.endswith(f"-{120 + 39 + 5}")
