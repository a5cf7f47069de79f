"""From the paths in a job to the files of a corpus."""

import fnmatch
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath

from pyarrow import fs

from raybatch import files
from raybatch.corpus import delta, formats, spark, streams
from raybatch.corpus.layout import CorpusFile, listing
from raybatch.errors import JobError, NoFilesError, access_error, is_outage

log = logging.getLogger("raybatch")

_WILDCARD = re.compile(r"[*?\[]")
_ICEBERG = re.compile(r"(v\d+|\d+-[0-9a-f-]+)(\.gz)?\.metadata\.json")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|.*\.crc|.*_\$folder\$|~\$.*",
    re.IGNORECASE,
)


@dataclass
class _Search:
    outside: str | None
    format: str | None
    # The paths that were passed over, by the reason.
    unknown: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    uncommitted: list[str] = field(default_factory=list)
    # Those that are read, and may repeat rows.
    rotated: list[str] = field(default_factory=list)


def find_files(
    paths: Sequence[str],
    *,
    outside: str | None = None,
    format: str | None = None,
    notes: list[str] | None = None,
) -> list[CorpusFile]:
    """The files that `paths` name, each once: path by path, and by name within a folder.

    No folder or glob leads into `outside`, so that a run never reads its own output. `notes` gains
    sentences that name what was left out, and what may repeat rows.
    """
    search = _Search(outside, format)
    found = _find(paths, search)
    if unknown := _names(search.unknown, found):
        log.warning("Passing over files of no known format: %s", listing(unknown, 5))
    remarks = {
        "Passed over as of no known format (`format` reads any name)": unknown,
        "Passed over as hidden, marks or descriptions": _names(search.hidden, found),
        "Passed over as not committed in `_spark_metadata`": _names(search.uncommitted, found),
        "Read as rotated logs (a backup among them would repeat rows)": _names(search.rotated, {}),
    }
    if notes is not None:
        notes += [f"{remark}: {listing(names)}." for remark, names in remarks.items() if names]
    if len({file.name for file in found.values()}) == len(found):
        return list(found.values())
    inner = {f.path: PurePosixPath("/", files.inner_path(f.path)) for f in found.values()}
    shared = posixpath.commonpath([file.parent for file in inner.values()])
    return [replace(f, name=str(inner[f.path].relative_to(shared))) for f in found.values()]


def _names(paths: list[str], found: dict[tuple[str, str], CorpusFile]) -> list[str]:
    """Less those that another path names. Checksums come last, as they may be thousands."""
    left = [files.inner_path(path) for path in dict.fromkeys(paths) if _key(path) not in found]
    if not left:
        return []
    shared = posixpath.commonpath([posixpath.dirname(path) for path in left])
    names = [path.removeprefix(shared).lstrip("/") for path in left]
    return sorted(names, key=lambda name: _NOT_DATA.fullmatch(name.split("/")[-1]) is not None)


def _find(paths: Sequence[str], search: _Search) -> dict[tuple[str, str], CorpusFile]:
    found: dict[tuple[str, str], CorpusFile] = {}
    for path in paths:
        try:
            for file in _files_of(path, search):
                found.setdefault(_key(file.path), file)
        except OSError as error:
            raise access_error(f"Cannot list {path}", error) from error
    return found


def _key(path: str) -> tuple[str, str]:
    # Two links to one file stay two files: stores keep equal files in that way.
    folder, _, name = path.rpartition("/")
    return _identity(folder or "/"), name


def _files_of(path: str, search: _Search) -> list[CorpusFile]:
    kind = files.kind(path)
    if kind == fs.FileType.File:
        file = CorpusFile(path, files.inner_path(path).rpartition("/")[2])
        if not formats.format_of(file, search.format):
            raise formats.unknown_format(path)
        return [file]
    root, pattern = (path, []) if kind == fs.FileType.Directory else _split_glob(path)
    table, below = _enclosing_table(root)
    # `**` can reach a file in more than one way.
    candidates = dict.fromkeys(_walk(table, below + pattern, search))
    start = len(files.inner_path(root).rstrip("/")) + 1
    named = [replace(file, name=files.inner_path(file.path)[start:]) for file in candidates]
    known = [file for file in named if formats.format_of(file, search.format)]
    others = [file for file in named if not formats.format_of(file, search.format)]
    if not known:
        if others:
            only = listing([file.name for file in others], 5)
            raise JobError(f"{path} holds no corpus file, only {only}. {formats.KNOWN}")
        raise NoFilesError(
            f"{path} {'matches' if pattern else 'holds'} no corpus file. Check the path: hidden "
            "files, the output folder and what Spark has not committed are passed over.",
            path,
        )
    search.unknown += [file.path for file in others]
    search.rotated += [
        f.path for f in known if streams.rotated_from(f.path) and formats.format_of(f, None)
    ]
    return sorted(known, key=lambda file: file.name.split("/"))


def _enclosing_table(folder: str) -> tuple[str, list[str]]:
    """The table of which `folder` is a partition or the `data`, and the names down to it."""
    parts = files.inner_path(folder).rstrip("/").split("/")
    for depth in range(len(parts) - 1, 1 - files.is_uri(folder), -1):
        if "=" not in parts[depth] and parts[depth] != "data":
            break
        parent = files.sibling(folder, "/".join(parts[:depth]))
        try:
            if _table_format(parent, {entry.base_name for entry in files.entries(parent)}):
                return parent, parts[depth:]
        except OSError as error:  # access is often granted to one prefix only
            if is_outage(error):
                raise
            log.debug("Cannot look for a table in %s: %s", parent, error)
            break
    return folder, []


def _table_format(folder: str, names: set[str]) -> str | None:
    """These folders keep the files of deleted and overwritten rows beside the current ones."""
    if "_delta_log" in names:
        return "Delta"
    if any(name == ".hoodie" or name.startswith(".hoodie_partition_metadata") for name in names):
        return "Hudi"
    if {"manifest", "schema", "snapshot"} <= names:
        return "Paimon"
    if (
        "metadata" in names
        and files.kind(inner := files.join(folder, "metadata")) != fs.FileType.File
    ):
        is_iceberg = any(_ICEBERG.match(entry.base_name) for entry in files.entries(inner))
        if is_iceberg:
            return "Iceberg"
    return "Spark" if spark.LOG in names else None


def _split_glob(path: str) -> tuple[str, list[str]]:
    """The deepest folder of `path` that exists as written, and the pattern below it."""
    parts = files.inner_path(path).rstrip("/").split("/")
    for depth in range(len(parts) - 1, 0, -1):
        if not any(map(_WILDCARD.search, parts[depth:])):
            continue
        root = files.sibling(path, "/".join(parts[:depth]) or "/")
        if files.kind(root) == fs.FileType.Directory:
            return root, parts[depth:]
    raise NoFilesError(
        f"There is no file or folder {path}. Check the corpus's `path`, and `data`.", path
    )


def _walk(folder: str, pattern: list[str], search: _Search) -> Iterator[CorpusFile]:
    """The files below `folder` that match; a folder that matches gives all of its files."""
    if search.outside is not None and _identity(folder) == _identity(search.outside):
        return
    entries = {entry.base_name: entry for entry in files.entries(folder)}
    table = _table_format(folder, set(entries))
    if table == "Delta":
        for name, logged in delta.current_files(folder).items():
            if _matches(name.split("/"), pattern):
                yield CorpusFile(files.join(folder, name), name, delta=logged)
        return
    if table == "Spark":
        yield from _walk_committed(folder, pattern, search)
        return
    for file in _walk_entries(folder, entries, pattern, search):
        if table:
            raise JobError(
                f"{folder} holds a table in the {table} format, which raybatch cannot read: its "
                "files have deleted and outdated rows too. Export the table to Parquet."
            )
        yield file


def _walk_committed(folder: str, pattern: list[str], search: _Search) -> Iterator[CorpusFile]:
    """As `_walk`, in a folder that Spark streams to."""
    committed = spark.committed_files(folder)
    # Listed after the log is read, so that no batch is seen in part.
    entries = {entry.base_name: entry for entry in files.entries(folder)}
    for file in _walk_entries(folder, entries, pattern, search):
        if posixpath.relpath(files.inner_path(file.path), files.inner_path(folder)) in committed:
            yield file
        else:
            search.uncommitted.append(file.path)


def _walk_entries(
    folder: str, entries: dict[str, fs.FileInfo], pattern: list[str], search: _Search
) -> Iterator[CorpusFile]:
    wanted, rest = (pattern[0], pattern[1:]) if pattern else ("*", [])
    if wanted == "**":
        yield from _walk_entries(folder, entries, rest, search)
    shown = {entry.base_name: entry for entry in _data_entries(folder, entries, wanted)}
    for name, entry in entries.items():
        path = files.sibling(folder, entry.path)
        if name not in shown:
            if not rest and wanted not in entries and fnmatch.fnmatchcase(name, wanted):
                search.hidden.append(path)
        elif entry.type == fs.FileType.Directory:
            if wanted != "**" or rest:
                yield from _walk(path, pattern if wanted == "**" else rest, search)
        elif not rest:
            yield CorpusFile(path, path)


def _matches(names: list[str], pattern: list[str]) -> bool:
    """Whether the pattern matches a path, or one of its folders."""
    if not (names and pattern):
        return not pattern
    if pattern[0] == "**":
        return any(_matches(names[depth:], pattern[1:]) for depth in range(len(names)))
    is_match = names[0] == pattern[0] or fnmatch.fnmatchcase(names[0], pattern[0])
    return is_match and _matches(names[1:], pattern[1:])


def _data_entries(folder: str, entries: dict[str, fs.FileInfo], wanted: str) -> list[fs.FileInfo]:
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
    is_not_data = any(map(_NOT_DATA.fullmatch, [name, streams.rotated_from(name) or ""]))
    return (marked and name[0] != wanted[0]) or is_not_data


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
