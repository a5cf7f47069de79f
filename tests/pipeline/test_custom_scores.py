import json
import pickle
import random
import shutil
import sys
import textwrap
from functools import partial, wraps
from pathlib import Path
from types import ModuleType

import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import raybatch
from raybatch.user_code import find_function
from tests.jobs import contents, scores, sentences

CHECKS = """
from pathlib import Path
from limits import SCALE

Path(__file__).with_name("imported").touch()

def retries(rows):
    with Path(__file__).with_name("calls").open("a") as calls:
        calls.write(f"{len(rows)} ")
    return [SCALE * n for n in rows["retries"].to_pylist()]

def length(rows):
    return [len(answer) for answer in rows["output"].to_pylist()]

def fussy(rows):
    texts = rows["text"].to_pylist()
    if "boom with a secret" in texts:
        raise RuntimeError("sk-123 boom with a secret")
    odd = {"nan": float("nan"), "none": None, "word": "7", "inf": float("inf")}
    return [odd.get(text, len(text)) for text in texts if text != "dropped"]

def short(rows): return [1.0]
def mean(rows): return 1.0
def words(rows): return ["1"] * len(rows)
def broken(rows): return undefined
def leaves(rows): raise SystemExit
number = 3
"""


def write(path, texts, retries=None):
    retries = retries or range(len(texts))
    rows = (
        {"id": n, "text": text, "answer": "a" * count, "retries": count, "lang": "ab"[n % 2]}
        for n, (text, count) in enumerate(zip(texts, retries, strict=True))
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def job(tmp_path):
    """No model. The calibration rows have 0 to 38 retries."""
    (tmp_path / "checks.py").write_text(CHECKS)
    (tmp_path / "limits.py").write_text("SCALE = 2")
    tonight = write(tmp_path / "new.jsonl", sentences(4, 3), [1, 50, 36, 35])
    return {
        "custom_scores": {"retried": "checks:retries"},
        "calibration": write(tmp_path / "dev.jsonl", sentences(39, 2)),
        "datasets": {"new": {"path": tonight, "keep": ["retries"], "by": "lang"}},
        "flag": {"rate": 0.1},
        "resources": {"executor": "local"},
        "output": str(tmp_path / "out"),
    }


def saved(job):
    path = Path(job["output"]).with_name("job.json")
    path.write_text(json.dumps(job))
    return str(path)


def run(job):
    return raybatch.run(saved(job))


def test_a_function_beside_the_job_is_calibrated_flagged_and_sliced_with_no_model(job):
    report = run(job)
    rows = scores(job["output"])
    assert rows["retried"].to_pylist() == [2, 100, 72, 70]
    assert rows["p_value"].to_pylist() == pytest.approx([39 / 40, 1 / 40, 4 / 40, 5 / 40])
    assert rows["flagged"].to_pylist() == [False, True, True, False]
    slices = report["slices"]["new"]
    assert {entry["value"]: entry["flagged"] for entry in slices} == {"a": 1, "b": 1}
    assert not {"checks", "limits"} & sys.modules.keys()


def test_a_calibration_rows_text_is_judged_by_its_own_kept_column(job, tmp_path):
    write(tmp_path / "new.jsonl", sentences(39, 2)[:1] * 2, [0, 99])
    run(job)
    assert scores(job["output"])["flagged"].to_pylist() == [False, True]


def test_values_are_stored_until_the_code_or_a_kept_column_changes(job, tmp_path):
    def again():
        (tmp_path / "calls").unlink(missing_ok=True)
        computed = run(job)["datasets"]["new"]["computed"]
        return computed, scores(job["output"])["retried"].to_pylist()

    again()
    (tmp_path / "checks.py").write_text(CHECKS + "# a comment")
    assert again() == (0, [2, 100, 72, 70])
    assert not (tmp_path / "calls").exists()
    (tmp_path / "limits.py").write_text("SCALE = 3")
    assert again() == (4, [3, 150, 108, 105])
    write(tmp_path / "new.jsonl", sentences(4, 3), [2, 50, 36, 35])
    assert again() == (4, [6, 150, 108, 105])
    write(tmp_path / "dev.jsonl", sentences(39, 2), range(100, 139))
    again()
    assert scores(job["output"])["p_value"].to_pylist() == [1] * 4


def test_a_row_that_the_function_fails_on_is_kept_marked_and_counted(job, tmp_path):
    texts = [*sentences(40, 3), "boom with a secret", "nan", "none", "word", "inf", "dropped", None]
    write(tmp_path / "new.jsonl", texts)
    report = run(job | {"custom_scores": {"fussy": "checks:fussy"}})
    rows = scores(job["output"])
    assert rows["fussy"].to_pylist() == [*map(len, texts[:40]), *[None] * 7]
    assert rows["error"][40].as_py() == "fussy raised RuntimeError at line 18 of checks.py"
    assert report["datasets"]["new"]["failed"] == 7
    assert not any(b"sk-123" in content for content in contents(job["output"]).values())

    job["custom_scores"]["fussy"] = "checks:fussy"
    report = run(job)
    assert scores(job["output"])["retried"].null_count == report["datasets"]["new"]["failed"] == 1
    assert report["datasets"]["new"]["missing"]["scores"] == {"fussy": 6}


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ({"mine": "checks.retries"}, "top level of a module"),
        ({"mine": "absent:f"}, "no module absent in"),
        ({"mine": "checks:absent"}, "no attribute 'absent'"),
        ({"mine": "checks:number"}, "not a function"),
        ({"mine": "checks:short"}, "returned 1 values for 4 rows"),
        ({"mine": "checks:mean"}, "not a number a row"),
        ({"mine": "checks:words"}, "type `str`"),
        ({"mine": "checks:broken"}, "NameError at line"),
        ({"mine": "checks:leaves"}, "SystemExit"),
        ({"mine": "checks:length"}, "a column `output` that the rows lack"),
        ({"my score": "checks:retries"}, "a score's name"),
        ({"retries": "checks:retries"}, "its own column `retries`"),
        *(({n: "checks:retries"}, "has that name") for n in ("ood", "ood_topic", "Text", "groups")),
    ],
)
def test_plan_refuses_a_bad_declaration(job, cli, declared, cause):
    result = cli("plan", saved(job | {"custom_scores": declared}))
    assert result.exit_code == 2
    assert cause in " ".join(result.output.split())


def test_it_is_compared_by_auroc_and_read_by_p_error(job, tmp_path):
    draw = random.Random(0)
    rated = [
        {"text": text, "answer": "yes", "retries": (n := draw.randrange(40)), "correct": n < 25}
        for text in sentences(200, 4)
    ]
    odd = write(tmp_path / "odd.jsonl", sentences(3, 5), [3, 40, 60])
    job["datasets"]["new"] |= {"output": "answer", "domain": "in"}
    job["datasets"]["odd"] = job["datasets"]["new"] | {"path": odd, "domain": "out"}
    report = raybatch.run(
        job | {"rated": {"table": rated, "output": "answer"}, "code": str(tmp_path)}
    )
    [auroc] = [entry["auroc"] for entry in report["detection"] if entry["score"] == "retried"]
    assert auroc == pytest.approx(roc_auc_score([0] * 4 + [1] * 3, [1, 50, 36, 35, 3, 40, 60]))
    low, *high = scores(job["output"])["p_error"].to_pylist()
    assert low < 0.2 < 0.8 < min(high)


def test_it_reads_the_models_answers_and_a_dry_run_needs_only_the_model(
    job, cli, tmp_path, tiny_members
):
    job |= {"model": tiny_members[0], "generation": {"beams": 1, "max_new_tokens": 4}}
    job |= {"fit": write(tmp_path / "fit.jsonl", sentences(20, 1)), "report": {"examples": 0}}
    run(job | {"custom_scores": {"length": "checks:length"}, "scores": ["md_enc", "msp", "length"]})
    rows = scores(job["output"])
    assert rows["length"].to_pylist() == list(map(len, rows["output"].to_pylist()))

    (tmp_path / "imported").unlink()
    (tmp_path / "unseen.jsonl").write_text('{"text": "a text that no run has seen"}')
    result = cli("accept", job["output"], "--rows", str(tmp_path / "unseen.jsonl"), "--dry-run")
    assert result.exit_code == 0 and "cannot" not in result.stderr
    assert not (tmp_path / "imported").exists()


def test_reading_or_editing_a_folder_imports_nothing(job, cli, tmp_path, monkeypatch):
    run(job)
    (tmp_path / "imported").unlink()
    monkeypatch.syspath_prepend(tmp_path)
    text, out = sentences(4, 3)[1], job["output"]
    for command in (["rows", out, "--flagged"], ["report", out], ["compare", out, out]):
        assert cli(*command).exit_code == 0
    assert raybatch.open(out).rows(top=1)["retried"].to_pylist() == [100]
    assert "retried" in raybatch.open(out)._repr_html_()
    assert cli("accept", out, "--rows", str(tmp_path / "new.jsonl"), "--dry-run").exit_code == 0
    assert cli("forget", out, "--text", text).exit_code == 0
    assert not (tmp_path / "imported").exists()
    assert not any(text.encode() in content for content in contents(out).values())
    run(job)
    assert scores(out)["retried"].to_pylist() == [2, 72, 70]


def test_a_saved_detector_runs_only_code_that_is_named_again_and_unchanged(
    job, tmp_path, monkeypatch
):
    run(job)
    (tmp_path / "imported").unlink()
    monkeypatch.syspath_prepend(tmp_path)
    folder, rows = f"{job['output']}/detector", {"text": ["a", "b"], "retries": [1, 50]}
    again = {key: job[key] for key in ("datasets", "resources")}
    again |= {"detector": folder, "output": str(tmp_path / "again")}
    for use in (partial(raybatch.Detector.load, folder, code=tmp_path), partial(run, again)):
        with pytest.raises(raybatch.JobError, match=r'name it again.*"checks:retries"'):
            use()
    named = {"custom_scores": job["custom_scores"]}
    detector = raybatch.Detector.load(folder, **named)
    assert not (tmp_path / "imported").exists()
    run(again | named)
    assert scores(tmp_path / "again") == scores(job["output"])

    (tmp_path / "limits.py").write_text("SCALE = 3")
    with pytest.raises(raybatch.JobError, match="other code than checks:retries"):
        raybatch.Detector.load(folder, **named)
    table = pickle.loads(pickle.dumps(detector)).score(rows)
    assert (table["retried"].to_pylist(), table["flagged"].to_pylist()) == ([2, 100], [False, True])
    assert "a column `retries`" in detector.score(["a"])["error"][0].as_py()


def test_a_notebooks_function_is_known_by_its_code_and_the_values_that_it_names(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))

    def digest_after(cell):
        exec(cell, vars(notebook))
        return find_function("__main__:hits", None).digest

    first = digest_after(
        "WORDS = {'a', 'b'}\n"
        "def count(text): return sum(word in text for word in WORDS)\n"
        "def hits(rows): return [count(text) for text in rows['text'].to_pylist()]"
    )
    assert digest_after("unrelated = 1") == first
    detector = raybatch.Detector.fit(sentences(9, 1), custom_scores={"hits": notebook.hits})
    assert detector.score(["ab", "b", "c"])["hits"].to_pylist() == [2, 1, 0]
    assert len({first, digest_after("WORDS.add('c')"), digest_after("def count(t): return 0")}) == 3


def test_a_wrapper_is_not_taken_for_the_function_whose_name_it_has():
    negated = wraps(textwrap.dedent)(lambda rows: [-1] * len(rows))
    with pytest.raises(raybatch.JobError, match="another function than textwrap:dedent"):
        raybatch.Detector.fit(sentences(9, 1), custom_scores={"negated": negated})


def test_a_package_goes_with_what_it_imports_and_needs_its_files_no_more(tmp_path):
    modules = {
        "team/scores/__init__.py": "",
        "team/scores/size.py": """
            from . import units
            def size(rows):
                from ..offsets import OFFSET
                return [len(rows) * units.UNIT + OFFSET]
        """,
        "team/scores/units.py": "UNIT = 10",
        "team/offsets.py": "OFFSET = 1",
        "team/keys.py": "KEY = 'never imported'",
    }
    for name, source in modules.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source))
    sent = pickle.dumps(find_function("team.scores.size:size", str(tmp_path)))
    shutil.rmtree(tmp_path / "team")
    assert b"never imported" not in sent
    with pickle.loads(sent).loaded() as size:
        assert size(pa.table({"text": ["a"]})) == [11]
