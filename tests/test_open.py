import datetime
import json
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import raybatch
from tests import old_folders
from tests.jobs import finish

HOSTILE = '"></iframe></pre><script>alert(1)</script><style>*{color:red}</style>\x1b[31m'


def logs(count, surprise):
    return [
        {
            "id": n,
            "text": f"question {n} of {count} {HOSTILE * (n == 3)}",
            "logprobs": [-surprise * (n + 1)],
            "lang": ("en", "fr", HOSTILE)[n % 3],
            "at": f"2026-03-0{1 + n % 2}",
        }
        for n in range(count)
    ]


@pytest.fixture
def job(tmp_path):
    """Of 12 rows, those from the id 3 on are flagged."""
    tonight = {"table": logs(12, 1), "logprobs": "logprobs", "by": "lang", "time": "at"}
    job = {
        "calibration": {"table": logs(39, 0.1), "logprobs": "logprobs"},
        "datasets": {"<b>tonight": tonight},
        "flag": {"rate": 0.1},
        "resources": {"executor": "local"},
        "output": str(tmp_path / "out"),
    }
    raybatch.run(job)
    return job


def parsed(html):
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html)
    return tags


def test_it_gives_the_report_and_the_commands_rows(job, cli, tmp_path):
    opened = raybatch.open(tmp_path / "out")
    assert opened.report == json.loads(Path(job["output"], "report.json").read_text())

    def ids(**filters):
        return opened.rows(**filters)["id"].to_pylist()

    assert ids(flagged=True) == list(range(11, 2, -1))
    assert ids(slice={"lang": "fr"}) == ids(slice="lang=fr") == [10, 7, 4, 1]
    assert ids(slice="lang=fr", day=datetime.date(2026, 3, 2)) == [7, 1]
    assert ids(slice={"id": np.array([1, 2])}) == [2, 1]
    with pytest.raises(raybatch.JobError, match="no value of `lang`"):
        ids(slice={"lang": []})
    assert ids(sort="id", ascending=True, top=2) == [0, 1]
    cli("rows", job["output"], "--flagged", "--slice", "lang=fr", "-o", f"{tmp_path}/rows.parquet")
    written = pq.read_table(tmp_path / "rows.parquet")
    assert opened.rows(flagged=True, slice="lang=fr").to_pylist() == written.to_pylist()
    with pytest.raises(raybatch.JobError, match="no dataset 'other'"):
        opened.rows(dataset="other")


def test_it_follows_the_folder_and_refuses_one_with_no_run(job, tmp_path):
    opened = raybatch.open(job["output"])
    job["datasets"]["<b>tonight"]["table"] = logs(5, 1)
    assert raybatch.run(job)["run"] == opened.report["run"]
    assert "5 rows, 2 flagged" in repr(opened)
    with pytest.raises(raybatch.JobError):
        raybatch.open(tmp_path / "nowhere")


def test_the_notebook_view_keeps_texts_as_text_and_its_style_to_itself(job):
    Path(job["output"], "report.html").write_text("<script>planted</script>")
    opened = raybatch.open(job["output"])
    tags = parsed(view := opened._repr_html_())
    assert [tag for tag, _ in tags] == ["div", "pre", "iframe"]
    frame = tags[-1][1]
    assert "allow-same-origin" not in frame["sandbox"]
    assert "&lt;script&gt;alert(1)" in frame["srcdoc"] and "<script>alert" not in frame["srcdoc"]
    assert "planted" not in view and "\x1b" not in view + repr(opened)
    assert opened.report["verdict"]["sentence"][:20] in repr(opened)


@pytest.mark.slow
def test_it_needs_neither_torch_nor_ray(job):
    program = (
        "import sys, raybatch; opened = raybatch.open(sys.argv[1]); opened._repr_html_();"
        "print(len(opened.rows()), {'torch', 'ray'} & sys.modules.keys())"
    )
    assert finish([sys.executable, "-c", program, job["output"]]).stdout.split() == ["12", "set()"]


def test_a_folder_of_an_earlier_release_opens_and_stays_as_it_is(tmp_path):
    before = old_folders.files_in(root := old_folders.unpack("continued", tmp_path))
    opened, written = raybatch.open(root / "out"), json.loads(before["report.json"])
    assert opened.report["verdict"] == written["verdict"]
    assert len(opened.rows()) == len(old_folders.rows(root))
    assert "<iframe" in opened._repr_html_()
    assert old_folders.files_in(root) == before
