"""Erasing rows from what people read: every report, and the logs.

An earlier date's report cannot be measured again, so each is edited, and its page drawn anew. Its
counts and shares stay as its run found them.
"""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import jinja2
import pyarrow as pa
from markupsafe import escape

from raybatch import files
from raybatch.commands.forget.matching import SHORTEST
from raybatch.commands.forget.search import Erased
from raybatch.corpus.layout import KEEP, KEPT_BY
from raybatch.groups.words import hash_of, words_of
from raybatch.pipeline.reports import ROW_LISTS, dated_reports, draw_page, without_rows
from raybatch.report.checks import judge
from raybatch.report.render import page
from raybatch.report.render.export import spelled
from raybatch.report.stats.slices import count_by
from raybatch.store.catalog import Catalog
from raybatch.store.keys import KEY, row_keys, shares_text
from raybatch.text import excerpt, joined

log = logging.getLogger("raybatch")

SliceRows = Counter[tuple[str, Any]]  # erased rows, by a `by` column and their value in it
# Among the fields of a listed row.
_OF_THE_USER = ("id", "text", "text_pair", "output", "error", "unsupported", "samples", "slices")


def slices_of(rows: pa.Table) -> SliceRows:
    names = (name for name in rows.column_names if name.startswith(KEEP + KEPT_BY))
    counts = ((name, count_by(rows[name], rows)) for name in names)
    return SliceRows(
        {
            (name.removeprefix(KEEP + KEPT_BY), value): int(sums[0])
            for name, by_value in counts
            for value, sums in by_value.items()
        }
    )


def follow_ids(catalog: Catalog, erased: Erased) -> None:
    """A report may be the last place that knows an id's text, under that id or another."""
    keys = pa.array(erased.keys, KEY)
    for name in _names(catalog):
        for dataset, rows in _lists(_read(catalog.document(f"{name}.json")) or {}):
            texts, pairs = ([row.get(key) for row in rows] for key in ("text", "text_pair"))
            is_known = shares_text(row_keys(texts, None, pairs), keys)
            for row, has_key in zip(rows, is_known, strict=True):
                is_asked = _is_asked(erased, dataset, row["id"])
                is_asked &= (dataset, spelled(row["id"])) not in erased.lone_ids
                if (is_asked or has_key) and row.get("text"):
                    erased.add([(row["text"], row.get("text_pair"))])


def erase_from_reports(
    catalog: Catalog, erased: Erased, slices: SliceRows, words: set[int]
) -> Counter[tuple[str, str]]:
    """`words` are the hashes of those that only the erased rows had."""
    output, counts = catalog.output, Counter[tuple[str, str]]()
    for name in _names(catalog):
        place, html = "reports/" if "/" in name else "report.html and .json", f"{name}.html"
        if (report := _read(catalog.document(f"{name}.json"))) is None:
            counts[place, "damaged file"] += 1  # nothing tells what its page shows
            catalog.delete(f"{name}.json")
            catalog.delete(html)
            continue
        has_page = files.exists(output.path(html))
        drawn = files.read_bytes(output.path(html)).decode(errors="replace") if has_page else ""
        heads = (text for text in map(excerpt, erased.texts) if len(text) >= SHORTEST)
        mentions = _erase_from(report, erased, slices, words)
        if mentions := mentions or sum(f">{escape(head)}<" in drawn for head in heads):
            counts[place, "mention"] += mentions
            _stage(catalog, name, report, has_page=has_page)

    # A run keeps rows' texts out of its log and its errors, but cannot know every library's.
    logs = (f"logs/{entry.base_name}" for entry in files.entries(output.path("logs")))
    for name in (*logs, "manifest.json", "refusal.json", "metrics.prom"):
        if files.exists(path := output.path(name)):
            content = files.read_bytes(path).decode(errors="replace")
            content, mentions = _without_texts(name, content, erased)
            if mentions:
                counts["logs/" if "/" in name else name, "mention"] += mentions
                files.publish(catalog.staged.path(name), content.encode())
    return counts


def _without_texts(name: str, content: str, erased: Erased) -> tuple[str, int]:
    """Of a JSON file only the error is edited, since the rest is the user's job."""
    if not name.endswith(".json"):
        return erased.quotations.hidden(content)
    try:
        stored = dict(json.loads(content))
    except (ValueError, TypeError):
        return erased.quotations.hidden(content)
    error, mentions = erased.quotations.hidden(stored.get("error") or "")
    return json.dumps(stored | {"error": error}, indent=1), mentions


def _erase_from(report: Any, erased: Erased, erased_rows: SliceRows, words: set[int]) -> int:
    """In place. Returns the number of mentions."""
    mentions = 0
    for dataset, rows in _lists(report):
        for row in rows:
            if erased.shows(row.get("nearest")) or erased.quotations.are_in(row.get("nearest")):
                mentions, row["nearest"] = mentions + 1, None
        kept = [row for row in rows if not _is_erased(row, dataset, erased)]
        mentions, rows[:] = mentions + len(rows) - len(kept), kept
    named = 0  # what a finding may name
    for dataset, groups in report["groups"].items():
        named += sum(_erase_from_group(group, dataset, erased, words) for group in groups)
    holders = chain(report["arrivals"].values(), *report["groups"].values())
    for slices in (*report["slices"].values(), *(one.get("slices", []) for one in holders)):
        kept = [s for s in slices if s["rows"] > erased_rows[s["column"], s["value"]]]
        named, slices[:] = named + len(slices) - len(kept), kept
    if named:
        report |= judge(report)
    return mentions + named


def _is_erased(row: dict[str, Any], dataset: str, erased: Erased) -> bool:
    """Of a row as a report lists it."""
    is_shown = erased.shows(_joined(row)) or (row.get("output") or "").strip() in erased.sides
    is_quoted = erased.quotations.are_in([row.get(key) for key in _OF_THE_USER])
    is_lone = (dataset, spelled(row["id"])) in erased.lone_ids
    return _is_asked(erased, dataset, row["id"]) or is_shown or is_quoted or is_lone


def _erase_from_group(group: dict[str, Any], dataset: str, erased: Erased, gone: set[int]) -> int:
    """In place. `gone` are the hashes of words, which stay only if another example has them."""
    rows = [{"id": i, "text": t} for i, t in zip(group["examples"], group["texts"], strict=True)]
    kept = [row for row in rows if not _is_erased(row, dataset, erased)]
    shown = {word for row in kept for word in words_of(row["text"])}
    words = [word for word in group["words"] if word in shown or hash_of(word) not in gone]
    mentions = len(rows) - len(kept) + len(group["words"]) - len(words)
    group["examples"], group["texts"] = ([row[key] for row in kept] for key in ("id", "text"))
    group["words"] = words
    return mentions


def _stage(catalog: Catalog, name: str, report: Any, *, has_page: bool) -> None:
    shown = report
    if report["run"] != catalog.state.get("report", {}).get("run"):
        note = "Drawn again after an erasure. Its models and settings are shown as they are now."
        shown = report | {"notes": [*report["notes"], note]}
        shown |= judge(shown)
    try:
        if has_page:
            drawn = page.with_timing(draw_page(shown, catalog), shown)
            files.publish(catalog.staged.path(f"{name}.html"), drawn.encode())
    except (KeyError, jinja2.UndefinedError):  # it is of another job than today's
        log.warning("%s.html cannot be drawn again, so it goes whole.", catalog.output.path(name))
        catalog.delete(f"{name}.html")
        report = without_rows(report)  # a report with no page must show no rows
    files.publish_json(catalog.staged.path(f"{name}.json"), report)


def _is_asked(erased: Erased, dataset: str, id_: Any) -> bool:
    return erased.has_id(spelled(id_), dataset)


def _names(catalog: Catalog) -> list[str]:
    """Without their endings."""
    last = (files.exists(catalog.output.path(f"report.{suffix}")) for suffix in ("json", "html"))
    return ["report"] * any(last) + sorted(
        {f"reports/{date}" for date, _ in dated_reports(catalog)}
    )


def _read(path: str) -> dict[str, Any] | None:
    try:
        report = dict(files.read_json(path))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return report if "run" in report else None


def _lists(report: dict[str, Any]) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for key in ROW_LISTS:
        yield from report.get(key, {}).items()


def _joined(row: dict[str, Any]) -> str:
    return joined(row.get("text"), row.get("text_pair"))
