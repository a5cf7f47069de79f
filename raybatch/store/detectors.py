"""The `detectors/` folder: the detector of each earlier model, as `<number>-<date>/`."""

import logging
import re
from typing import TypedDict, cast

from raybatch import files
from raybatch.store.checksums import verified, with_checksum
from raybatch.store.output import Output, check_format

log = logging.getLogger("raybatch")

FORMAT = 1
FOLDER = "detectors"
_CHANGE = "change.json"


class ModelChange(TypedDict):
    date: str
    before: str | None  # the models' names
    after: str | None
    changed: list[str]  # "weights", and job keys such as "prompt"
    detector: str  # the earlier one's folder, within the output


def names(output: Output) -> list[str]:
    """Oldest first."""
    found = (entry.base_name for entry in files.entries(output.path(FOLDER)))
    return sorted((n for n in found if re.fullmatch(r"\d+-\d{4}-\d\d-\d\d", n)), key=number_of)


def number_of(name: str) -> int:
    return int(name.partition("-")[0])


def write_change(output: Output, change: ModelChange) -> None:
    content = with_checksum({"format": FORMAT, **change})
    files.publish_json(output.path(change["detector"], _CHANGE), content)


def read_changes(output: Output) -> list[ModelChange]:
    changes = []
    for path in (output.path(FOLDER, name, _CHANGE) for name in names(output)):
        try:
            stored = verified(files.read_json(path))
            changes.append(cast(ModelChange, {k: stored[k] for k in ModelChange.__annotations__}))
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            log.warning("%s is missing or damaged, so that change of model is not marked.", path)
        else:
            check_format(stored, FORMAT, path)
    return changes
