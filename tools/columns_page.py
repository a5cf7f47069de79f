"""The reference of an output folder's columns and tables, from their declarations."""

import re
from collections.abc import Iterator

from raybatch.columns import COLUMNS
from raybatch.store.tables import TABLES


def page() -> Iterator[str]:
    yield "# Columns and tables"
    yield "## The columns of scores/"
    yield (
        "Besides these, each [score](scores.md) has a column, and so has each signal of `ood` and "
        "`meta`. The job keys `keep` and `by` add columns of the corpus. A column that holds text, "
        "or anything from which the text could be guessed, is null once its row has left the "
        "corpus."
    )
    yield _columns(is_public=True)
    yield "## The further columns of rows/"
    yield (
        "`rows/` has the columns above and these, in files that only raybatch should read. Those "
        "that hold text are [kept as long as the row's results are](../retention.md)."
    )
    yield _columns(is_public=False)
    yield "## Tables"
    yield "Each is a subfolder of the output folder, and `catalog.json` lists its files."
    lines = (f"| `{table.name}/` | {table.description} |" for table in TABLES)
    yield "\n".join(["| Table | What it holds |", "|---|---|", *lines])


def _columns(*, is_public: bool) -> str:
    lines = ["| Column | Type | Holds text | Meaning |", "|---|---|---|---|"]
    for column in (column for column in COLUMNS if column.is_public == is_public):
        kind = re.sub(r"<item: (.*)>", r" of \1", str(column.type or "as in the corpus"))
        kind = re.sub(r"struct<(.*)>", r"{\1}", kind)
        holds_text = "yes" if column.holds_text else "no"
        lines.append(f"| `{column.name}` | {kind} | {holds_text} | {column.description} |")
    return "\n".join(lines)
