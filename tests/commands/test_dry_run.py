"""`accept --dry-run`, held against a real acceptance and the run after it."""

import re
import shlex
import shutil
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raybatch
from tests import old_folders
from tests.commands import support
from tests.jobs import contents, numbers, scores, sentences, write
from tests.logs import write_rows

logs = support.logs

CODES = numbers(60, 0)
SHOUTS = [f"{text.upper()}!? {text.upper()}!?" for text in sentences(30, 5)]


def flagged(output, dataset="new"):
    return {
        row["id"]: row.get("group") for row in scores(output, dataset).to_pylist() if row["flagged"]
    }


def dry_run(cli, output, *options):
    """The ids of the rows that it names, and what it prints. The folder must stay as it is."""
    before, target = contents(output), Path(output).with_name("cleared.parquet")
    result = cli("accept", str(output), *options, "--dry-run", "-o", str(target))
    assert result.exit_code == 0, result.stderr
    assert contents(output) == before
    return set(pq.read_table(target)["id"].to_pylist()), result


def accept_and_run(cli, job, printed):
    """By the command that the dry run ends with. Gives the groups of the rows that it clears."""
    before = flagged(job["output"])
    assert cli(*shlex.split(printed.splitlines()[-1])[1:]).exit_code == 0
    raybatch.run(job)
    after = flagged(job["output"])
    return {id_: group for id_, group in before.items() if id_ not in after}


@pytest.fixture
def chats(job, tmp_path):
    """Rows 0 to 59 are codes, and 60 to 89 shouts. The next 20 are chats with one of each."""
    said = [[text] for text in CODES + SHOUTS] + list(zip(SHOUTS, numbers(20, 1), strict=False))
    said += [[text] for text in sentences(60, 3)]
    rows = [
        {"id": n, "text": [{"role": "user", "content": text} for text in chat]}
        for n, chat in enumerate(said)
    ]
    write(tmp_path / "fit.parquet", sentences(200, 1))
    write(tmp_path / "dev.parquet", sentences(99, 2))
    datasets = {"new": write_rows(tmp_path / "chats.jsonl", rows)}
    return job | {
        "scores": ["ood"],
        "datasets": datasets,
        "shard_rows": 128,
        "flag": {"rate": 0.03},
    }


def listing(tmp_path, ids):
    return "--rows", write_rows(tmp_path / "ids.jsonl", [{"id": id_} for id_ in ids])


def test_it_names_the_rows_that_the_next_run_clears_with_no_corpus_and_no_model(
    chats, cli, tmp_path, model_calls
):
    model = chats["model"]["name"] = shutil.copytree(
        chats["model"]["name"], str(tmp_path / "model")
    )
    raybatch.run(chats)
    for accepted in (range(40), range(60, 80)):  # the second comes on top of the first
        moved = [Path(path) for path in (model, chats["fit"]["path"], chats["datasets"]["new"])]
        moved = {path: path.rename(f"{path}.gone") for path in moved}
        named, result = dry_run(cli, chats["output"], *listing(tmp_path, accepted))
        for path, away in moved.items():
            away.rename(path)
        before, cleared = flagged(chats["output"]), accept_and_run(cli, chats, result.stdout)
        assert named == cleared.keys() and len(named - set(accepted)) >= 5
        assert "Warning" not in result.stderr
        lines = re.findall(r"^new +(\w+) +(\d+) +(\d+) +(\d+) +(\d+) *$", result.stdout, re.M)
        listed = Counter(group for id_, group in cleared.items() if id_ in accepted)
        alike = Counter(cleared.values()) - listed
        assert {line[0]: list(map(int, line[1:])) for line in lines} == {
            str(group or "none"): [n, listed[group], alike[group], n - listed[group] - alike[group]]
            for group, n in Counter(before.values()).items()
        }
        if 0 in accepted:
            assert len(before.keys() - named & set(range(90, 110))) >= 10


def test_texts_that_no_run_has_seen_and_a_job_with_no_sample_of_its_fit_rows(chats, cli, tmp_path):
    chats["scores"] = ["md_enc"]
    raybatch.run(chats)
    options = "--rows", write_rows(tmp_path / "more.jsonl", [{"text": t} for t in numbers(40, 9)])
    away = Path(chats["fit"]["path"]).rename(tmp_path / "gone")
    named, result = dry_run(cli, chats["output"], *options)
    assert not named and "Only the accepted rows are counted" in result.stderr
    away.rename(chats["fit"]["path"])
    named, result = dry_run(cli, chats["output"], *options)
    assert named == accept_and_run(cli, chats, result.stdout).keys() and len(named) >= 30


def test_without_a_model_only_the_rows_themselves_are_cleared(logs, cli):
    raybatch.run(logs)
    named, result = dry_run(cli, "out", "--rows", write_rows("ids.jsonl", [{"id": 1}, {"id": 0}]))
    assert named == {1} and "2 rows would stop 1 of the 3 flagged rows" in result.stdout
    assert cli("accept", "out", "--undo", "--dry-run").exit_code == 2


def test_a_folder_of_the_old_format_stays_as_it_is(cli, tmp_path):
    root = old_folders.unpack("nightly", tmp_path)
    rows = [row for row in old_folders.rows(root, "--flagged") if row["group"] and row["text"]]
    group, dataset = rows[0]["group"], rows[0]["dataset"]
    named, result = dry_run(cli, root / "out", "--group", str(group), "--dataset", dataset)
    assert named >= {
        row["id"] for row in rows if (row["group"], row["dataset"]) == (group, dataset)
    }
    assert "earlier release" in result.stderr
