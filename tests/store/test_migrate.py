"""Folders of earlier commits open whole. The expected values are what d813e8d answered on them."""

import itertools
import json
import re
import shutil
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raybatch import files
from raybatch.commands.redraw import redraw
from raybatch.opening import bring_up_to_date, editing
from raybatch.store.output import Output
from tests.kills import killed_after
from tests.old_folders import (
    FINISHED,
    FIXTURES,
    OF_THE_TEXT,
    TEXTS,
    call,
    expected_rows,
    files_in,
    is_withheld,
    read_json,
    rows,
    unpack,
    without,
)
from tests.servers import s3_server

NEW_FILE = re.compile(
    r"(catalog|catalog\.copy|manifest)\.json|metrics\.prom|(report|reports/.*)\.(json|html)"
    r"|(history|logs)/.*|(detector|detectors/[^/]+)/(detector\.json|\w+\.safetensors)"
    r"|(detectors/[^/]+/)?scores/\w+/(\d{8}\.\w{24}|\w+-[\d-]{10}\.\w{24}-\d)\.parquet"
    r"|(rows|used|accepted|store|examples|groups|forgotten)/([^/]+/)?sha256_\w{24}-\d+\.arrow"
)
# Drift is tested again, on the distinct texts of the new rows.
OF_TODAYS_TESTS = {"verdict", "flagged_p_value", "flagged_of_computed_p_value", "ks", "ks_p_value"}


def convert(root):
    with editing(Output(str(root / "out")), "converting"):
        pass


def score_tables(root):
    folders = [*root.glob("out/scores/*"), *root.glob("out/detectors/*/scores/*")]
    tables = {f.relative_to(root): pq.read_table(f) for f in folders}
    # The names of one date's retained files do not say which comes first.
    return {
        name: (table.schema, sorted(map(str, table.to_pylist()))) for name, table in tables.items()
    }


def assert_holds(report, expected, place="report", but=()):
    """All that `expected` has. A later release may add fields."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            if key not in but:
                assert_holds(report[key], value, f"{place}.{key}", but)
    elif isinstance(expected, list):
        assert len(report) == len(expected), place
        for number, pair in enumerate(zip(report, expected, strict=True)):
            assert_holds(*pair, f"{place}.{number}", but)
    else:
        assert report == (pytest.approx(expected) if isinstance(expected, float) else expected), (
            place
        )


def assert_redrawn(report, old):
    """Some reasons are withheld now, and only new answers are listed for review."""
    for dataset, listed in old.get("review", {}).items():
        new = {row["id"] for row in report["review"][dataset] if row["new"]}
        listed[:] = [row for row in listed if row["id"] in new]
        assert listed
        del report["review"][dataset][len(listed) :]
    for key in ("examples", "flagged_rows", "review"):
        for dataset, listed in old.get(key, {}).items():
            for row, old_row in zip(report[key][dataset], listed, strict=True):
                if is_withheld(row["reason"], old_row["reason"], dataset):
                    if old_row["reason"] == "shuffled words":  # which blamed pairs of words
                        del old_row["words"]
                    old_row["reason"] = ""
    assert_holds(report, old, but=OF_TODAYS_TESTS)


@pytest.mark.parametrize("name", [*FINISHED, "failed"])
def test_the_score_files_stay_the_same_and_no_file_of_format_1_is_left(name, tmp_path):
    root = unpack(name, tmp_path)
    before, old_files = score_tables(root), files_in(root)
    convert(root)
    assert score_tables(root) == before
    new_files = files_in(root)
    assert [name for name in new_files if not NEW_FILE.fullmatch(name)] == []
    assert read_json(root / "out/manifest.json")["format"] == 2  # which d813e8d refuses
    for name, content in old_files.items():
        if re.search(r"(\.html|\.safetensors|detector\.json|\.log|sha256_.*)$", name):
            assert new_files[name] == content
        elif re.fullmatch(r"(history|reports)/.*|report\.json", name):
            lasting = without([json.loads(content)], "checksum", "corpus")[0]
            assert_holds(json.loads(new_files[name]), lasting, name)


@pytest.mark.parametrize("name", FINISHED)
def test_commands_answer_as_they_did_with_no_corpus_and_readers_change_nothing(name, tmp_path):
    root = unpack(name, tmp_path)
    before, report = files_in(root), read_json(root / "expected/last/report.json")
    call("plan", root / "job.yaml", "--date", report["date"])
    shutil.rmtree(root / "corpus")
    for kind, options in {"rows": [], "new": ["--new"], "retained": ["--retained"]}.items():
        if (root / f"expected/last/{kind}.parquet").exists():
            listed, expected = rows(root, *options), expected_rows(root, f"last/{kind}")
            if kind == "retained":  # rows with equal scores come in no set order
                listed, expected = (
                    sorted(without(s, *OF_THE_TEXT), key=str) for s in (listed, expected)
                )
            assert without(listed, *TEXTS) == without(expected, *TEXTS)
            for row, whole in zip(listed, expected, strict=True):
                if is_withheld(row.get("reason"), whole.get("reason"), row.get("dataset")):
                    whole["reason"] = None
                whole["nearest"] = row.get("nearest")  # which d813e8d did not give
                assert not row.get("text") or all(row.get(n) == whole.get(n) for n in TEXTS)
    assert (
        call("accept", root / "out", "--list") == (root / "expected/last/accepted.txt").read_text()
    )
    assert "State: done" in call("status", root / "out", "--check")
    call("compare", root / "out", root / "out")
    assert files_in(root) == before
    assert_redrawn(redraw(Output(str(root / "out"))), report)


def test_every_text_that_the_folder_held_whole_is_given(tmp_path):
    root = unpack("nightly", tmp_path)
    for row, whole in zip(rows(root), expected_rows(root, "last/rows"), strict=True):
        if row["dataset"] != "shuffled" and not row["error"]:  # the others have points
            assert row["text"] == (whole["text"] if len(whole["text"]) <= 400 else None)


def test_a_chat_is_accepted_only_if_all_its_messages_are_known(tmp_path):
    root = unpack("chats", tmp_path)
    (root / "one_turn.jsonl").write_text('{"id": "c3-4"}')
    (root / "three_turns.jsonl").write_text('{"id": "c3-3"}')
    call("accept", root / "out", "--rows", root / "one_turn.jsonl")
    said = call("accept", root / "out", "--rows", root / "three_turns.jsonl", status=2)
    assert "did not store the text" in said


def places_of(root, text):
    def content(name, raw):
        if name.endswith(".arrow"):
            return str(pa.ipc.open_file(raw).read_all().to_pydict())
        return raw.decode(errors="replace")

    return {name for name, raw in files_in(root).items() if text in content(name, raw)}


@pytest.mark.parametrize(
    ("name", "dataset"), [("nightly", "traffic"), ("logged", "logs"), ("early", "plain")]
)
def test_a_row_is_erased_from_an_old_folder(name, dataset, tmp_path):
    root = unpack(name, tmp_path)
    report, before = read_json(root / "out/report.json"), files_in(root)
    groups = report.get("groups", {}).get(dataset)
    text = groups[0]["texts"][0] if groups else report["examples"][dataset][0]["text"]
    assert "report.html" in places_of(root, text)
    call("forget", root / "out", "--text", text, "--check", status=3)
    assert files_in(root) == before
    call("forget", root / "out", "--text", text)
    assert places_of(root, text) == set()
    assert len(rows(root)) == len(expected_rows(root, "last/rows")) - 1
    call("report", root / "out")


def test_a_retained_row_is_erased_by_its_text_though_nothing_has_its_key(tmp_path):
    root = unpack("nightly", tmp_path)
    shutil.rmtree(root / "out/store/used")
    for folder in root.glob("out/store/*-*"):
        shutil.rmtree(folder)
    first = json.loads((root / "corpus/daily/2025-03-01.jsonl").read_text().splitlines()[0])
    call("forget", root / "out", "--text", first["text"])
    left = {row["id"] for row in rows(root, "--retained")}
    assert {r["id"] for r in expected_rows(root, "last/retained")} - left == {"2025-03-01.jsonl:1"}


class Killed(BaseException):
    pass


@pytest.mark.parametrize("name", ["erasing", "format1"])  # the latter's results are renamed
def test_a_kill_at_any_write_move_or_deletion_loses_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    source = FIXTURES / name if name == "format1" else unpack(name, tmp_path / "source")

    def converted(root):
        convert(root)
        catalog = without([read_json(root / "out/catalog.json")], "version", "checksum")
        return catalog, {n: c for n, c in files_in(root).items() if not n.startswith("catalog")}

    def fresh():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        return shutil.copytree(source / "out", tmp_path / "out").parent

    whole, output = converted(fresh()), Output(str(tmp_path / "out"))
    for survived in itertools.count():
        root, calls = fresh(), itertools.count()

        def dying(change, survived=survived, calls=calls):
            def changed(path, *arguments, **options):
                if not re.search(r"\.claims|\.probe", path) and next(calls) >= survived:
                    raise Killed  # and so does all that would tidy up
                change(path, *arguments, **options)

            return changed

        changes = {name: dying(getattr(files, name)) for name in ("publish", "move", "remove")}
        try:
            with patch.multiple(files, **changes), output.lease() as lease:
                bring_up_to_date(output, lease)
            break
        except Killed:
            assert converted(root) == whole
    assert survived > 30


@pytest.mark.parametrize("name", ["nightly", "early"])
def test_status_is_the_same_after_a_kill_that_follows_the_commit(name, tmp_path):
    output = unpack(name, tmp_path) / "out"
    before = call("status", output).partition("disk")[0]
    with killed_after(0, from_commit=True) as attempt:
        convert(tmp_path)
    assert attempt.is_committed and attempt.is_killed
    assert call("status", output).partition("disk")[0] == before


def test_an_erasure_that_was_killed_counts_as_done(tmp_path):
    root = unpack("erasing", tmp_path)
    text = read_json(root / "expected/forgotten.jsonl")["text"]
    assert "report.html" in places_of(root, text)
    expected = without(expected_rows(root, "last/rows"), *TEXTS)
    assert without(rows(root), *TEXTS) == expected
    convert(root)
    assert places_of(root, text) == set()
    assert without(rows(root), *TEXTS) == expected
    assert [name for name in files_in(root) if not NEW_FILE.fullmatch(name)] == []


@pytest.mark.parametrize("name", ["accepted/index.json", "accepted/3.jsonl"])
def test_damaged_accepted_rows_stop_the_conversion(name, tmp_path):
    root = unpack("nightly", tmp_path)
    (root / "out" / name).write_text('{"text": "a"')
    before = files_in(root)
    assert f"{name} is missing or damaged" in call("report", root / "out", status=2)
    assert files_in(root) == before


def test_a_folder_that_lost_its_groups_is_drawn_without_them(tmp_path):
    root = unpack("nightly", tmp_path)
    shutil.rmtree(root / "out" / "groups")
    call("report", root / "out")
    checks = {finding["check"] for finding in read_json(root / "out" / "report.json")["findings"]}
    assert "flagged_share" in checks
    assert "group_share" not in checks


def test_the_commands_refuse_a_folder_whose_last_run_failed(tmp_path):
    said = call("rows", unpack("failed", tmp_path) / "out", status=2)
    assert re.search("failed .No row of the dataset logs.*Run the job again", said)


def test_a_kept_column_keeps_a_name_that_we_use_too(tmp_path):
    root = unpack("logged", tmp_path)
    names = ["id", "flagged", "error", "raybatch_group", "group", "text", "at"]
    times = pa.array([1_000_000_999], pa.timestamp("ns"))
    table = pa.table(
        [["a"], [True], pa.nulls(1, pa.string()), [1], ["theirs"], ["kept"], times], names
    )
    (folder := root / "out/detectors/001-2025-03-01/scores/gone").mkdir(parents=True)
    pq.write_table(table, folder / f"until-2025-03-01.{0:024}-0.parquet")
    convert(root)
    exported = pq.read_table(folder)
    assert exported.drop_columns("at") == table.drop_columns("at")
    assert exported["at"].cast(pa.timestamp("us")).cast(pa.int64()).to_pylist() == [1_000_000]


@pytest.mark.slow
def test_a_folder_in_a_bucket_is_converted_and_drawn():
    old = FIXTURES / "format1" / "out"
    with s3_server() as server:
        output = Output(f"{server.bucket}/out")
        for name, content in files_in(old.parent).items():
            files.publish(output.path(name), content)
        report = redraw(output)
        assert all(NEW_FILE.fullmatch(name) for name, _ in files.sizes_below(output.root))
    before = read_json(old / "report.json")
    assert_holds(report, {key: before[key] for key in ("datasets", "flag", "examples", "run")})
    assert report["drift"]["new"]["earlier"] == []  # a run is not its own past
