"""The command that checks this machine's devices."""

from dataclasses import asdict
from itertools import groupby
from typing import TYPE_CHECKING, Any

import click

from raybatch.cli.options import JsonCommand, json_option

if TYPE_CHECKING:
    from raybatch.doctor.examine import DeviceReport


@click.command(cls=JsonCommand)
@json_option
def doctor(as_json: bool) -> tuple[Any, int]:
    """Check that this machine's CPU and GPUs compute rightly, and measure their speed.

    Runs each kind of pass on each device, in each of its precisions, with small random models, and
    compares the results with the CPU's. Then it measures rows a second, beside transformers'
    `generate` and a plain encoder loop. It needs no network and no Ray.

    Exits with 1 on a mismatch, or if there is a GPU that torch cannot use.
    """
    from raybatch.doctor.examine import examine
    from raybatch.report.render.console import say

    diagnosis = examine()
    if not as_json:
        say(", ".join(f"{name} {version}" for name, version in diagnosis.versions.items()) + "\n")
        for report in diagnosis.devices:
            _print_device(report)
        for note in diagnosis.notes:
            say(note)
        if faulty := [report.device for report in diagnosis.devices if not report.ok]:
            say(f"Failed: do not trust scores from {', '.join(faulty)}.", "bold red")
        else:
            say("All checks passed.", "bold green")
    return asdict(diagnosis), 0 if diagnosis.ok else 1


def _print_device(report: "DeviceReport") -> None:
    from raybatch.report.render.console import say, show_table

    say(f"{report.device}: {report.error or report.name}", "bold")
    summary = []
    for precision, group in groupby(report.checks, lambda check: check.precision):
        checks = list(group)
        passed = f"{sum(check.ok for check in checks)} of {len(checks)}"
        largest = max(1 if c.difference is None else c.difference for c in checks)
        summary.append([precision, passed, f"{largest:.1e}", f"{checks[0].tolerance:.1e}"])
    if summary:
        show_table(["precision", "passes that agree", "largest difference", "allowed"], summary)
    mismatches = [
        [c.model, c.name, c.precision, c.error or f"differs by {c.difference:.1e}"]
        for c in report.checks
        if not c.ok
    ]
    if mismatches:
        show_table(["model", "pass", "precision", "mismatch"], mismatches, text_columns=4)
    speeds = [
        [
            f"{speed.task} in {speed.precision}",
            f"{speed.rows_a_second:,.0f}",
            f"{speed.baseline}: {speed.baseline_rows_a_second:,.0f}",
            f"{speed.rows_a_second / speed.baseline_rows_a_second:.2f}",
        ]
        for speed in report.speeds
    ]
    if speeds:
        show_table(["rows a second", "raybatch", "transformers", "ratio"], speeds)
