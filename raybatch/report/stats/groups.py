"""The groups of `report.json`: what the search found, with the number of rows in each."""

import pyarrow as pa
import pyarrow.compute as pc

from raybatch.groups.words import spelled
from raybatch.report.schema import Group
from raybatch.report.stats.summary import Summary
from raybatch.report.wording import counted, number
from raybatch.store.groups import Search
from raybatch.text import shortened

MOST_EXAMPLES = 5


def described(
    search: Search, members: pa.Table | None, summary: Summary, examples: int
) -> list[Group]:
    """Largest excess first. `members` are from the table `groups`, and `summary` is of the rows
    that were searched.
    """
    groups, shown = [], min(examples, MOST_EXAMPLES)
    scored = summary.counts["rows"] - summary.counts["failed"]
    for group in search.groups:
        ids, texts = [], []
        if members and examples:
            of_group = members.filter(pc.field("group") == group.id)
            ids, texts = of_group["id"][:shown].to_pylist(), of_group["text"].to_pylist()
        groups.append(
            Group(
                id=group.id,
                rows=summary.groups[group.id],
                flagged=0,  # `add_onsets` fills in this, `since`, `slices` and `days`
                expected=group.expected_share * scored,
                p_value=group.p_value,
                words=spelled(group.words, texts),
                language=group.language,
                since=None,
                slices=[],
                days=[],
                examples=ids,
                texts=texts[:shown],
            )
        )
    return sorted(groups, key=lambda group: group["expected"] - group["rows"])


def named(group: Group) -> str:
    words = shortened(", ".join(group["words"][:3]), 60)
    if language := group.get("language"):  # an older report has none
        words = f"in {language}: {words}".removesuffix(": ")
    return f"group {group['id']} ({words})" if words else f"group {group['id']}"


def sized(group: Group) -> str:
    return f"{counted(group['rows'], 'row')}, against {number(group['expected'])} expected"
