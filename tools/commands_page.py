"""The reference of commands, from click."""

from collections.abc import Iterator

import click

from raybatch.cli import main
from tools import docstrings


def page() -> Iterator[str]:
    yield "# Commands"
    yield "Results go to standard output, and progress and warnings to standard error."
    yield from _command(main, "raybatch", None)


def _command(command: click.Command, name: str, parent: click.Context | None) -> Iterator[str]:
    context = click.Context(command, parent, name, **command.context_settings)
    yield f"## {context.command_path}"
    yield f"```\n{' '.join([context.command_path, *command.collect_usage_pieces(context)])}\n```"
    yield docstrings.unwrapped(command.help or "")
    options = (
        option.get_help_record(context)
        for option in command.params
        if isinstance(option, click.Option) and (option.name != "debug" or not parent)
    )
    if lines := [f"- `{flags}`: {' '.join(text.split())}" for flags, text in filter(None, options)]:
        yield "\n".join(line.removesuffix(": ") for line in lines)
    if command.epilog:
        yield docstrings.unwrapped(command.epilog)
    for inner_name, inner in getattr(command, "commands", {}).items():
        yield from _command(inner, inner_name, context)
