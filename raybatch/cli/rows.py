"""`raybatch rows`: the stored rows, in a file or in the terminal."""

from typing import TYPE_CHECKING, Any

import click

from raybatch.cli.options import dataset_option
from raybatch.text import printable

if TYPE_CHECKING:
    from raybatch.commands.last_run import LastRun
    from raybatch.commands.selection import Selection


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

    `reason` is null unless a reliable rule applies. In a job that fits `ood`, `nearest` is the fit
    row that is most like an unusual row.

    The filters combine. A DATE is YYYY-MM-DD. A VALUE is a text, a number, `true`, `false` or
    `null`, and may be shortened with `…` as in the report. A text in double quotes is read as JSON.

    A CSV file is UTF-8 with a byte order mark, for Excel. A text that a spreadsheet would run as a
    formula gets an apostrophe before it. A kept column whose name is taken gets the prefix `kept_`.
    """
    from raybatch import files
    from raybatch.commands.last_run import last_run
    from raybatch.commands.selection import Selection
    from raybatch.opening import reading
    from raybatch.store.output import Output

    selection = Selection(**options)
    with reading(Output(files.absolute(output, "."))) as catalog:
        give_rows(last_run(catalog), selection, file)


def give_rows(run: "LastRun", selection: "Selection", file: str | None) -> None:
    """Write them to the file, or else print them, and say how many there were."""
    from raybatch import files
    from raybatch.commands.rows import check_target, row_tables
    from raybatch.corpus.layout import KEPT_BY
    from raybatch.report.render import console, export
    from raybatch.report.wording import counted
    from raybatch.scores import column_names

    sizes = []

    def counting(table: Any) -> Any:
        sizes.append(len(table))
        return table

    if target := file and files.absolute(file, "."):
        export.suffix_of(target)
        check_target(target, run)
    with row_tables(run, selection) as (schema, tables):
        if target:
            export.write(target, schema, map(counting, tables))
        else:
            figures = ["date"] * selection.retained + column_names(run.context.flag_score)[:1]
            figures += ["p_value", "p_error", "prediction", "group", "raybatch_group"]
            figures += [name for name in schema.names if name.startswith(KEPT_BY)]
            figures += ["time", *filter(None, [selection.sort])]
            columns = console.width() if console.is_terminal() else None
            for paragraph in export.readable(map(counting, tables), figures, columns):
                click.echo(paragraph)
    count = counted(sum(sizes), "row")
    click.echo(printable(f"{file}: {count}" if file else f"{count}."), err=True)
