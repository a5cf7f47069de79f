"""`raybatch accept`: making rows familiar, trying that first, and taking it back."""

import shlex
from collections import Counter
from typing import TYPE_CHECKING

import click

from raybatch.cli.options import dataset_option
from raybatch.cli.rows import give_rows

if TYPE_CHECKING:
    from raybatch.commands.dry_run import Effect
    from raybatch.commands.last_run import LastRun
    from raybatch.store.accepted import Acceptance
    from raybatch.store.output import Output

LATEST = -1
MOST_ALIKE = 5  # rows that a dry run shows
_ACCEPTED_BEFORE = "All of those rows were accepted before, so nothing has changed."


@click.command()
@click.argument("output", metavar="OUT")
@click.option("--group", metavar="ID", type=int, help="Accept the rows of this group.")
@click.option("--rows", "file", metavar="FILE", help="Accept these rows, by their `text` or `id`.")
@dataset_option
@click.option(
    "--dry-run",
    is_flag=True,
    help="Change nothing, and say by group which flagged rows would stop being flagged.",
)
@click.option(
    "-o", "--output", "target", metavar="FILE", help="With --dry-run, write those rows to a file."
)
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
    dry_run: bool,
    target: str | None,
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

    A dry run counts the accepted rows and the rows like them, as the next run will if the job stays
    as it is. It loads the model only for rows that no run has seen, and reads `fit` only if the
    job lacks `ood` or shows no examples.

    A job that names a `detector` fits nothing, so it cannot accept rows. Export them, and accept
    that file in the folder of the job that fitted the detector.
    """
    if sum([group is not None, file is not None, lists, undo is not None]) != 1:
        raise click.UsageError("Give one of --group, --rows, --list and --undo.")
    if (dataset is not None or dry_run) and (lists or undo is not None):
        raise click.UsageError("--dataset and --dry-run go with --group or --rows.")
    if target and not dry_run:
        raise click.UsageError("-o goes with --dry-run.")

    from raybatch import files
    from raybatch.commands.accept import accept_rows, take_back
    from raybatch.report.render.console import say, say_command
    from raybatch.report.wording import counted
    from raybatch.store.output import Output

    folder = Output(files.absolute(output, "."))
    if lists:
        _list(folder)
    elif undo is not None:
        undone = take_back(folder, None if undo == LATEST else undo)
        say(f"Took back acceptance {undone.number}, of {counted(undone.rows, 'row')}.")
        say("The next run fits the detector again without those rows.")
    elif dry_run:
        _try(output, dataset, group, file, target)
    elif entry := accept_rows(folder, dataset, group, file and files.absolute(file, ".")):
        say(f"Accepted {counted(entry.rows, 'row')}, as acceptance {entry.number}.")
        say(
            "Run the job again: it fits the detector anew, and no longer flags those rows. Until "
            "then the scores and reports stay as they are."
        )
        undoing = ["raybatch", "accept", output, "--undo", str(entry.number)]
        say_command("To take it back:", shlex.join(undoing))
    else:
        say(_ACCEPTED_BEFORE)


def _try(
    output: str, dataset: str | None, group: int | None, file: str | None, target: str | None
) -> None:
    import pyarrow as pa

    from raybatch import files
    from raybatch.commands.accept import stage_acceptance
    from raybatch.commands.dry_run import effect_of_accepting
    from raybatch.commands.last_run import last_run
    from raybatch.commands.selection import Selection
    from raybatch.opening import reading
    from raybatch.report.render.console import say, say_command
    from raybatch.store.output import Output

    with reading(Output(files.absolute(output, "."))) as catalog:
        run = last_run(catalog)
        if not (entry := stage_acceptance(run, dataset, group, file and files.absolute(file, "."))):
            say(_ACCEPTED_BEFORE)
            return
        effect = effect_of_accepting(run)
        if target:
            keys = pa.chunked_array(
                [*effect.accepted.chunks, *effect.alike.chunks], effect.alike.type
            )
            give_rows(run, Selection(flagged=True, keys=keys), target)
        _print_effect(run, entry, effect)
    given = {"--dataset": dataset, "--group": group, "--rows": file}
    options = (word for name, v in given.items() if v is not None for word in (name, str(v)))
    say_command(
        "Nothing has changed. To accept them:", shlex.join(["raybatch", "accept", output, *options])
    )


def _print_effect(run: "LastRun", entry: "Acceptance", effect: "Effect") -> None:
    from raybatch.commands.rows import row_tables
    from raybatch.commands.selection import Selection
    from raybatch.report.render.console import clipped, say, show, show_table
    from raybatch.report.wording import counted

    total = sum(effect.counts.values(), Counter[str]())
    say(
        f"Accepting {counted(entry.rows, 'row')} would stop {total['accepted'] + total['alike']:,} "
        f"of the {counted(total['flagged'], 'flagged row')} from being flagged: "
        f"{total['accepted']:,} accepted, and {total['alike']:,} like them.\n"
    )
    lines = []
    for (name, group), rows in sorted(
        effect.counts.items(), key=lambda item: -item[1]["accepted"] - item[1]["alike"]
    ):
        flagged, accepted, alike = rows["flagged"], rows["accepted"], rows["alike"]
        lines.append([name, group or "none", flagged, accepted, alike, flagged - accepted - alike])
    if lines:
        header = ["dataset", "group", "flagged now", "accepted", "like them", "still flagged"]
        show_table(header, lines, text_columns=2)
    if total["alike"]:
        say("The most unusual of the rows that are only like them:", "bold")
        with row_tables(run, Selection(flagged=True, keys=effect.alike, top=MOST_ALIKE)) as (
            _,
            tables,
        ):
            for row in (row for table in tables for row in table.to_pylist()):
                show(clipped(f"  id {row['id']}:", row.get("passage") or row["text"]))
        say()


def _list(folder: "Output") -> None:
    from raybatch.opening import reading
    from raybatch.report.render.console import say, show_table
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
