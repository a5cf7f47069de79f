"""The `forgotten/` folder: hashes of the rows that were erased, and an erasure that is under way.

An erasure changes files that must agree with each other. So it first writes the new ones aside,
then a list of what to delete and to move, and only then acts. Whoever finds that list finishes it.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch import files
from raybatch.errors import DamagedError
from raybatch.store.checksums import verified, with_checksum
from raybatch.store.output import Output, check_format

FORMAT = 1
FOLDER = "forgotten"
STAGED = f"{FOLDER}/staged"
_HASHES, _PENDING = (FOLDER, "hashes.json"), (FOLDER, "pending.json")


@dataclass
class Hashes:
    texts: set[int] = field(default_factory=set)  # the first halves of keys
    contents: set[int] = field(default_factory=set)  # keys as `arrivals/` has them

    def add(self, keys: pa.Array | pa.ChunkedArray) -> None:
        first, second = _halves(keys)
        self.texts.update(first.tolist())
        self.contents.update((first ^ second).tolist())

    def holds(self, keys: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
        first, second = _halves(keys)
        return among(first, self.texts) | among(first ^ second, self.contents)


def among(numbers: np.ndarray, wanted: set[int]) -> NDArray[np.bool_]:
    return np.isin(numbers, np.fromiter(wanted, np.uint64, len(wanted)))


def read_hashes(output: Output) -> Hashes:
    stored = _read(output.path(*_HASHES))
    return Hashes(*(set(stored.get(name, ())) for name in ("texts", "contents")))


@dataclass
class Erasure:
    """New files go to `staged`, each to the place that it will have in `output`."""

    output: Output
    staged: Output
    is_trial: bool = False  # whether only `found` is wanted
    found: Counter[tuple[str, str]] = field(default_factory=Counter)  # by place and kind of thing
    _removed: set[str] = field(default_factory=set)

    def remove(self, path: str) -> None:
        self._removed.add(self.name(path))

    def name(self, path: str) -> str:
        """A path of `output`, as seen from there."""
        return files.inner_path(path).removeprefix(files.inner_path(self.output.root)).lstrip("/")

    def aside(self, path: str) -> str:
        return self.staged.path(self.name(path))

    def commit(self, hashes: Hashes) -> None:
        earlier = vars(read_hashes(self.output))
        both = {name: sorted(own | earlier[name]) for name, own in vars(hashes).items()}
        _write(self.staged.path(*_HASHES), both)
        moved = names_below(self.staged.root)
        steps = {"remove": sorted(self._removed.difference(moved)), "move": moved}
        _write(self.output.path(*_PENDING), steps)


def is_pending(output: Output) -> bool:
    return files.exists(output.path(*_PENDING))


def finish_erasure(output: Output) -> None:
    """Hold the folder's claim for this."""
    steps = _read(path := output.path(*_PENDING))
    if any(
        not name or ".." in name.split("/")
        for name in steps.get("remove", []) + steps.get("move", [])
    ):
        raise DamagedError(f"{path} names a file outside the output folder. Delete it.")
    for name in steps.get("remove", ()):
        files.remove(output.path(name))
    for name in steps.get("move", ()):
        if files.exists(staged := output.path(STAGED, name)):
            filesystem, inner = files.locate(output.path(name))
            filesystem.create_dir(inner.rpartition("/")[0])
            files.move(staged, output.path(name))
    files.remove(path)
    files.remove(output.path(STAGED))


def names_below(folder: str) -> list[str]:
    return sorted(name for name, _ in files.sizes_below(folder))


def _halves(keys: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    keys = keys.combine_chunks() if isinstance(keys, pa.ChunkedArray) else keys
    keys = keys.fill_null(bytes(16))
    numbers = np.frombuffer(keys.buffers()[1] or b"", "<u8", 2 * len(keys), 16 * keys.offset)
    return numbers.reshape(-1, 2).T


def _read(path: str) -> dict[str, Any]:
    try:
        stored = verified(files.read_json(path))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise DamagedError(
            f"{path} is damaged. Delete it, and give `raybatch forget` its rows again."
        ) from error
    check_format(stored, FORMAT, path)
    return stored


def _write(path: str, content: dict[str, Any]) -> None:
    files.publish_json(path, with_checksum({"format": FORMAT, **content}))
