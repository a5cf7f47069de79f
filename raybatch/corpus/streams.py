"""A corpus file as bytes, text or lines, whatever its compression."""

import codecs
import contextlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import IO, TextIO, TypeVar

import pyarrow as pa

from raybatch import files
from raybatch.corpus import limits
from raybatch.corpus.layout import CorpusFile
from raybatch.errors import JobError, RunError

T = TypeVar("T")

COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".lz4": "lz4",
    ".xz": "xz",
    ".zip": "zip",
}
_DAMAGE = (OSError, EOFError, pa.ArrowInvalid, lzma.LZMAError, zipfile.BadZipFile, zlib.error)


def suffixes(path: str) -> tuple[str, str | None]:
    """The extension and the compression: (".csv", "gzip") for `a.CSV.gz`."""
    name = PurePosixPath(files.inner_path(path).lower())
    compression = COMPRESSIONS.get(name.suffix)
    return PurePosixPath(name.stem).suffix if compression else name.suffix, compression


@contextlib.contextmanager
def blaming(file: CorpusFile) -> Iterator[None]:
    """Turn a library's complaint about a file's bytes into a message that names the file."""
    try:
        yield
    except UnicodeError as error:
        raise JobError(
            f"{file.path} is not text in the corpus's encoding ({_bad_bytes(error)}). Set "
            "`encoding`: files from Windows are often in cp1252 or utf-16."
        ) from error
    except (FileNotFoundError, PermissionError) as error:
        raise JobError(f"Cannot open {file.path}: {error}") from error
    except _DAMAGE as error:
        if "AWS Error" in str(error):
            # The store failed, not the file, so another try may work.
            raise RunError(f"Cannot read {file.path}: {error}") from error
        raise JobError(
            f"{file.path} is half-written, damaged or not what its name says ({error}). "
            "Write it again, or leave it out of the corpus."
        ) from error


def _bad_bytes(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return str(error)
    near = bytes(error.object[max(0, error.start - 20) : error.end + 10])
    return f"{error.encoding} cannot read {repr(near)[1:]}"


@contextlib.contextmanager
def open_bytes(file: CorpusFile) -> Iterator[IO[bytes]]:
    _, compression = suffixes(file.path)
    # Each read of an object store is a request, so those are made large.
    buffer_size = 4 << 20 if files.is_uri(file.path) else 64 << 10
    with io.BufferedReader(files.open_file(file.path), buffer_size) as raw:
        if compression is None:
            yield raw
        elif compression == "xz":  # Arrow has no codec for this, nor for zip
            with lzma.open(raw) as unpacked:
                yield unpacked
        elif compression == "zip":
            yield _only_member(file, zipfile.ZipFile(raw))
        else:
            yield pa.CompressedInputStream(raw, compression)


def _only_member(file: CorpusFile, archive: zipfile.ZipFile) -> IO[bytes]:
    members = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
    if len(members) != 1:
        raise JobError(f"{file.path} holds {len(members)} files, not one. Unpack it first.")
    try:
        return archive.open(members[0])
    except RuntimeError as error:  # it is encrypted, or packed in a way that Python lacks
        raise JobError(f"Cannot read {file.path} ({error}). Unpack it first.") from error


@contextlib.contextmanager
def open_text(file: CorpusFile, encoding: str) -> Iterator[TextIO]:
    """The file's text, without a byte-order mark and with its line ends as they are."""
    try:
        "".encode(encoding)
    except LookupError as error:
        raise JobError(
            f"`encoding` is {encoding!r}, which is no text encoding. Try utf-8, cp1252 or utf-16."
        ) from error
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    with open_bytes(file) as stream, io.TextIOWrapper(stream, encoding, newline="") as text:
        yield text


def check_encoding(file: CorpusFile, encoding: str) -> None:
    """Refuse the two mistakes that decode without an error."""
    with open_text(file, encoding) as text:
        head = text.read(200)
    if head.startswith(codecs.BOM_UTF8.decode("latin-1")):
        raise JobError(f"{file.path} is marked as UTF-8, but `encoding` is {encoding}. Remove it.")
    if head.count("\0") > max(2, 0.4 * len(head)):
        raise JobError(
            f"Half of {file.path} is zero bytes. Set `encoding` to utf-16-le or utf-16-be."
        )


def lines(file: CorpusFile, text: TextIO) -> Iterator[str]:
    """The lines with their ends. No line takes more memory than the limit."""
    limit = limits.RECORD_CHARACTERS
    number = 0
    while line := text.readline(limit + 1):
        number += 1
        if len(line) > limit:
            raise too_long(file, f"line {number}")
        yield line


def too_long(file: CorpusFile, place: str) -> JobError:
    return JobError(
        f"{file.path}: {place} is longer than the limit of {limits.RECORD_CHARACTERS:,} "
        "characters. Write the file with one row a line, and split rows of that size."
    )


def chunks(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Rows, each given with its size, in lists that make one batch each."""
    chunk: list[T] = []
    total = 0
    for row, size in sized:
        chunk.append(row)
        total += size
        if len(chunk) >= limits.BATCH_ROWS or total >= limits.BATCH_BYTES:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
