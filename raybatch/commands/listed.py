"""A file of rows to accept, and which of the stored rows it means."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import starmap
from operator import eq
from typing import Any, NamedTuple

from raybatch import corpus, files
from raybatch.corpus import ratings, streams
from raybatch.corpus.formats import SPREADSHEETS, format_of, open_reader
from raybatch.corpus.layout import KEEP, fold
from raybatch.corpus.messages import conversation, is_conversation
from raybatch.errors import JobError
from raybatch.report.render.export import spelled
from raybatch.report.wording import counted
from raybatch.store.accepted import MOST_ROWS
from raybatch.store.data_files import NAME
from raybatch.text import unguarded

log = logging.getLogger("raybatch")

_CODE_PAGES = ("cp1252", "latin-1", "cp1250", "cp1251", "mac-roman")
_UNDECODED = re.compile("[\x80-\x9f\ufffd]")


class Content(NamedTuple):
    """All that a row's key is made of."""

    text: str
    text_pair: str | None
    messages: str | None  # as JSON
    output: str | None

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Content":
        return cls(row["text"], *map(row.get, cls._fields[1:]))

    def as_scored(self) -> "Content":
        """The text of a chat is its last user message, whatever a spreadsheet made of its cell."""
        if not self.messages:
            return self
        return self._replace(text=str(conversation(json.loads(self.messages))[0]))


@dataclass(frozen=True)
class Listed:
    dataset: str | None
    id: str | None
    content: Content | None  # None if only the id says which row it is
    is_backup: bool = False  # whether it is from a copy of `accepted/`, and so needs no matching
    score: float | None = None  # the one that flags rows, as `raybatch rows` writes it


def read_listed(path: str, score: str) -> list[Listed]:
    """The file's distinct rows. `score` names the column of the score that flags rows."""
    distinct: dict[object, Listed] = {}
    blank = 0
    for file in corpus.find_files([path]):
        is_backup = bool(NAME.fullmatch(files.inner_path(file.path).rpartition("/")[2]))
        for row in rows_of(file, score):
            content = Content.of(row) if row.get("text") else None
            number = ratings.quality(row.get(score)) if content else None
            scored = number if isinstance(number, float) else None
            listed = Listed(row.get("dataset"), row.get("id"), content, is_backup, scored)
            if content or listed.id:
                # Two texts that a spreadsheet has damaged may look alike.
                is_in_doubt = not content or "??" in content.text or content.text[0] == "#"
                distinct.setdefault((listed.dataset, content, is_in_doubt and listed.id), listed)
            else:
                blank += 1
            if len(distinct) > MOST_ROWS:
                raise JobError(
                    f"{path} has over {MOST_ROWS:,} rows, which is the most that can be accepted. "
                    "Accept a sample, or add the rows to the job's `fit`."
                )
    if blank:
        log.warning("Passing over %s of %s with no text and no id.", counted(blank, "row"), path)
    return list(distinct.values())


def stored_contents(listed: Iterable[Listed], stored: Iterable[Listed]) -> dict[Listed, Content]:
    """The stored row for each listed one, with the messages and the answer that were scored.

    A spreadsheet may have changed the text. Another corpus may use the same ids, so an id finds a
    row only if the score or what is left of the text bears it out.
    """
    by_text, by_id = defaultdict(list), defaultdict(list)
    for row in listed:
        if row.content:
            by_text[_squeezed(row.content.text)].append(row)
            by_id[_as_number(row.id)].append(row)
    by_id.pop(None, None)
    best: dict[Listed, tuple[list[bool], Content]] = {}
    for candidate in stored if by_text else ():
        if content := candidate.content:
            with_id = by_id.get(_as_number(candidate.id), ())
            for row in (*by_text.get(_squeezed(content.text), ()), *with_id):
                likeness = _likeness(row, candidate)
                if likeness and (row not in best or likeness > best[row][0]):
                    best[row] = likeness, content
    return {row: content for row, (_, content) in best.items()}


def _likeness(row: Listed, stored: Listed) -> list[bool] | None:
    """Of two rows with one text or one id. None if they are not the same row."""
    assert row.content and stored.content
    text, pair = map(_squeezed, row.content[:2])
    stored_text, stored_pair = map(_squeezed, stored.content[:2])
    has_id = _as_number(row.id) == _as_number(stored.id)
    has_text = text == stored_text and pair in ("", stored_pair)
    sides = ((a, b or "") for a, b in zip(row.content[:2], stored.content, strict=False) if a)
    # A spreadsheet saves some ten digits of a number.
    has_score = bool(row.score and math.isclose(row.score, stored.score or 0, rel_tol=1e-6))
    is_same = has_text or (has_id and (has_score or all(starmap(_is_garbled, sides))))
    if row.dataset not in (None, stored.dataset) or not is_same:
        return None
    return [row.id == stored.id, has_id, has_text, *map(eq, row.content, stored.content)]


def _as_number(id_: str | None) -> str | None:
    """As a spreadsheet saves it, which drops leading zeros."""
    return id_.lstrip("0") or "0" if id_ and id_.isdecimal() else id_


def _is_garbled(cell: str, text: str) -> bool:
    """Whether the cell is the text after it was read or saved in a code page."""

    def legible(garbled: str) -> str:  # Windows writes two question marks for an emoji
        return re.sub(r"\?+", "?", _squeezed(_UNDECODED.sub("", garbled)))

    misread = (text.encode().decode(page, "ignore") for page in _CODE_PAGES)
    saved = (text.encode(page, "replace").decode(page) for page in (*_CODE_PAGES, "ascii"))
    return legible(cell) in map(legible, (*misread, *saved))


def _squeezed(text: str | None) -> str:
    return " ".join((text or "").split())


def rows_of(file: corpus.CorpusFile, *more: str) -> Iterator[dict[str, Any]]:
    """The cells that say which row is meant, and those of `more`, where they are not blank."""
    names = _columns(file)
    kept = tuple(name for name in ("dataset", "messages", "output", *more) if fold(name) in names)
    text, pair = "text" if "text" in names else "id", "text_pair" if "text pair" in names else None
    layout = corpus.Layout(text=text, text_pair=pair, keep=kept)
    is_guarded = format_of(file, None) in SPREADSHEETS
    for batch in corpus.read([file], layout, corpus.inspect([file], layout)):
        for read in batch.to_pylist():
            row: dict[str, Any] = {name: spelled(read[KEEP + name]) for name in kept}
            row |= {"id": spelled(read["id"])} if "id" in names else {}
            row |= {name: read.get(name) for name in ("text", "text_pair") if text == "text"}
            row["messages"] = read.get("messages") or _conversation(row.get("messages"))
            yield {k: unguarded(v) if is_guarded else v for k, v in row.items() if v}


def _columns(file: corpus.CorpusFile) -> set[str]:
    faults = []
    for name in ("text", "id"):
        try:
            with streams.blaming(file):
                names = set(map(fold, open_reader(file, corpus.Layout(text=name)).source.names))
        except JobError as error:
            faults.append(f" {error}")
        else:
            if name in names:
                return names
    cause = next((fault for fault in faults if "has no column" not in fault), "")
    raise JobError(f"Cannot find a column `text` or `id` in {file.path}.{cause}")


def _conversation(cell: str | None) -> str | None:
    """As canonical JSON. None if it holds something else, or a spreadsheet has cut it."""
    with suppress(ValueError):
        if is_conversation(messages := json.loads(cell or "")):
            return conversation(messages)[1]
    return None
