"""The command that sets two output folders side by side, as before a model is upgraded."""

from typing import Any

import click

from raybatch.cli.options import JsonCommand, json_option

_COUNTS = {
    "rows": "rows in both",
    "only_in_a": "rows only in A",
    "only_in_b": "rows only in B",
    "flagged_by_both": "flagged by both",
    "flagged_only_by_a": "flagged only by A",
    "flagged_only_by_b": "flagged only by B",
    "changed_prediction": "changed predictions",
    "changed_output": "changed outputs",
}


@click.command(cls=JsonCommand)
@click.argument("first", metavar="OUT_A")
@click.argument("second", metavar="OUT_B")
@click.option(
    "-o",
    "--output",
    "file",
    metavar="FILE",
    help="Write the rows whose flag, prediction or output differs to this file, whose name ends "
    "in .csv, .jsonl or .parquet.",
)
@json_option
def compare(first: str, second: str, file: str | None, as_json: bool) -> tuple[Any, int]:
    """Compare the last runs in two output folders, joining their rows by dataset and id.

    Needs no models and no corpus, changes neither folder, and works while a run holds one. Joins in
    TMPDIR, which needs room for the rows of one dataset.
    """
    from raybatch import files
    from raybatch.commands.compare import compare_folders
    from raybatch.report.render import export
    from raybatch.report.wording import counted
    from raybatch.store.output import Output
    from raybatch.text import printable

    if target := file and files.absolute(file, "."):
        export.suffix_of(target)
    a, b = (Output(files.absolute(name, ".")) for name in (first, second))
    comparison = compare_folders(a, b, target)
    if not as_json:
        _print(comparison)
    if file:
        rows = sum(counts["differing"] for counts in comparison["datasets"].values())
        click.echo(printable(f"{file}: {counted(rows, 'row')}"), err=True)
    return comparison, 0


def _print(comparison: dict[str, Any]) -> None:
    from raybatch.report.render.console import say, show_table
    from raybatch.report.wording import counted, interval, percent

    sides, datasets = {"A": comparison["a"], "B": comparison["b"]}, comparison["datasets"]
    for label, side in sides.items():
        models = ", ".join(side["models"]) or "no model"
        say(f"{label}: {side['output']} ({models}), flagged by {side['flag']['score']}")
    say()
    lines = (
        [label, *(counts[key] for counts in datasets.values())] for key, label in _COUNTS.items()
    )
    show_table(["", *datasets], (line for line in lines if set(line[1:]) != {None}))

    figures: dict[str, dict[str, str]] = {}
    for label, side in sides.items():
        aurocs = {
            f"{row['out']} against {row['in']}": row["auroc"]
            for row in side["detection"]
            if row["score"] == side["flag"]["score"]
        } | {"p_error on the rated rows": side["p_error_auroc"]}
        for name, auroc in aurocs.items():
            if auroc is not None:
                figures.setdefault(f"AUROC of {name}", {})[label] = f"{auroc:.3f}"
        for name, dataset in side["datasets"].items():
            if wrong := dataset["expected_wrong"]:
                shown = f"{percent(wrong['share'])} ({interval(wrong)})"
                figures.setdefault(f"expected wrong in {name}", {})[label] = shown
    if figures:
        show_table(
            ["", *sides], ([name, *map(by_side.get, sides)] for name, by_side in figures.items())
        )

    for label, side in sides.items():
        for name in (name for name in side["datasets"] if name not in datasets):
            say(f"Only {label} has the dataset {name}, so its rows are not compared.")
    for name, counts in datasets.items():
        if counts["rows"] and counts["flagged_by_both"] is None:
            say(f"No row of {name} has a flag on both sides, so its flags are not compared.")
        if changed := counts["changed_content"]:
            say(f"In {counted(changed, 'row')} of {name}, one id stands for different texts.")
