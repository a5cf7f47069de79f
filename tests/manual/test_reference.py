"""The generated pages and the job file's JSON Schema."""

import json
import re
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from raybatch.config.loading import read_job
from raybatch.errors import JobError
from raybatch.report.schema import Report
from tools import docstrings, reference

ROOT = Path(__file__).parents[2]
SCHEMA = json.loads((reference.FOLDER / "job.schema.json").read_text(encoding="utf-8"))
WHOLE = {"model": "t5", "datasets": {"a": "a.csv"}}


def verdicts(text, folder):
    """The loader's and the schema's, on a job that is made whole where it lacks a key."""
    lacking = {key: value for key, value in WHOLE.items() if key not in yaml.safe_load(text)}
    (path := folder / "job.yaml").write_text(f"{text}\n{yaml.dump(lacking) if lacking else ''}")
    by_schema = Draft202012Validator(SCHEMA).is_valid(yaml.safe_load(path.read_text()))
    try:
        read_job(path)
    except JobError:
        return False, by_schema
    return True, by_schema


def test_the_committed_reference_is_that_of_the_code():
    committed = {p.name: p.read_text(encoding="utf-8") for p in reference.FOLDER.iterdir()}
    stale = [name for name, text in reference.contents().items() if committed.pop(name, "") != text]
    assert not stale and not committed, "run `make docs`"


def test_a_field_is_described_by_the_base_that_declares_it():
    assert "columns that it is made of" in docstrings.of_fields(Report)["parts"]


def test_the_schema_is_a_valid_one():
    Draft202012Validator.check_schema(SCHEMA)


@pytest.mark.parametrize("path", sorted(ROOT.glob("jobs/*.yaml")), ids=lambda path: path.name)
def test_the_schema_accepts_the_shipped_jobs(path):
    Draft202012Validator(SCHEMA).validate(yaml.safe_load(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    "text",
    [
        "classifier: org/name",
        "fit: [a.csv, b.csv]",
        "rated: a.csv",
        "scores: all",
        "custom_scores: {mine: 'checks:mine'}\nscores: [ood, mine]\nflag: {score: mine}",
        "scores: [ood, pe_t_mi]",
        "flag: {score: null, rate: 1e-2}",
        "alert:",
        "model: {name: 007, revision: 1.5, chat: 'yes', max_input_tokens: '64'}",
        "groups: 0",
        "generation: {beams: 1, max_new_tokens: null, length_penalty: 0.6}",
        "resources: {actors: auto, members_per_actor: 2}",
        "datasets: {a: {path: a.csv, text: no, by: country, keep: queue}}",
        "datasets: {a: {path: [a.csv], by: [x, 2], keep: [queue, {theirs: error}]}}",
        "datasets: {a: &a {path: a.csv, keep: {theirs: error}}, b: {<<: *a}, c: {permute: a}}",
    ],
)
def test_the_schema_accepts_the_short_forms_that_the_loader_does(text, tmp_path):
    assert verdicts(text, tmp_path) == (True, True)


@pytest.mark.parametrize(
    "text",
    [
        "modle: t5",
        "model: {name: t5, promt: x}",
        "classifier: {revision: main}",
        "scores: [odd]",
        "scores: []",
        "flag: {rate: 2}",
        "flag: {score: odd}",
        "precision: float16",
        "groups: perhaps",
        "shard_rows: many",
        "resources: {actors: 0}",
        "fit: {table: [a, b]}",
        "datasets: {a: {path: a.csv, correct: x}}",
    ],
)
def test_the_schema_refuses_the_mistakes_that_the_loader_does(text, tmp_path):
    assert verdicts(text, tmp_path) == (False, False)


def test_every_key_has_an_example_that_sets_it():
    """The next test loads each of them."""
    page = (reference.FOLDER / "job.md").read_text(encoding="utf-8")
    entries = re.findall(r"^####? `(\S+)`\n(.*?)(?=^##|\Z)", page, re.M | re.S)
    assert len(entries) > 100
    lacking = [
        key
        for key, entry in entries
        if not re.search(rf"^```yaml\n.*\b{key.split('.')[-1]}: ", entry, re.M)
    ]
    assert lacking == ["table"], "give the key's `Field` its `examples`"  # it is for Python only


def test_the_schema_has_the_examples():
    keys = SCHEMA["properties"]
    assert (keys["seed"]["examples"], keys["scores"]["examples"]) == ([1], [["ood", "msp"]])


def test_the_manuals_pieces_of_jobs_are_valid(tmp_path):
    for page in ROOT.glob("docs/**/*.md"):
        for text in re.findall(r"^```yaml\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
            if isinstance(yaml.safe_load(text), dict):
                assert verdicts(text, tmp_path) == (True, True), f"{page.name}: {text}"
