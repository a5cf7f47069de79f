"""Answers that take a pass over a file, kept in the user's cache so that a rerun makes none.

They hold no row's values. Finding types takes a pass over each INT96 column, and over each JSON
file whose `id` or kept keys are not strings. Every JSON file is also searched for messages.
"""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raybatch import __version__, files
from raybatch.corpus import limits
from raybatch.corpus.layout import CorpusFile

log = logging.getLogger("raybatch")


def cached(file: CorpusFile, question: Any, answer: Callable[[], Any]) -> Any:
    """`answer()`, which is JSON and holds no row's value. A changed file replaces its entry."""
    if file.table is not None:
        return answer()
    stamp = files.stamp(file.path)
    if int(stamp.partition("-")[0]) < limits.CACHED_BYTES:
        return answer()
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    path = str(Path(home, "raybatch", "types", files.digest(__version__, file.path, question)))
    try:
        known_stamp, known = files.read_json(path)
        if known_stamp == stamp:
            return known
    except (OSError, ValueError) as error:
        log.debug("The types of %s are not cached: %s", file.path, error)
    found = answer()
    try:
        files.publish_json(path, [stamp, found])
    except OSError as error:
        log.warning("Cannot cache the types of %s, so each run reads it: %s", file.path, error)
    return found
