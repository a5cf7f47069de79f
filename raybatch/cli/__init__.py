"""The command line: it parses, calls and prints.

Each command imports what it needs when it is called, so that `--help` answers at once.
"""

import atexit
import gc
import logging
import signal
import sys
from typing import Any

import click

from raybatch.cli.accept import accept
from raybatch.cli.compare import compare
from raybatch.cli.doctor import doctor
from raybatch.cli.forget import forget
from raybatch.cli.inspecting import plan, report, status
from raybatch.cli.log import for_stderr, log_from
from raybatch.cli.oov import oov
from raybatch.cli.rows import rows
from raybatch.cli.sample import sample
from raybatch.cli.scoring import run, score
from raybatch.cli.submit import submit
from raybatch.cli.train import train
from raybatch.cluster import before_torch
from raybatch.errors import INTERRUPTED, explained
from raybatch.version import __version__

log = logging.getLogger("raybatch")

_DEBUG_HELP = "Show tracebacks, and all that a run's log holds."


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except Exception as error:
            log.debug("The command failed.", exc_info=True)
            failure = explained(error)
            click.echo(for_stderr(f"Error: {failure}"), err=True)
            sys.exit(failure.exit_status)
        except KeyboardInterrupt:
            click.echo("Interrupted. The same command resumes the work.", err=True)
            sys.exit(INTERRUPTED)


_OF_A_FOLDER = (status, report, rows, sample, accept, forget, compare)
_COMMANDS = (run, score, plan, submit, *_OF_A_FOLDER, train, doctor)


@click.group(cls=_Commands, commands=[*_COMMANDS, oov])
@click.version_option(__version__)
@click.option("--debug", is_flag=True, help=_DEBUG_HELP)
def main(debug: bool) -> None:
    """Find the rows of a corpus that a text model was not built for.

    Exit status: 0 done, 1 the run failed, 2 the job or its input is wrong, 3 done and the alert
    fired.
    """
    log_from(logging.DEBUG if debug else logging.INFO)
    before_torch()
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)


_debug_option = click.option(
    "--debug",
    is_flag=True,
    expose_value=False,
    callback=lambda context, option, debug: log_from(logging.DEBUG) if debug else None,
    help=_DEBUG_HELP,
)
for _command in (*_COMMANDS, *oov.commands.values()):
    _debug_option(_command)
for _command in (*main.commands.values(), *oov.commands.values()):
    # Click would cut the first sentence at the end of the line.
    _command.short_help = " ".join((_command.help or "").partition("\n\n")[0].split())
