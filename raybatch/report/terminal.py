"""Results as tables on standard output. Users' text is never taken for markup or escape codes."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from raybatch.text import printable

Report = Mapping[str, Any]


def say(line: str = "", style: str = "") -> None:
    _console().print(Text(printable(line), style), soft_wrap=True)


def show_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, name in enumerate(header):
        table.add_column(
            name, justify="left" if position < text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row))
    _console().print(table)
    say()


def print_report(report: Report, output: str) -> None:
    _print_detection(report)
    print_datasets(report)
    if agreement := report["cluster"]["agreement"]:
        _print_gangs(report["cluster"]["gangs"])
        say(
            f"Spread and packed members agree: their scores differ by {agreement['difference']:.1e}"
            f", where {agreement['tolerance']:g} is allowed."
        )
    for note in report["notes"]:
        say(f"Note: {note}")
    for alert in report["alerts"]:
        kind = alert["kind"].removesuffix("_share")
        say(
            f"ALERT: {alert['share']:.1%} of {alert['dataset']} {kind}, "
            f"above the limit of {alert['limit']:.1%}.",
            "bold red",
        )
    say(f"Done in {report['timing']['total_s']:.0f} s. Scores and report.json are in {output}")


def print_datasets(report: Report) -> None:
    flag, rows = report["flag"], []
    for name, figures in report["datasets"].items():
        drift = report["drift"][name]
        shift = drift["scores"].get(flag["score"], {}).get("mean_percentile")
        before = [run["flagged_share"] for run in drift["earlier"] if run["comparable"]]
        counts = (figures[key] for key in ("rows", "computed", "reused", "failed", "flagged"))
        shares = (figures["flagged_share"], before[-1] if before else None, shift)
        rows.append([name, *counts, *(None if s is None else f"{s:.1%}" for s in shares)])
    header = [
        "dataset",
        "rows",
        "computed",
        "reused",
        "failed",
        "flagged",
        "share",
        "before",
        "pctl",
    ]
    if rows:
        show_table(header, rows)
    if flag["threshold"] is not None:
        say(
            f"Flagged by {flag['score']}: up to {100 * flag['rate']:g}% of in-domain rows would be."
        )
        say("before: the last run's share. pctl: mean percentile among calibration rows.")


def _print_detection(report: Report) -> None:
    for (inside, outside), pair in groupby(report["detection"], lambda d: (d["in"], d["out"])):
        found = list(pair)
        say(f"{inside} (in) against {outside} (out)", "bold")
        if all(row["auroc"] is None for row in found):
            say(f"No figures: {found[0]['reason']}.\n")
            continue
        best = max(row["auroc"] for row in found)
        rows = (
            [
                row["score"],
                f"{row['auroc']:.3f} ± {row['auroc_std']:.3f}",
                f"{row['aupr']:.3f}",
                f"{row['fpr95']:.3f}",
                "best" if row["auroc"] == best and len(found) > 1 else "",
            ]
            for row in found
        )
        show_table(["score", "AUROC", "AUPR", "FPR95", ""], rows)


def _print_gangs(gangs: Sequence[Report]) -> None:
    rows = (
        [number, member, actor["host"], actor["node"], _device(actor), gang["backend"]]
        for number, gang in enumerate(gangs)
        for actor in gang["actors"]
        for member in actor["members"]
    )
    show_table(["gang", "member", "host", "node", "device", "backend"], rows, text_columns=6)


def _device(actor: Report) -> str:
    return f"{actor['device']} (GPU {actor['gpu']})" if actor["gpu"] else str(actor["device"])


def _cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def _console() -> Console:
    # A log has no width to fit, and a wrapped name could not be searched for.
    return Console(highlight=False, width=None if sys.stdout.isatty() else 400)
