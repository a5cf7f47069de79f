"""From the paths in a job to the files of a corpus."""

import fnmatch
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from pyarrow import fs

from raybatch import files
from raybatch.corpus import formats
from raybatch.corpus.layout import CorpusFile, listing
from raybatch.errors import JobError

logger = logging.getLogger(__name__)

_WILDCARD = re.compile(r"[*?\[]")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|.*\.crc|.*_\$folder\$|~\$.*",
    re.IGNORECASE,
)


def find_files(paths: Sequence[str], *, outside: str | None = None) -> list[CorpusFile]:
    """The files that `paths` name, each once: path by path, and by name within a folder.

    No folder or glob leads into `outside`, so that a run never reads its own output.
    """
    found: dict[tuple[str, str], CorpusFile] = {}
    for path in paths:
        try:
            for file in _files_of(path, outside):
                folder, _, name = file.path.rpartition("/")
                # Two links to one file stay two files: stores keep equal files in that way.
                found.setdefault((_identity(folder or "/"), name), file)
        except OSError as error:
            raise JobError(f"Cannot list {path}: {error}") from error
    if len({file.name for file in found.values()}) == len(found):
        return list(found.values())
    inner = {f.path: PurePosixPath("/", files.inner_path(f.path)) for f in found.values()}
    shared = posixpath.commonpath([file.parent for file in inner.values()])
    return [CorpusFile(path, str(file.relative_to(shared))) for path, file in inner.items()]


def _files_of(path: str, outside: str | None) -> list[CorpusFile]:
    kind = _kind(path)
    if kind == fs.FileType.File:
        if not formats.is_known(path):
            raise formats.unknown_format(path)
        return [CorpusFile(path, files.inner_path(path).rpartition("/")[2])]
    root, pattern = (path, []) if kind == fs.FileType.Directory else _split_glob(path)
    # `**` can reach a file in more than one way.
    candidates = list(dict.fromkeys(_walk(root, pattern, outside)))
    start = len(files.inner_path(root).rstrip("/")) + 1
    named = [CorpusFile(file, files.inner_path(file)[start:]) for file in candidates]
    known = [file for file in named if formats.is_known(file.path)]
    others = [file.name for file in named if not formats.is_known(file.path)]
    if not known:
        if others:
            raise JobError(
                f"{path} holds no corpus file, only {listing(others, 5)}. {formats.KNOWN}"
            )
        raise JobError(
            f"{path} {'matches' if pattern else 'holds'} no corpus file. Check the path: hidden "
            "files and the output folder are passed over."
        )
    if others:
        logger.warning("%s: passing over files of no known format: %s", path, listing(others, 5))
    return sorted(known, key=lambda file: file.name.split("/"))


def _kind(path: str) -> fs.FileType:
    filesystem, inner = files.locate(path)
    return filesystem.get_file_info(inner).type


def _split_glob(path: str) -> tuple[str, list[str]]:
    """The deepest folder of `path` that exists as written, and the pattern below it."""
    parts = files.inner_path(path).rstrip("/").split("/")
    for depth in range(len(parts) - 1, 0, -1):
        if not any(map(_WILDCARD.search, parts[depth:])):
            continue
        root = files.sibling(path, "/".join(parts[:depth]) or "/")
        if _kind(root) == fs.FileType.Directory:
            return root, parts[depth:]
    raise JobError(f"There is no file or folder {path}. Check the corpus's `path`, and `data`.")


def _walk(folder: str, pattern: list[str], outside: str | None) -> Iterator[str]:
    """The files below `folder` that match; a folder that matches gives all of its files."""
    if outside is not None and _identity(folder) == _identity(outside):
        return
    wanted, rest = (pattern[0], pattern[1:]) if pattern else ("*", [])
    if wanted == "**":
        yield from _walk(folder, rest, outside)
    for entry in _data_entries(folder, wanted):
        path = files.sibling(folder, entry.path)
        if entry.type == fs.FileType.Directory:
            if wanted != "**" or rest:
                yield from _walk(path, pattern if wanted == "**" else rest, outside)
        elif not rest:
            yield path


def _data_entries(folder: str, wanted: str) -> list[fs.FileInfo]:
    entries = {entry.base_name: entry for entry in files.entries(folder)}
    if wanted in entries and wanted != "*":
        return [entries[wanted]]
    for link in () if files.is_uri(folder) else Path(folder).iterdir():
        is_wanted = fnmatch.fnmatchcase(link.name, wanted) and not _is_hidden(link.name, wanted)
        if link.name not in entries and is_wanted and link.is_symlink():
            raise JobError(f"{link} is a link that leads nowhere. Mend it or remove it.")
    names = list(entries)
    if {"state.json", "dataset_info.json"} <= entries.keys():
        names = _saved_dataset(files.join(folder, "state.json"), names)
    return [
        entries[name]
        for name in names
        if fnmatch.fnmatchcase(name, wanted) and not _is_hidden(name, wanted)
    ]


def _is_hidden(name: str, wanted: str) -> bool:
    # Spark and Hadoop start their marks and unfinished files with an underscore.
    marked = name.startswith(".") or (name.startswith("_") and "=" not in name)
    return (marked and name[0] != wanted[0]) or _NOT_DATA.fullmatch(name) is not None


def _saved_dataset(state: str, present: list[str]) -> list[str]:
    """The data files of a `save_to_disk` folder, where `map` leaves its caches beside them."""
    try:
        names = [item["filename"] for item in files.read_json(state)["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise JobError(f"{state} does not list a dataset's files. Save it again.") from error
    if lost := [name for name in names if name not in present]:
        raise JobError(f"{state} lists {listing(lost, 5)}, not found. Save the dataset again.")
    return names


def _identity(path: str) -> str:
    return files.inner_path(path) if files.is_uri(path) else os.path.realpath(path)
