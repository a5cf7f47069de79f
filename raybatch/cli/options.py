"""Options that several commands share."""

import click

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
address_option = click.option(
    "--address",
    metavar="ADDR",
    help="A Ray cluster to run on. Without it the work is done on this machine.",
)
