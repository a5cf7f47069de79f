"""The commands that look at a job before it runs, or at its output during and after."""

from dataclasses import astuple

import click

from raybatch.cli.options import output_option, set_option

# What a pass is for if no score needs it.
_COLUMNS = {"encoder": "(embeddings)", "classes": "(prediction)", "characters": "(patching)"}


@click.command()
@click.argument("job")
@output_option
@set_option
def plan(job: str, output: str | None, overrides: tuple[str, ...]) -> None:
    """Check JOB and say what a run would compute, and why.

    Loads no weights, starts no Ray and writes nothing to the output folder.
    """
    from raybatch.config import load_job
    from raybatch.pipeline.preview import preview
    from raybatch.report.terminal import say, show_table

    found = preview(load_job(job, overrides, output))
    passes = [[p.name, p.why, ", ".join(p.scores) or _COLUMNS.get(p.name)] for p in found.passes]
    if passes:
        show_table(["pass", "computes", "for the scores"], passes, text_columns=3)
    show_table(
        ["corpus", "rows", "to compute", "to reuse", "unreadable"], map(astuple, found.corpora)
    )
    say(f"Model: {found.model}, at precision {found.precision}")
    say(f"Detector: {found.detector}")
    say(f"Actors: {found.actors}")
    if found.warning:
        click.echo(f"Warning: {found.warning}", err=True)


@click.command()
@click.argument("output", metavar="OUT")
def status(output: str) -> None:
    """Show how far the run in the output folder OUT has come."""
    from raybatch import files
    from raybatch.report.terminal import print_datasets, say
    from raybatch.store.output import Output

    folder = Output(files.absolute(output, "."))
    found = folder.status()
    manifest, holder = found.manifest, found.holder
    if refusal := found.refusal:
        say(f"The last run was refused at {refusal['at']}: {refusal['error']}\nThe one before it:")
    if holder:
        since = manifest.get("started", "a moment ago")
        say(f"State: running since {since}, as process {holder.pid} on {holder.host}")
        say(f"Now: {holder.activity}")
    elif found.report:
        say(f"State: done at {manifest['ended']}\n")
        print_datasets(found.report)
    else:
        if manifest["error"]:
            say(f"State: failed. {manifest['error']}")
        else:
            say(f"State: interrupted. The run of {manifest['started']} is no longer alive.")
        say("What it computed is kept for the next run.")
        if run := manifest.get("run"):
            say(f"Its log is {folder.log(run)}")


@click.command()
@click.argument("output", metavar="OUT")
def report(output: str) -> None:
    """Draw the reports of the output folder OUT again, from its stored scores.

    Writes report.html and report.json, and prints the findings. Needs no corpus and no models,
    and starts no Ray.
    """
    from raybatch import files
    from raybatch.pipeline.report import redraw
    from raybatch.report.terminal import print_report
    from raybatch.store.output import Output

    folder = files.absolute(output, ".")
    print_report(redraw(Output(folder)), folder)
