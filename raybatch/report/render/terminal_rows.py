"""What the terminal shows of a dataset's new rows, as far as it has room."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from raybatch.report.explain.unsupported import least_supported
from raybatch.report.render.console import Lines, clipped, paragraph
from raybatch.report.schema import Report
from raybatch.report.stats import comparison
from raybatch.report.stats.groups import sized
from raybatch.report.wording import code_point, counted, percent, token_label
from raybatch.scores.answers import review_score
from raybatch.text import joined, shortened

MOST_ROWS = 5
MOST_CLASSES = 3
MOST_LOST = 4

Row = TypeVar("Row", bound=Mapping[str, Any])


def listings(report: Report, dataset: str) -> Iterator[list[Lines]]:
    """Each is a list of entries, the most telling first. The first begins with the title."""
    new = "new " if _has_old_rows(report, dataset) else ""
    by = review_score(report["scores"])
    titled = {
        f"New kinds of rows in {dataset}": _groups,
        f"The least supported {new}sentences in {dataset}": _unsupported,
        f"The {new}answers to review first in {dataset}, by {by}": _review,
        f"The most unusual {new}rows of {dataset}": _unusual,
    }
    for title, entries_of in titled.items():
        if entries := list(entries_of(report, dataset))[:MOST_ROWS]:
            yield [paragraph(title, "bold") + entries[0], *entries[1:]]


def remarks(report: Report, dataset: str) -> Iterator[Lines]:
    has_old_rows = _has_old_rows(report, dataset)
    mix = report["arrivals"][dataset]["classes"] if has_old_rows else report["classes"].get(dataset)
    if mix:
        shares = (
            f"{shortened(c['name'], 40)} {percent(c['share'])}"
            + ("" if c["expected"] is None else f" (usually {percent(c['expected'])})")
            for c in comparison.telling_classes(mix)[:MOST_CLASSES]
        )
        where = f"the new rows of {dataset}" if has_old_rows else dataset
        yield paragraph(f"Predicted classes in {where}: {', '.join(shares)}")
    if lost := report["lost_characters"].get(dataset):
        commonest = ", ".join(
            f"{c['character']} ({code_point(c['character'])}) in {c['rows']:,}"
            for c in lost["commonest"][:MOST_LOST]
        )
        rows = f"{counted(lost['rows'], 'row')} of {dataset}{', old and new' * has_old_rows}"
        yield paragraph(f"Lost characters in {rows}: {commonest}")


def _groups(report: Report, dataset: str) -> Iterator[Lines]:
    for group in report["groups"].get(dataset, ()):
        central = clipped("    such as:", group["texts"][0]) if group["texts"] else []
        language = f", in {group['language']}" if group.get("language") else ""
        figures = f"{sized(group)}{language}: {', '.join(group['words'])}".removesuffix(": ")
        yield clipped(f"  group {group['id']}:", figures, 2) + central


def _unusual(report: Report, dataset: str) -> Iterator[Lines]:
    if report["flag"]["score"] == review_score(report["scores"]):
        return  # they are the answers to review
    rows: Sequence[Mapping[str, Any]] = _new(
        report, dataset, report["flagged_rows"].get(dataset, ())
    )
    if report["flag"]["threshold"] is None:
        rows = _new(report, dataset, report["examples"].get(dataset, ()))
    for row in rows[:MOST_ROWS]:
        reason = f" ({shortened(row['reason'], 30)})" if row["reason"] else ""
        lines = clipped(f"  {_id(row)}{reason}:", joined(row["text"], row["text_pair"]))
        if row["nearest"] and not reason:
            lines += clipped("    nearest familiar row:", row["nearest"])
        yield lines


def _unsupported(report: Report, dataset: str) -> Iterator[Lines]:
    rows = _new(report, dataset, report["least_supported"].get(dataset, ()))
    for row, sentence in least_supported(rows):
        lines = clipped(f"  {sentence['score']:5.2f}  {_id(row)}:", sentence["text"], 2)
        yield lines + clipped("         evidence:", sentence["evidence"], 2)


def _review(report: Report, dataset: str) -> Iterator[Lines]:
    score = review_score(report["scores"]) or ""
    for row in _new(report, dataset, report["review"].get(dataset, ()))[:MOST_ROWS]:
        tokens = (f"{token_label(t)} {t['probability']:.0%}" for t in row.get("doubtful", ()))
        details = {
            "answer": row["output"] or row.get("prediction"),
            "doubtful": ", ".join(tokens),
            "sample": next(iter(row.get("samples", ())), None),
        }
        question = joined(row["text"], row["text_pair"])
        lines = clipped(f"  {row['scores'][score]:5.2f}  {_id(row)}:", question)
        for label, text in details.items():
            if text:
                lines += clipped(f"         {label}:", text, 2 if label == "answer" else 1)
        yield lines


def _id(row: Mapping[str, Any]) -> str:
    return f"id {shortened(str(row['id']), 36)}"


def _new(report: Report, dataset: str, rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if row.get("new") or not _has_old_rows(report, dataset)]


def _has_old_rows(report: Report, dataset: str) -> bool:
    return report["datasets"][dataset]["new"]["rows"] < report["datasets"][dataset]["rows"]
