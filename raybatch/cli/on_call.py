"""The commands that follow an alert: looking at the rows, and accepting them."""

import shlex
from typing import TYPE_CHECKING, Any

import click

from raybatch.text import printable

if TYPE_CHECKING:
    from raybatch.store.accepted import Acceptance
    from raybatch.store.output import Output

LATEST = -1

dataset_option = click.option("--dataset", metavar="NAME", help="Only this dataset's rows.")


@click.command()
@click.argument("output", metavar="OUT")
@dataset_option
@click.option("--flagged", is_flag=True, help="Only the flagged rows.")
@click.option("--new", is_flag=True, help="Only the rows that the run before did not hold.")
@click.option("--group", metavar="ID", type=int, help="Only the rows of this group.")
@click.option("--failed", is_flag=True, help="Only the rows that could not be scored.")
@click.option(
    "--slice",
    "slices",
    metavar="COLUMN=VALUE",
    multiple=True,
    help="Only the rows with this value, in a column of `by` or any other. May be repeated: rows "
    "must match in every column, and there with any of its values.",
)
@click.option("--day", metavar="DATE", help="Only the rows whose `time` is on this day in UTC.")
@click.option("--since", metavar="DATE", help="Only the rows of this day and later ones.")
@click.option("--until", metavar="DATE", help="Only the rows of this day and earlier ones.")
@click.option("--sort", metavar="COLUMN", help="Put this column's highest values first.")
@click.option("--ascending", is_flag=True, help="Put the lowest values first instead.")
@click.option("--top", metavar="N", type=click.IntRange(min=1), help="Only the first N rows.")
@click.option(
    "--retained",
    is_flag=True,
    help="Give the rows that have left the corpus instead, each with the date it was last seen.",
)
@click.option(
    "-o", "--output", "file", metavar="FILE", help="Write a .csv, .jsonl or .parquet file."
)
def rows(output: str, file: str | None, **options: Any) -> None:
    """Give the last run's rows in OUT with their text, scores and reason, most unusual first.

    Needs no corpus and no models, starts no Ray, and works while another run holds the folder.
    Sorts in TMPDIR, which needs room for the selected rows. A text that has expired is null.

    The filters combine. A DATE is YYYY-MM-DD. A VALUE is a text, a number, `true`, `false` or
    `null`, and may be shortened with `…` as in the report. A text in double quotes is read as JSON.

    A CSV file is UTF-8 with a byte order mark, for Excel. A text that a spreadsheet would run as a
    formula gets an apostrophe before it. A kept column whose name is taken gets the prefix `kept_`.
    """
    from raybatch import files
    from raybatch.commands.last_run import last_run
    from raybatch.commands.rows import check_target, row_tables
    from raybatch.commands.selection import Selection
    from raybatch.corpus.layout import KEPT_BY
    from raybatch.opening import reading
    from raybatch.report.render import export
    from raybatch.report.wording import counted
    from raybatch.scores import column_names
    from raybatch.store.output import Output

    folder, target = Output(files.absolute(output, ".")), file and files.absolute(file, ".")
    if target:
        export.suffix_of(target)
    selection, sizes = Selection(**options), []

    def counting(table: Any) -> Any:
        sizes.append(len(table))
        return table

    with reading(folder) as catalog:
        run = last_run(catalog)
        if target:
            check_target(target, run)
        with row_tables(run, selection) as (schema, tables):
            if target:
                export.write(target, schema, map(counting, tables))
            else:
                figures = ["date"] * selection.retained + column_names(run.context.flag_score)[:1]
                figures += ["p_value", "p_error", "prediction", "group", "raybatch_group"]
                figures += [name for name in schema.names if name.startswith(KEPT_BY)]
                figures += ["time", *filter(None, [selection.sort])]
                for paragraph in export.readable(map(counting, tables), figures):
                    click.echo(paragraph)
    count = counted(sum(sizes), "row")
    click.echo(printable(f"{file}: {count}" if file else f"{count}."), err=True)


@click.command()
@click.argument("output", metavar="OUT")
@click.option("--group", metavar="ID", type=int, help="Accept the rows of this group.")
@click.option("--rows", "file", metavar="FILE", help="Accept these rows, by their `text` or `id`.")
@dataset_option
@click.option("--list", "lists", is_flag=True, help="Show what has been accepted.")
@click.option(
    "--undo",
    metavar="[N]",
    type=int,
    is_flag=False,
    flag_value=LATEST,
    help="Take back acceptance N, or the latest.",
)
def accept(
    output: str,
    group: int | None,
    file: str | None,
    dataset: str | None,
    lists: bool,
    undo: int | None,
) -> None:
    """Make rows familiar to the job in OUT, from its next run on.

    They and rows like them are no longer flagged or grouped. The threshold and every score stay
    as they were.

    FILE is what `raybatch rows` wrote, with any rows and columns deleted, or any corpus file with
    a column `text` or `id`. At most 10,000 rows can be accepted in all, and a larger group is
    sampled. Their texts are stored in OUT/accepted, and a backup of that folder can be given as
    FILE. Needs no corpus and no models.

    A job that names a `detector` fits nothing, so it cannot accept rows. Export them, and accept
    that file in the folder of the job that fitted the detector.
    """
    if sum([group is not None, file is not None, lists, undo is not None]) != 1:
        raise click.UsageError("Give one of --group, --rows, --list and --undo.")
    if dataset is not None and (lists or undo is not None):
        raise click.UsageError("--dataset goes with --group or --rows.")

    from raybatch import files
    from raybatch.commands.accept import accept_rows, take_back
    from raybatch.report.render.terminal import say
    from raybatch.report.wording import counted
    from raybatch.store.output import Output

    folder = Output(files.absolute(output, "."))
    if lists:
        _list(folder)
    elif undo is not None:
        undone = take_back(folder, None if undo == LATEST else undo)
        say(f"Took back acceptance {undone.number}, of {counted(undone.rows, 'row')}.")
        say("The next run fits the detector again without those rows.")
    elif entry := accept_rows(folder, dataset, group, file and files.absolute(file, ".")):
        say(f"Accepted {counted(entry.rows, 'row')}, as acceptance {entry.number}.")
        say(
            "Run the job again: it fits the detector anew, and no longer flags those rows. Until "
            "then the scores and reports stay as they are."
        )
        say(f"To take it back: raybatch accept {shlex.quote(output)} --undo {entry.number}")
    else:
        say("All of those rows were accepted before, so nothing has changed.")


def _list(folder: "Output") -> None:
    from raybatch.opening import reading
    from raybatch.report.render.terminal import say, show_table
    from raybatch.report.wording import moment
    from raybatch.store.accepted import acceptances

    def state(entry: "Acceptance") -> str:
        if entry.undone:
            return f"undone {moment(entry.undone)}"
        return "in force" if entry.rows else "forgotten"

    folder.require_a_run()
    with reading(folder) as catalog:
        entries = acceptances(catalog)
    if not entries:
        say("No rows have been accepted.")
        return
    lines = (
        [
            str(entry.number),
            moment(entry.at),
            entry.dataset,
            "a file" if entry.group is None else f"group {entry.group}",
            state(entry),
            entry.rows,
        ]
        for entry in entries
    )
    show_table(["number", "accepted", "dataset", "from", "state", "rows"], lines, text_columns=5)
