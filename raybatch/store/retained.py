"""Scores that outlive their rows, as `<kind>-<date>.<identities>-<tag>.parquet`.

The kind is `dated` for the corpus that `{date}` named, and otherwise `until`, with the date of the
last run that held the rows. The name has the number of the rows' file in `arrivals/`, or 0.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.store import arrivals, detectors
from raybatch.store.output import Output
from raybatch.store.parts import read_part, write_part

_NAME = re.compile(r"(dated|until)-(\d{4}-\d\d-\d\d)\.([0-9a-f]{24})-(\w+)\.parquet")


@dataclass(frozen=True)
class Retained:
    folder: str
    is_dated: bool
    day: str
    identities: int
    tag: str  # tells apart the files whose rows are alike

    @property
    def path(self) -> str:
        kind = "dated" if self.is_dated else "until"
        name = f"{kind}-{self.day}.{self.identities:024x}-{self.tag}.parquet"
        return files.join(self.folder, name)

    @property
    def dataset(self) -> str:
        return files.inner_path(self.folder).rpartition("/")[2]

    def write(self, output: Output, table: pa.Table, mask: np.ndarray) -> str | None:
        """Those rows of `table`, to which `identities` refers. Returns the path, if any."""
        if not mask.any():
            return None
        folder, number = output.path(arrivals.FOLDER), 0
        own = arrivals.read_identity_table(folder, self.identities)
        if own is not None and len(own) == len(table):
            number = arrivals.write_identities(folder, own.filter(mask))
        path = Retained(self.folder, self.is_dated, self.day, number, self.tag).path
        write_part(path, table.filter(mask))
        return path

    def keep_rows(self, output: Output, mask: np.ndarray) -> None:
        if self.write(output, read_part(self.path, None), mask) != self.path:
            files.remove(self.path)


def retained_in(folder: str) -> list[Retained]:
    """Of one dataset's folder."""
    names = filter(None, (_NAME.fullmatch(entry.base_name) for entry in files.entries(folder)))
    return [Retained(folder, n[1] == "dated", n[2], int(n[3], 16), n[4]) for n in names]


def dataset_folders(scores: str) -> list[str]:
    return [files.join(scores, e.base_name) for e in files.entries(scores) if not e.is_file]


def retained_under(scores: str) -> Iterator[Retained]:
    return (found for folder in dataset_folders(scores) for found in retained_in(folder))


def every_retained(output: Output) -> list[Retained]:
    """With the scores that earlier detectors gave."""
    roots = [output.root, *(output.path(detectors.FOLDER, n) for n in detectors.names(output))]
    return [found for root in roots for found in retained_under(files.join(root, "scores"))]
