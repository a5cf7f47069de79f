"""Telling someone of an alert or a failure, in the JSON that Slack's incoming webhooks take.

The URL is a secret. Libraries quote it in their errors, so of those only the type is ever shown.
"""

import html
import json
import logging
import os
import shlex
import threading
import urllib.request

from raybatch.errors import JobError, RaybatchError
from raybatch.report import Report
from raybatch.text import printable, shortened

log = logging.getLogger("raybatch")

TIMEOUT_S = 5
MOST_CHARACTERS = 2000  # of a verdict or an error


def check_variable(variable: str | None) -> None:
    """At the start of a run, and not first on the night of an alert."""
    if variable and not _url(variable):
        fault = "holds no http or https URL" if os.environ.get(variable) else "is not set"
        log.warning("%s, which `alert.webhook_env` names, %s. Nothing is posted.", variable, fault)


def post_alert(variable: str | None, folder: str, report: Report) -> None:
    alert = report["alerts"][0]
    command = ["rows", folder, "--dataset", alert["dataset"], "--top", "20"]
    command += ["--new"] * (report["limits"]["over"] == "new")
    if alert["kind"] == "flagged_share":
        command.append("--flagged")
    elif alert["kind"] == "group_share":
        sizes = {str(group["id"]): group["rows"] for group in report["groups"][alert["dataset"]]}
        sizes = report["arrivals"][alert["dataset"]]["groups"] if "--new" in command else sizes
        command += ["--group", max(sizes, key=sizes.__getitem__)]
    elif alert["kind"] in ("min_rows", "failed_share"):
        command = ["report", folder]
    verdict, alerted = report["verdict"], {alert["dataset"] for alert in report["alerts"]}
    others = (c["sentence"] for c in verdict["concerns"] if c["dataset"] in alerted)
    lines = [verdict["sentence"], *(other for other in others if other not in verdict["sentence"])]
    _post(variable, "alert: " + "\n".join(lines), folder, command)


def post_failure(variable: str | None, folder: str | None, error: BaseException) -> None:
    if isinstance(error, RaybatchError):
        cause = error.recorded
    elif isinstance(error, OSError):
        cause = str(error)
    elif isinstance(error, Exception):
        cause = f"Unexpected {type(error).__name__}."  # its message may quote a row
    else:
        cause = "It was interrupted."
    ending = "was refused" if isinstance(error, JobError) else "failed"
    _post(variable, f"run {ending}: {cause}", folder, ["status", folder or ""])


def _url(variable: str | None) -> str | None:
    url = os.environ.get(variable or "", "").strip()
    return url if url.lower().startswith(("http://", "https://")) else None


def _post(variable: str | None, news: str, folder: str | None, command: list[str]) -> None:
    if not (url := _url(variable)):
        return
    text = f"raybatch {shortened(news, MOST_CHARACTERS)}"
    if folder:
        text += f"\nOutput: {folder}\nNext: raybatch {shlex.join(command)}"
    plain = {"mrkdwn": False, "unfurl_links": False, "unfurl_media": False}
    body = json.dumps({"text": html.escape(printable(text), quote=False), **plain}).encode()
    faults: list[str | None] = [f"no answer in {TIMEOUT_S:g} s"]
    # A socket's timeout bounds neither the look-up of a name nor an answer that trickles.
    sender = threading.Thread(target=lambda: faults.append(_send(url, body)), daemon=True)
    sender.start()
    sender.join(TIMEOUT_S)
    if faults[-1]:
        log.warning("Cannot post to the webhook in %s: %s.", variable, faults[-1])


def _send(url: str, body: bytes) -> str | None:
    """What went wrong, if anything."""
    opener = urllib.request.OpenerDirector()  # the default one follows a redirect, without the body
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    try:
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        with opener.open(request, timeout=TIMEOUT_S) as response:
            return f"HTTP status {response.status}" if response.status >= 300 else None
    except Exception as error:  # noqa: BLE001 (no fault of a webhook may change how a run ends)
        cause = getattr(error, "reason", None)
        return type(cause if isinstance(cause, Exception) else error).__name__
