"""The command that erases rows from an output folder."""

import logging
from typing import Any

import click

from raybatch.cli.options import JsonCommand, json_option

log = logging.getLogger("raybatch")

STILL_HELD = 3


@click.command(cls=JsonCommand)
@click.argument("output", metavar="OUT")
@click.option(
    "--text",
    "texts",
    metavar="TEXT",
    multiple=True,
    help="Forget every row that holds this text, be it as a turn of a chat or as an answer. "
    "The option may be repeated.",
)
@click.option(
    "--texts",
    "texts_file",
    metavar="FILE",
    help="Forget the rows of this file, which is a .txt file with a text on each line, or any "
    "corpus file with a `text` column and perhaps a `text_pair` column.",
)
@click.option(
    "--ids",
    "ids_file",
    metavar="FILE",
    help="Forget the rows that have the ids in this file, which is a .txt file with an id on each "
    "line, or any corpus file with an `id` column and perhaps a `dataset` column. An id that no "
    "row has is an error.",
)
@click.option(
    "--check",
    is_flag=True,
    help="Change nothing, say what still holds the rows, and exit with status 3 if anything does.",
)
@json_option
def forget(
    output: str,
    texts: tuple[str, ...],
    texts_file: str | None,
    ids_file: str | None,
    check: bool,
    as_json: bool,
) -> tuple[Any, int]:
    """Erase rows from everything in OUT: the store, scores, examples, reports and detectors.

    Needs no models and no corpus. It says which corpora still have the rows, and later runs leave
    those rows out. If it is interrupted, the same command finishes the work.
    """
    if sum(map(bool, (texts, texts_file, ids_file))) != 1:
        raise click.UsageError("Give one of --text, --texts and --ids.")
    if not all(text.strip() and text.encode(errors="replace").decode() == text for text in texts):
        raise click.UsageError("--text is blank, or is not valid UTF-8.")

    from raybatch import files
    from raybatch.commands.forget.erase import check_rows, forget_rows
    from raybatch.commands.forget.request import Request, read_request
    from raybatch.pipeline.forgotten import has_row_at_an_end
    from raybatch.store.output import Output

    request = Request.of_texts(texts)
    if file := texts_file or ids_file:
        request = read_request(files.absolute(file, "."), "text" if texts_file else "id")
    erasure = (check_rows if check else forget_rows)(Output(files.absolute(output, ".")), request)
    places = [
        {"place": place, "kind": kind, "count": n}
        for (place, kind), n in sorted(erasure.counts.items())
    ]
    in_corpora, unread = dict(+erasure.corpora.rows), erasure.corpora.unread
    if not as_json:
        _print(output, places, check)
        _print_corpora(in_corpora, unread, check)
    if in_corpora and not check and has_row_at_an_end(erasure.corpora.entries):
        log.warning(
            "A forgotten row is the last of its file and has no id of its own, so it cannot be "
            "told from a later one. Delete it now: a run reads it again once that file changes."
        )
    document = {"format": 1, "held" if check else "removed": places}
    document |= {"in_corpora": in_corpora, "unread_corpora": unread}
    return document, STILL_HELD if check and places else 0


def _print(output: str, places: list[dict[str, Any]], check: bool) -> None:
    from raybatch.report.render.console import say
    from raybatch.report.wording import counted

    if not places:
        say(f"Nothing in {output} holds those rows.")
        return
    say(f"Still in {output}:" if check else f"Removed from {output}:")
    width = max(len(entry["place"]) for entry in places)
    for entry in places:
        say(f"  {entry['place']:{width}}  {counted(entry['count'], entry['kind'])}")


def _print_corpora(rows: dict[str, int], unread: list[str], check: bool) -> None:
    from raybatch.report.render.console import say
    from raybatch.report.wording import counted, listed

    for name, count in rows.items():
        say(f"The corpus of {name} still has {counted(count, 'such row')}.")
    if unread:
        say(f"Cannot tell if the rows are in {listed(unread)}, which could not be read.")
    if (rows or unread) and not check:
        say("Later runs leave those rows out, but delete them at their source too.")
