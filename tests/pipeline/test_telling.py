"""`metrics.prom` and the webhook."""

import json
import logging
import shlex
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import pytest
from prometheus_client.parser import text_string_to_metric_families

import raybatch
from raybatch.pipeline import webhook
from tests.jobs import contents
from tests.logs import write_rows
from tests.report.synthetic import Folder, Made

NAME = 'a"<!channel>&'


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append(json.loads(body)["text"])
        self.server.requests.append((self.path, self.headers["Proxy-Authorization"]))
        if self.server.status is None:
            self.server.ended.wait()
            return
        self.send_response(next(self.server.refusals, self.server.status), self.path)
        self.send_header("Location", self.path)
        self.send_header("Retry-After", self.server.retry_after)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as server:
        server.posts, server.status, server.ended = [], 200, threading.Event()
        server.requests, server.refusals, server.retry_after = [], iter(()), "0"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{server.server_port}/SECRET")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(webhook, "WAITS_S", (0, 0, 0))
        yield server
        server.ended.set()
        server.shutdown()


@pytest.fixture
def alerting(tmp_path):
    rows = [{"text": f"PRIVATE {n}", "lp": [-value]} for n, value in enumerate([9, 9, 9, 0.001])]
    calibration = [{"text": f"row {n}", "lp": [-n / 100]} for n in range(1, 100)]
    path = write_rows(tmp_path / "logs.jsonl", [*rows, {"text": None}])
    return {
        "calibration": {"table": calibration, "logprobs": "lp"},
        "datasets": {NAME: {"path": path, "logprobs": "lp"}},
        "alert": {"over": "new", "flagged_share": 0.5, "webhook_env": "HOOK"},
        "output": str(tmp_path / "out"),
    }


def metrics(job):
    families = text_string_to_metric_families(Path(job["output"], "metrics.prom").read_text())
    samples = [sample for family in families for sample in family.samples]
    assert {s.labels.get("dataset", NAME) for s in samples} == {NAME}
    found = {("alert", s.labels["kind"]): s.value for s in samples if "kind" in s.labels}
    return found | {s.name.removeprefix("raybatch_"): s.value for s in samples}


def fail(job):
    with (
        patch("raybatch.pipeline.commit.stage_report", side_effect=ValueError("PRIVATE")),
        pytest.raises(raybatch.RunError),
    ):
        raybatch.run(job)


def test_metrics_have_the_runs_figures_and_a_failure_keeps_the_last_success(alerting, hook):
    raybatch.run(alerting)
    found = metrics(alerting)
    expected = {"last_run_success": 1, "rows": 5, "failed_rows": 1, "new_flagged_rows": 3}
    expected |= {"new_flagged_share": 0.75, "flagged_share": 0.75}
    assert expected.items() <= found.items()
    assert (found["alert", "flagged_share"], found["alert", "min_rows"]) == (1, 0)
    assert found["mean_percentile"] == pytest.approx(0.75, abs=0.01)
    for _ in range(2):
        fail(alerting)
        after = metrics(alerting)
        assert after["last_run_success"] == 0 and "rows" not in after
        assert after["last_success_timestamp_seconds"] == found["last_run_timestamp_seconds"]


def test_an_alert_a_failure_and_a_refusal_are_posted_with_no_text_and_no_markup(alerting, hook):
    raybatch.run(alerting, overrides=["alert.flagged_share=0.9", "alert.standard=false"])
    assert hook.posts == []
    raybatch.run(alerting)
    fail(alerting)
    for wrong in ("sheard_rows=1", "calibration.logprobs=nope"):
        with pytest.raises(raybatch.JobError):
            raybatch.run(alerting, overrides=[wrong])
    alert, failure, *refusals = hook.posts
    assert "&lt;!channel&gt;&amp;" in alert and f"raybatch rows {alerting['output']}" in alert
    assert "run failed" in failure and ["was refused" in text for text in refusals] == [True] * 2
    assert not any("PRIVATE" in text or "<" in text for text in hook.posts)


@pytest.mark.parametrize("fault", [500, 302, None, "dead", "spaced", "file", "unset"])
def test_a_faulty_webhook_is_a_warning_that_never_shows_its_url(
    alerting, hook, fault, monkeypatch, caplog
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setattr(webhook, "TIMEOUT_S", 0.2)
    hook.status = fault
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{closed.getsockname()[1]}/SECRET"
        urls = {"dead": dead, "spaced": f"{dead} x", "file": "file:///SECRET", "unset": ""}
        if fault in urls:
            monkeypatch.setenv("HOOK", urls[fault])
        assert raybatch.run(alerting)["alerts"]
    [warning] = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert "HOOK" in warning and "SECRET" not in caplog.text and "127.0" not in caplog.text
    assert not any(b"SECRET" in content for content in contents(alerting["output"]).values())


@pytest.mark.parametrize(
    ("answers", "posts", "warning"),
    [([429, 503], 3, None), ([500] * 9, 4, "status 500"), ([404], 1, "404"), ([307], 1, "307")],
)
def test_only_a_429_or_a_5xx_is_tried_again(hook, answers, posts, warning, caplog):
    caplog.set_level(logging.DEBUG)
    hook.refusals = iter(answers)
    webhook.post_failure("HOOK", None, raybatch.RunError("It broke."))
    assert hook.posts == ["raybatch run failed: It broke."] * posts
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize(("header", "wait"), [("7", 7), ("3600", 10), ("soon", 0)])
def test_a_post_is_tried_again_however_long_the_webhook_asks_to_wait(hook, header, wait):
    hook.refusals, hook.retry_after = iter([429]), header
    with patch.object(webhook, "time") as clock:
        webhook.post_failure("HOOK", None, raybatch.RunError("It broke."))
    clock.sleep.assert_called_once_with(wait)
    assert len(hook.posts) == 2


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_post_goes_through_the_environments_proxy_unless_that_is_ruled_out(
    hook, scheme, monkeypatch
):
    address = f"127.0.0.1:{hook.server_port}"
    monkeypatch.setenv("http_proxy", f"{scheme}me:p%40ss@{address}")
    for no_proxy in ("localhost", "127.0.0.1"):
        monkeypatch.setenv("no_proxy", no_proxy)
        webhook.post_failure("HOOK", None, raybatch.RunError("It broke."))
    assert hook.requests == [(f"http://{address}/SECRET", "Basic bWU6cEBzcw=="), ("/SECRET", None)]


def test_the_next_command_is_the_findings_and_survives_a_shell(hook, tmp_path):
    out = tmp_path / "it's; $HOME"
    report = Folder(out, {"a b": Made(strange=50)}, alert={"flagged_share": 0.1}).report()
    webhook.post_alert("HOOK", str(out), report)
    command = hook.posts[0].rpartition("\nNext: ")[2]
    assert command == report["findings"][0]["next_command"]
    options = ["--dataset", "a b", "--flagged", "-o", "flagged.csv"]
    assert shlex.split(command) == ["raybatch", "rows", str(out), *options]


def test_the_options_of_the_output_folders_uri_are_not_posted(hook):
    webhook.post_failure("HOOK", "s3://bucket/my out?token=KEY", raybatch.RunError("It broke."))
    assert hook.posts[0].splitlines()[1:] == [
        "Output: s3://bucket/my out",
        "Next: raybatch status 's3://bucket/my out'",
    ]
