"""What the page's lists and their items tell `page.js`, so that it can filter and count them.

A key is a control's name and value, such as `slice=app=web` or `day=2026-01-02`. A report of an
earlier release does not know its rows' slices and days.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast
from urllib.parse import urlencode

from raybatch.report.checks.rows import new_rows
from raybatch.report.schema import Explained, Group, Report, Slice
from raybatch.report.stats.slice_values import slice_option, spelled_value

MOST_SLICES = 12  # in one table
MOST_DAYS = 31  # likewise
_NEW = "new=1"

Keys = dict[str, int]  # how many of an item's rows each key matches


def row_keys(row: Mapping[str, Any]) -> Keys:
    keys = [_slice_key(column, value) for column, value in row.get("slices", {}).items()]
    keys += (f"{name}={row[name]}" for name in ("day", "group", "reason") if row.get(name))
    return dict.fromkeys(keys + [_NEW] * bool(row.get("new")), 1)


def group_keys(group: Group) -> Keys:
    keys = {_slice_key(s["column"], s["value"]): s["rows"] for s in group.get("slices", ())}
    return keys | {f"day={day['day']}": day["rows"] for day in group.get("days", ())}


def list_of(report: Report, dataset: str, noun: str) -> dict[str, Any]:
    """The controls that a list follows, and the starts of the keys that its command can take."""
    options = {f"slice={one['column']}" for one in report["slices"].get(dataset, ())}
    options |= {"day"} if dataset in report["timeline"] else set()
    return {"noun": noun, "filters": ["slice", "day"], "options": sorted(options), "totals": []}


def flagged_list(report: Report, dataset: str, listed: int) -> dict[str, Any]:
    """`totals` has the number of flagged rows for some sets of keys, the empty set first."""
    figures, described = report["datasets"][dataset], list_of(report, dataset, "flagged rows")
    described["filters"] += ["group", "reason", "new", "search"]
    described["options"] += ["new", *(f"group={n}" for n in report["drift"][dataset]["groups"])]
    totals: list[tuple[list[str], int | None]] = [([], figures["flagged"])]
    described["totals"] = totals
    if listed == figures["flagged"]:
        return described
    new = new_rows(report, dataset)
    of_latest = [_NEW] * bool(new)
    totals.append(([_NEW], figures["new"]["flagged"]))
    for also, slices in (
        ([], report["slices"].get(dataset, ())),
        ([_NEW], new.slices if new else ()),
    ):
        totals += (([*also, _slice_key(s["column"], s["value"])], s["flagged"]) for s in slices)
    days = report["timeline"].get(dataset, [])[-MOST_DAYS:]
    totals += (([f"day={day['day']}"], day["flagged"]) for day in days)
    totals += _slices_by_day(report["slices"].get(dataset, ()), new.slices if new else ())
    groups = (group for group in report["groups"].get(dataset, ()) if "flagged" in group)
    totals += (([*of_latest, f"group={group['id']}"], group["flagged"]) for group in groups)
    return described


def slice_choices(report: Report) -> dict[str, dict[str, str]]:
    """By column, the label of each slice that the page shows, under its `--slice` argument."""
    pairs = [pair for row in _listed_rows(report) for pair in row.get("slices", {}).items()]
    tables = [*report["slices"].values(), *(new["slices"] for new in report["arrivals"].values())]
    named: list[Any] = [one for table in tables for one in table[:MOST_SLICES]]
    named += (one for group in _groups(report) for one in group.get("slices", ()))
    choices: dict[str, dict[str, str]] = {}
    for column, value in [*pairs, *((one["column"], one["value"]) for one in named)]:
        choices.setdefault(column, {})[slice_option(column, value)] = slice_label(column, value)
    return {column: dict(sorted(labels.items())) for column, labels in sorted(choices.items())}


def day_choices(report: Report) -> list[str]:
    """The latest first."""
    dated: list[Any] = [*_listed_rows(report)]
    dated += (day for days in report["timeline"].values() for day in days[-MOST_DAYS:])
    dated += (day for group in _groups(report) for day in group.get("days", ()))
    return sorted({one["day"] for one in dated if one.get("day")}, reverse=True)


def slice_label(column: str, value: Any) -> str:
    return f"{column} = {spelled_value(value)}"


def query(report: Report, dataset: str, **chosen: Any) -> str:
    """The filters of a link to some of a dataset's rows, as the page's address holds them."""
    if one := chosen.get("slice"):
        chosen["slice"] = slice_option(one["column"], one["value"])
    chosen["new"] = int(bool(chosen.get("new")))
    chosen = {"dataset": len(report["datasets"]) > 1 and dataset} | chosen
    return urlencode({name: value for name, value in chosen.items() if value})


def _slice_key(column: str, value: Any) -> str:
    return f"slice={slice_option(column, value)}"


def _slices_by_day(whole: Sequence[Slice], new: Sequence[Slice]) -> Iterator[tuple[list[str], int]]:
    """The flagged rows of each day of the bad slices.

    Such days may hold rows that have left the corpus, so they count only if they add up.
    """
    flagged = {_slice_key(one["column"], one["value"]): one["flagged"] for one in whole}
    for one in (*whole, *new):
        key, onset = _slice_key(one["column"], one["value"]), one.get("onset")
        days = one.get("days", []) if onset and onset["basis"] == "time" else []
        if sum(day["flagged"] for day in days) == flagged.get(key):
            yield from (([key, f"day={day['day']}"], day["flagged"]) for day in days[-MOST_DAYS:])


def _listed_rows(report: Report) -> Iterator[Explained]:
    for rows in (*report["flagged_rows"].values(), *report["review"].values()):
        yield from cast(Sequence[Explained], rows)


def _groups(report: Report) -> Iterable[Group]:
    return (group for groups in report["groups"].values() for group in groups)
