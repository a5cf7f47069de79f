"""The commands that run a job."""

import sys
from typing import TYPE_CHECKING, Any

import click

from raybatch.cli.options import address_option, output_option, set_option

if TYPE_CHECKING:
    from raybatch.config import Job

ALERT_FIRED = 3

reclaim_option = click.option(
    "--reclaim",
    is_flag=True,
    help="Afterwards, delete the stored results that this job left unused.",
)


@click.command()
@click.argument("job")
@output_option
@set_option
@address_option
@reclaim_option
def run(
    job: str, output: str | None, overrides: tuple[str, ...], address: str | None, reclaim: bool
) -> None:
    """Run the job file JOB.

    Rows that an earlier run stored in the output folder are not computed again.
    """
    from raybatch.pipeline.failures import load_for_run

    _run(load_for_run(job, overrides, output), address, reclaim)


@click.command()
@click.argument("corpus")
@click.option("--model", metavar="M", help="A hub id or a folder.")
@click.option("--classifier", metavar="C", help="A sequence-classification checkpoint.")
@click.option("--fit", metavar="TRAIN", help="In-domain rows, such as the model's training data.")
@click.option("--detector", metavar="DIR", help="A saved detector, in place of --model and --fit.")
@output_option
@set_option
@address_option
@reclaim_option
def score(
    corpus: str,
    output: str | None,
    overrides: tuple[str, ...],
    address: str | None,
    reclaim: bool,
    **given: str | None,
) -> None:
    """Score CORPUS with no job file."""
    from raybatch.pipeline.failures import load_for_run

    if not (given["model"] or given["classifier"] or given["detector"] or overrides):
        raise click.UsageError("Give --model and --fit, or --classifier, or --detector.")
    settings: dict[str, Any] = {key: value for key, value in given.items() if value}
    if given["classifier"] and given["fit"] and not given["model"]:
        is_rated = any(override.startswith("rated") for override in overrides)
        settings["scores"] = ["ood", "class_msp", *["p_error"] * is_rated]
    settings["datasets"] = {"corpus": corpus}
    _run(load_for_run(settings, overrides, output), address, reclaim)


def _run(job: "Job", address: str | None, reclaim: bool) -> None:
    from raybatch.pipeline.run import run_job
    from raybatch.report.terminal import print_report

    report = run_job(job, address=address, reclaim=reclaim)
    print_report(report, str(job.output))
    if report["alerts"]:
        sys.exit(ALERT_FIRED)
