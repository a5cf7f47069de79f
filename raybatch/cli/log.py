"""The log on standard error."""

import logging
import shutil
import sys

from raybatch.text import printable, wrapped

log = logging.getLogger("raybatch")


class _Log(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.on_screen: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # it prints above its bar

        label = "Warning: " if record.levelno >= logging.WARNING else ""
        text = self.format(record) if self.level == logging.DEBUG else record.getMessage()
        tqdm.write(message := for_stderr(label + text), file=sys.stderr)
        if sys.stderr.isatty():
            self.on_screen += message.split("\n")


def log_from(level: int) -> None:
    log.handlers, log.propagate = [_Log(level)], False
    log.setLevel(level)


def for_stderr(message: str) -> str:
    """Wrapped on a terminal, which would else break it within words."""
    if not sys.stderr.isatty():
        return printable(message)
    return "\n".join(wrapped(message, shutil.get_terminal_size().columns))


def lines_on_screen() -> list[str]:
    return [line for held in log.handlers if isinstance(held, _Log) for line in held.on_screen]
