"""The log on standard error."""

import logging
import sys

from raybatch.text import printable

log = logging.getLogger("raybatch")


class _Log(logging.Handler):
    def __init__(self, level: int) -> None:
        super().__init__(level)
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # it prints above its bar

        label = "Warning: " if record.levelno >= logging.WARNING else ""
        text = self.format(record) if self.level == logging.DEBUG else record.getMessage()
        tqdm.write(line := label + printable(text), file=sys.stderr)
        if label and sys.stderr.isatty():
            self.warnings.append(line)


def log_from(level: int) -> None:
    log.handlers, log.propagate = [_Log(level)], False
    log.setLevel(level)


def warnings_on_screen() -> list[str]:
    return [line for held in log.handlers if isinstance(held, _Log) for line in held.warnings]
