"""The commands that run a job."""

from typing import TYPE_CHECKING, Any

import click

from raybatch.cli.log import lines_on_screen
from raybatch.cli.options import (
    JsonCommand,
    address_option,
    date_option,
    json_option,
    output_option,
    set_option,
)

if TYPE_CHECKING:
    from raybatch.config import Job

_CORPUS_KEYS = {"text": "text", "answer": "output", "context": "context", "samples": "samples"}
_ENOUGH_TO_SCORE = ("model", "classifier", "detector", "context", "samples")

reclaim_option = click.option(
    "--reclaim",
    is_flag=True,
    help="Afterwards, delete the stored results that this job left unused, and the texts of the "
    "rows that have left its corpora.",
)


@click.command(cls=JsonCommand)
@click.argument("job")
@output_option
@set_option
@address_option
@reclaim_option
@date_option
@json_option
def run(
    job: str, output: str | None, overrides: tuple[str, ...], **options: Any
) -> tuple[Any, int]:
    """Run the job file JOB.

    Rows that an earlier run stored in the output folder are not computed again.
    """
    from raybatch.pipeline.failures import load_for_run

    return _run(load_for_run(job, overrides, output), **options)


@click.command(cls=JsonCommand)
@click.argument("corpus")
@click.option("--model", metavar="M", help="A hub id or a folder.")
@click.option("--classifier", metavar="C", help="A sequence-classification checkpoint.")
@click.option("--fit", metavar="TRAIN", help="In-domain rows, such as the model's training data.")
@click.option("--detector", metavar="DIR", help="A saved detector, in place of --model and --fit.")
@click.option("--text", metavar="COLUMN", help="CORPUS's column of inputs, if not `text`.")
@click.option("--answer", metavar="COLUMN", help="Its column of answers: the corpus key `output`.")
@click.option(
    "--context", metavar="COLUMN", help="Its column of passages that they should rest on."
)
@click.option("--samples", metavar="COLUMN", help="Its column of other answers to the same input.")
@output_option
@set_option
@address_option
@reclaim_option
@date_option
@json_option
def score(
    corpus: str,
    output: str | None,
    overrides: tuple[str, ...],
    address: str | None,
    reclaim: bool,
    date: str | None,
    as_json: bool,
    **given: str | None,
) -> tuple[Any, int]:
    """Score CORPUS with no job file."""
    from raybatch.pipeline.failures import load_for_run

    if not (overrides or any(given[key] for key in _ENOUGH_TO_SCORE)):
        raise click.UsageError(
            "Give --model and --fit, or --classifier, or --detector. To check logged answers, "
            "give --answer with --context or --samples."
        )
    columns = {key: name for option, key in _CORPUS_KEYS.items() if (name := given.pop(option))}
    settings: dict[str, Any] = {key: value for key, value in given.items() if value}
    settings["datasets"] = {"corpus": {"path": corpus, **columns}}
    return _run(load_for_run(settings, overrides, output), address, reclaim, date, as_json)


def _run(
    job: "Job", address: str | None, reclaim: bool, date: str | None, as_json: bool
) -> tuple[Any, int]:
    from raybatch.pipeline.run import run_job
    from raybatch.report.checks import exit_status
    from raybatch.report.render.terminal import print_report

    report = run_job(job, address=address, reclaim=reclaim, date=date)
    if not as_json:
        print_report(report, str(job.output), lines_on_screen())
    return report, exit_status(report)
