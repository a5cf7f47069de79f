"""The commands that look at a job before it runs, or at its output during and after."""

from dataclasses import asdict, astuple
from typing import TYPE_CHECKING, Any

import click

from raybatch.cli.options import JsonCommand, date_option, json_option, output_option, set_option
from raybatch.text import shortened

if TYPE_CHECKING:
    from raybatch.store.output import Output, Status

# What a pass is for if no score needs it.
_COLUMNS = {"encoder": "(embeddings)", "classes": "(prediction)", "characters": "(patching)"}


@click.command(cls=JsonCommand)
@click.argument("job")
@output_option
@set_option
@date_option
@json_option
def plan(
    job: str, output: str | None, overrides: tuple[str, ...], date: str | None, as_json: bool
) -> tuple[Any, int]:
    """Check JOB and say what a run would compute, why, and about how much disk it would add.

    For a log, shows its shape and what was understood of its first rows.
    Counts the requests to a served model, and makes none.
    Loads no weights, starts no Ray and writes nothing to the output folder.
    """
    from raybatch.commands.preview import preview
    from raybatch.config import load_job
    from raybatch.report.render.console import say, show_table
    from raybatch.report.wording import size

    found = preview(load_job(job, overrides, output), date)
    added = sum(found.added_bytes.values())
    if as_json:
        return asdict(found) | {"added_bytes": {"total": added, **found.added_bytes}}, 0
    for sentence in found.detected:
        say(sentence)
    for log in found.logs:
        say(f"The shape of {log.name}: {log.shape}")
        rows = (
            [
                r.id,
                _brief(r.question),
                _brief(r.answer) or f"({r.error or 'none'})",
                r.logprobs,
                r.samples,
            ]
            for r in log.rows
        )
        show_table(["id", "question", "answer", "logprobs", "samples"], rows, text_columns=3)
    passes = [[p.name, p.why, ", ".join(p.scores) or _COLUMNS.get(p.name)] for p in found.passes]
    if passes:
        show_table(["pass", "computes", "for the scores"], passes, text_columns=3)
    show_table(
        ["corpus", "rows", "to compute", "to reuse", "unreadable"], map(astuple, found.corpora)
    )
    say(f"Model: {found.model}, at precision {found.precision}")
    say(f"Detector: {found.detector}")
    say(f"Actors: {found.actors}")
    if found.most_requests:
        more = f", or {found.most_requests:,} if the server gives only one sample a request"
        say(f"Requests: {found.requests:,}{more * (found.most_requests > found.requests)}")
    parts = ", ".join(f"{part} {size(count)}" for part, count in found.added_bytes.items())
    say(f"Disk: the run writes about {size(added)} ({parts})")
    if found.warning:
        click.echo(f"Warning: {found.warning}", err=True)
    return None, 0


def _brief(text: str | None) -> str:
    return shortened(" ".join((text or "").split()), 60)


@click.command(cls=JsonCommand)
@click.argument("output", metavar="OUT")
@click.option(
    "--check",
    is_flag=True,
    help="Exit with the status of the last run that ended, or with 1 if it was killed.",
)
@json_option
def status(output: str, check: bool, as_json: bool) -> tuple[Any, int]:
    """Show how far the run in the output folder OUT has come, and the disk that OUT takes."""
    from raybatch import files
    from raybatch.opening import read_status
    from raybatch.report.render.console import show_table
    from raybatch.report.wording import size
    from raybatch.store.output import Output
    from raybatch.store.usage import disk_usage

    folder = Output(files.absolute(output, "."))
    found, disk = read_status(folder), disk_usage(folder)
    if not as_json:
        _print_state(found, folder)
        parts = [*disk["parts"].items(), ("in all", disk)]
        show_table(["disk", "files", "size"], ([n, p["files"], size(p["bytes"])] for n, p in parts))
    document = {
        "state": found.state,
        "exit_status": found.exit_status,
        **{key: found.manifest.get(key) for key in ("run", "date", "started", "ended")},
        "error": (found.refusal or found.manifest).get("error"),
        "activity": found.holder and found.holder.activity,
        **{key: (found.report or {}).get(key) for key in ("verdict", "alerts", "datasets")},
        "disk": disk,
    }
    return document, found.exit_status if check else 0


def _print_state(found: "Status", folder: "Output") -> None:
    from raybatch.report.render.console import say, show
    from raybatch.report.render.terminal import LABELS
    from raybatch.report.render.terminal_tables import datasets_table

    manifest, holder = found.manifest, found.holder
    if refusal := found.refusal:
        say(f"The last run was refused at {refusal['at']}: {refusal['error']}\nThe one before it:")
    if holder:
        since = manifest.get("started", "a moment ago")
        say(f"State: running since {since}, as process {holder.pid} on {holder.host}")
        say(f"Now: {holder.activity}\n")
    elif found.report:
        date, ended = manifest.get("date", ""), manifest["ended"] or ""
        say(f"State: done at {ended}{'' if ended.startswith(date) else f', for {date}'}")
        verdict = found.report["verdict"]
        say(f"{LABELS[verdict['level']]}{verdict['sentence']}\n")
        show(datasets_table(found.report, list(found.report["datasets"])))
        say()
    else:
        if manifest["error"]:
            say(f"State: failed. {manifest['error']}")
        else:
            say(f"State: interrupted. The run of {manifest['started']} is no longer alive.")
        say("What it computed is kept for the next run.")
        if run := manifest.get("run"):
            say(f"Its log is {folder.log(run)}")
        say()


@click.command()
@click.argument("output", metavar="OUT")
def report(output: str) -> None:
    """Draw the reports of the output folder OUT again, from its stored scores.

    Writes report.html and report.json, and prints the findings. Needs no corpus and no models,
    and starts no Ray.
    """
    from raybatch import files
    from raybatch.commands.redraw import redraw
    from raybatch.report.render.terminal import print_report
    from raybatch.store.output import Output

    folder = files.absolute(output, ".")
    print_report(redraw(Output(folder)), folder)
