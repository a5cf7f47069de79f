"""The command line: it parses, calls and prints.

Each command imports what it needs when it is called, so that `--help` answers at once.
"""

import logging
import os
import signal
import sys
from typing import Any

import click

from raybatch import __version__
from raybatch.cli.inspecting import plan, report, status
from raybatch.cli.oov import oov
from raybatch.cli.scoring import run, score
from raybatch.cli.submit import submit
from raybatch.cli.train import train
from raybatch.cluster import SPIN_LESS
from raybatch.errors import RaybatchError
from raybatch.text import printable

INTERRUPTED = 130


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except RaybatchError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            sys.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo("Interrupted. The same command resumes the work.", err=True)
            sys.exit(INTERRUPTED)


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # it prints above its bar

        label = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(label + printable(record.getMessage()), file=sys.stderr)


@click.group(cls=_Commands, commands=[run, score, plan, submit, status, report, train, oov])
@click.version_option(__version__)
def main() -> None:
    """Find the rows of a corpus that a text model was not built for.

    Exit status: 0 done, 1 the run failed, 2 the job or its input is wrong, 3 done and the alert
    fired.
    """
    log = logging.getLogger("raybatch")
    log.handlers, log.propagate = [_Log()], False
    log.setLevel(logging.INFO)
    os.environ.setdefault(*SPIN_LESS)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
