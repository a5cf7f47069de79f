"""The command that sends a job to a cluster."""

import sys

import click

from raybatch.cli.options import date_option, output_option, set_option
from raybatch.errors import INTERRUPTED
from raybatch.text import printable


@click.command()
@click.argument("job")
@click.option(
    "--address",
    metavar="URL",
    required=True,
    help="Ray's job server, such as http://127.0.0.1:8265.",
)
@output_option
@set_option
@date_option
@click.option("--no-wait", is_flag=True, help="Return once the cluster has taken the job.")
def submit(
    job: str,
    address: str,
    output: str | None,
    overrides: tuple[str, ...],
    date: str | None,
    no_wait: bool,
) -> None:
    """Run JOB on a cluster, show its log, and exit with its status.

    Files that JOB names by relative paths are sent with it; absolute paths and URIs are the
    cluster's. The token is read from RAY_AUTH_TOKEN. Prints the job's id.
    """
    from raybatch.cluster.bundle import bundle

    # First, so that a wrong job need not wait for Ray.
    packed = bundle(job, overrides, output, date)

    from raybatch.cluster import submit as job_server

    submission = job_server.submit(packed, address)
    try:
        click.echo(submission.id)
        if no_wait:
            click.echo(f"The cluster has the job.\n{submission.hint}", err=True)
            return
        status = submission.follow(lambda text: click.echo(printable(text), err=True, nl=False))
    except KeyboardInterrupt:
        click.echo(f"\nThe job goes on running on the cluster.\n{submission.hint}", err=True)
        status = INTERRUPTED
    sys.exit(status)
