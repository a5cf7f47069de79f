"""There is a group of rows of a new kind, perhaps larger than the job's limit allows."""

from collections.abc import Collection
from dataclasses import replace

from raybatch.groups import PERMUTATIONS
from raybatch.report.checks.finding import Check, Finding
from raybatch.report.checks.rows import Rows, level, on_rows, share_of
from raybatch.report.schema import Group, Measurements
from raybatch.report.stats.groups import named
from raybatch.report.wording import percent, with_late

LEVEL_FACTOR = 2  # a group must also be large, so the check fires less often than its level allows


def alert(report: Measurements, rows: Rows) -> Finding | None:
    if not any(rows.groups.values()):
        return None
    clause, export, figures, group = _largest(report, rows, rows.groups)
    finding = rows.over_limit(report, CHECK.name, clause, export, **figures)
    return finding and _dated(finding, group)


def standard(report: Measurements, rows: Rows) -> Finding | None:
    """The search lists groups on weaker evidence than a check may fire on."""
    lowest = 1 / (1 + PERMUTATIONS)  # that the search can give
    least = max(LEVEL_FACTOR * level(report["datasets"]), lowest)
    groups = report["groups"].get(rows.dataset, ())
    ids = [g["id"] for g in groups if g["p_value"] <= least and rows.groups.get(g["id"])]
    if rows.domain == "out" or not ids:
        return None
    clause, export, figures, group = _largest(report, rows, ids)
    return _dated(rows.finding(CHECK.name, "warning", f"{clause}.", export, **figures), group)


def _largest(
    report: Measurements, rows: Rows, ids: Collection[int]
) -> tuple[str, str, dict[str, float], Group | None]:
    """A clause about it, the command that exports it, its figures, and the group."""
    largest = max(ids, key=rows.groups.__getitem__)
    figures = share_of(rows.groups[largest], rows.scored) | {"group": largest}
    group = next((g for g in report["groups"].get(rows.dataset, ()) if g["id"] == largest), None)
    kinds = "a new kind of row:"
    if len(ids) > 1:
        kinds = f"{len(ids)} new kinds of rows. The largest is"
    name = named(group) if group else f"group {largest}"
    size = f"{percent(figures['share'])} of its {rows.new}rows"
    export = rows.export(report, f"group-{largest}", "--group", str(largest))
    return f"{rows.dataset} has {kinds} {name}, with {size}", export, figures, group


def _dated(finding: Finding, group: Group | None) -> Finding:
    if not group:
        return finding
    sentence, since = with_late(finding.sentence, group.get("late")), group.get("since")
    sentence += f" It appeared on {since}." if since else ""
    return replace(finding, sentence=sentence, since=since)


CHECK = Check("group_share", on_rows(alert, standard))
