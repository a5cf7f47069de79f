"""Options that several commands share."""

import json
import sys
from contextlib import redirect_stdout
from typing import Any

import click

from raybatch.errors import INTERRUPTED, explained

output_option = click.option(
    "-o", "--output", metavar="OUT", help="The output folder, in place of the job's `output`."
)
set_option = click.option(
    "--set",
    "overrides",
    metavar="KEY=VALUE",
    multiple=True,
    help="Change a job key: a dotted key and a YAML value. May be repeated.",
)
date_option = click.option(
    "--date",
    metavar="YYYY-MM-DD",
    help="The date that the run is for. It fills {date} in corpus paths, and is today in UTC by "
    "default.",
)
json_option = click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print one JSON document on standard output and nothing else, even on a failure.",
)
dataset_option = click.option("--dataset", metavar="NAME", help="Only this dataset's rows.")
address_option = click.option(
    "--address",
    metavar="ADDR",
    help="A Ray cluster to run on. Without it the work is done on this machine.",
)


class JsonCommand(click.Command):
    """Its function returns a document and an exit status. `--json` prints that, or the failure."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        as_json = "--json" in args
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            if as_json:
                _print_failure(error)
            raise

    def invoke(self, ctx: click.Context) -> None:
        if not ctx.params["as_json"]:
            _, status = super().invoke(ctx)
        else:
            try:
                with redirect_stdout(sys.stderr):  # Ray and models' own code print too
                    document, status = super().invoke(ctx)
            except (Exception, KeyboardInterrupt) as error:
                _print_failure(error)
                raise
            _print(document)
        if status:
            sys.exit(status)


def _print_failure(error: BaseException) -> None:
    if isinstance(error, click.ClickException):
        message, status = error.format_message(), error.exit_code
    elif isinstance(error, Exception):
        message, status = str(explained(error)), explained(error).exit_status
    else:
        message, status = "Interrupted.", INTERRUPTED
    _print({"error": message, "exit_status": status})


def _print(document: Any) -> None:
    click.echo(json.dumps(document, indent=1))
