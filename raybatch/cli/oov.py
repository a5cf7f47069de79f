"""The commands that find and patch the characters that a model loses. None of them needs Ray."""

import json
import logging
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from raybatch.errors import INTERRUPTED, JobError, RunError
from raybatch.text import printable

if TYPE_CHECKING:
    from raybatch.oov.corpora import RowCounts
    from raybatch.oov.target import Target

log = logging.getLogger("raybatch")

Decorator = Callable[[Any], Any]
POSITIVE = click.IntRange(min=1)
_SHOWN = 60  # characters in a message


def _together(*options: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _number(name: str, default: float | None, text: str, kind: Any = POSITIVE) -> Decorator:
    return click.option(name, metavar="N", type=kind, default=default, help=text)


_target_options = _together(
    click.option("--model", metavar="M", required=True, help="A hub id, folder or served name."),
    click.option("--endpoint", metavar="URL", help="An OpenAI-compatible server, up to its /v1."),
    click.option("--chat", is_flag=True, help="Use the chat route, or the local chat template."),
    click.option(
        "--key-variable",
        metavar="NAME",
        default="OPENAI_API_KEY",
        help="The environment variable that holds the key, which is never stored or printed.",
    ),
    _number("--concurrency", 8, "Requests under way at once.", click.IntRange(1, 512)),
    _number("--retries", 3, "Further tries of each request.", click.IntRange(min=0)),
    _number("--timeout", 60, "Seconds for each request.", click.FloatRange(0.01, 86400)),
    click.option(
        "--setting",
        "settings",
        metavar="NAME=JSON",
        multiple=True,
        help="A further field of each request; null leaves one out. May be repeated.",
    ),
)
_vocabulary_option = click.option(
    "--vocabulary", metavar="FILE", required=True, help="From `raybatch oov probe`."
)
_rewrite_options = _together(
    click.option("-o", "--output", metavar="FILE", required=True, help=".parquet or .jsonl"),
    click.option("--text", metavar="COLUMN", default="text", help="The column to rewrite."),
    click.option(
        "--id",
        metavar="COLUMN",
        help="The column of ids. The default is `id`, or else the file and the row's number.",
    ),
    click.option("--keep", metavar="COLUMN", multiple=True, help="Copy it. May be repeated."),
)


@click.group(context_settings={"show_default": True})
def oov() -> None:
    """Find and patch the characters that a model loses. None of these commands needs Ray."""


@oov.command()
@_target_options
@click.option(
    "--chars",
    metavar="SPEC",
    required=True,
    help="Unicode scripts (latin,hangul), korean, japanese, ranges (00C0-00FF) or a corpus.",
)
@click.option("-o", "--output", metavar="FILE", required=True, help="The vocabulary, as JSON.")
@click.option(
    "--text",
    metavar="COLUMN",
    multiple=True,
    default=["text"],
    help="The column to read if --chars is a corpus. May be repeated.",
)
@click.option("-k", "--k", type=click.IntRange(1, 8), default=2, help="Characters in a prompt.")
@click.option("--prompt", help="One question, with {text}. The examples are shown in it too.")
@click.option("--example", "examples", multiple=True, help="A text shown repeated. Give several.")
@click.option("--word", "words", multiple=True, help="A word to ask again in, such as ma{text}ta.")
@click.option(
    "--ask-again/--ask-once",
    default=True,
    help="Whether a character that a reply lacks is asked for again, alone and inside words.",
)
@_number("--max-tokens", None, "The longest reply.  [default: 12 + 4k]")
@click.option("--overwrite", is_flag=True, help="Start afresh, whatever FILE holds.")
def probe(chars: str, output: str, text: tuple[str, ...], overwrite: bool, **options: Any) -> None:
    """Find the characters that a model loses, by asking it to repeat them.

    A character that shows in a reply is known. One that does not is asked for again, alone and
    inside three words, and is lost only if all those replies lack it. The built-in examples and
    words cover Latin, Cyrillic, Korean and Japanese. A local model runs in float32.

    The vocabulary lists the `known`, lost (`oov`) and `unanswered` characters, and is saved as the
    probe goes. The same command resumes it, and another --chars extends it. A file from another
    model or other settings is refused without --overwrite.

    If an endpoint refuses the first request, the command exits 2. Later failures are tried again,
    and then leave a character unanswered, never lost. After 64 in a row, the command exits 1.
    """
    from raybatch.oov import probe
    from raybatch.oov.characters import characters_of
    from raybatch.oov.probe_prompts import ProbePrompts

    target = _target(options)
    prompts = ProbePrompts(**{name: value for name, value in options.items() if value is not None})
    found = probe.probe(target, characters_of(chars, text), prompts, output, overwrite=overwrite)
    counts = f"{len(found.known):,} known, {len(found.oov):,} lost"
    click.echo(printable(f"{output}: {counts}, {len(found.unanswered):,} unanswered"))
    if found.oov:
        click.echo(f"Lost: {_some(found.oov)}")
    if not found.known and not found.oov:
        raise RunError("No prompt was answered. Mend the cause, and run the same command.")
    if found.unanswered:
        log.warning("Unanswered: %s. The same command asks again.", _some(found.unanswered))
    if not found.known:
        log.warning(
            "The model repeated nothing, so it may not have understood. Probe some characters "
            "that it must know, and if those fail too, try --chat or another --prompt."
        )


@oov.command()
@click.argument("corpus")
@_vocabulary_option
@_rewrite_options
@click.option("--context", metavar="TEXT", default="", help="The prompt that each text will go in.")
def patch(corpus: str, vocabulary: str, output: str, context: str, **layout: Any) -> None:
    """Swap the lost characters of a corpus for known ones.

    Writes the columns id, text, original, unpatched and error. A substitute comes from the lost
    character's Unicode block or script if it can. A character that finds no safe substitute stays,
    and is listed under unpatched. A kept column whose name is taken is written as keep.NAME.
    """
    from raybatch.corpus import Layout
    from raybatch.oov import Vocabulary
    from raybatch.oov.corpora import patch_corpus
    from raybatch.oov.writing import check_output

    check_output(output, corpus, vocabulary)
    counts = patch_corpus(corpus, Layout(**layout), Vocabulary.load(vocabulary), output, context)
    _report(counts, output, f"patched, {counts.unpatched_rows:,} with characters left unpatched")
    if counts.unpatched:
        log.warning(
            "No substitute was free for %s; see the column `unpatched`. "
            "Probe more characters, or split long texts.",
            _some("".join(character for character, _ in counts.unpatched.most_common())),
        )


@oov.command()
@click.argument("replies")
@click.option("--patched", metavar="FILE", required=True, help="From `raybatch oov patch`.")
@_rewrite_options
@click.option("--by-position", is_flag=True, help="Pair the rows in order, not by id.")
def restore(replies: str, patched: str, output: str, by_position: bool, **layout: Any) -> None:
    """Swap the lost characters back into a model's replies to a patched corpus.

    Writes the columns id, text and error. The patched rows that changed are held in memory.
    """
    from raybatch.corpus import Layout
    from raybatch.oov.corpora import restore_corpus
    from raybatch.oov.writing import check_output

    check_output(output, replies, patched)
    counts = restore_corpus(replies, Layout(**layout), patched, output, by_position=by_position)
    _report(counts, output, "changed")


@oov.command("eval")
@click.argument("corpus")
@_vocabulary_option
@_target_options
@click.option("-o", "--output", metavar="FILE", help="The figures and every reply, as JSON.")
@click.option("--text", metavar="COLUMN", default="text", help="The question.")
@click.option("--context", metavar="COLUMN", default="context", help="The passage.")
@click.option("--answers", metavar="COLUMN", default="answers", help="A gold answer, or a list.")
@click.option("--language", default="en", help="Of the built-in prompt: en, es, ru, ko or ja.")
@click.option("--prompt", help="Your own, with {context} and {question}.")
@_number("--rows", None, "Use the first N rows only.")
@_number("--others", None, "Sample N of the questions with no lost answer.", click.IntRange(min=0))
@_number("--runs", 5, "Replies to each prompt.", click.IntRange(1, 100))
@_number("--temperature", 0.2, "0 is greedy.", click.FloatRange(0, 2))
@_number("--max-tokens", 64, "The longest reply.")
@_number("--seed", 0, "For --others, and a local model's replies.", click.IntRange(0, 2**32))
def evaluate(corpus: str, vocabulary: str, output: str | None, **options: Any) -> None:
    """Measure what patching gains in reading comprehension.

    Each question is asked as it is, and patched. A reply is correct if a gold answer lies within
    its first N characters, where N is twice the longest gold answer. Accuracy is given over all
    questions, and over those with a lost character in a gold answer. The command also says how
    well lost characters predict a wrong reply. An interrupted evaluation starts again.

    The defaults of --runs and --temperature are the paper's. The built-in prompts are
    model-written.
    """
    from rich.console import Console

    from raybatch.oov import Vocabulary, evaluation, writing
    from raybatch.oov.comprehension import EvalConfig

    target = _target(options)
    config = EvalConfig(**options)
    if output:
        writing.check_output(output, corpus, vocabulary)
    try:
        summary = evaluation.evaluate(corpus, target, Vocabulary.load(vocabulary), config)
    except KeyboardInterrupt:
        click.echo("Interrupted. An evaluation does not resume: it starts again.", err=True)
        sys.exit(INTERRUPTED)
    for table in evaluation.tables(summary):
        Console().print(table, "")
    if output:
        writing.write_json(output, summary)
    if summary["stopped"]:
        raise RunError(f"{summary['stopped']} The figures are of the replies until then.")
    if not summary["accuracy"]["all"]["scored"]:
        raise RunError("No question was answered. Mend the cause, and run the command again.")


def _target(options: dict[str, Any]) -> "Target":
    """Takes the options that say which model to ask out of `options`."""
    from dataclasses import fields

    from raybatch.oov.target import Target

    given = {field.name: options.pop(field.name) for field in fields(Target)}
    if given["settings"] and given["endpoint"] is None:
        raise JobError("--setting is for an endpoint's requests. Give --endpoint, or leave it out.")
    given["settings"] = dict(map(_setting, given["settings"]))
    return Target(**given)


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value)
    except ValueError as error:
        raise JobError(
            f'--setting {name}: write NAME=JSON, such as seed=1 or user="me".'
        ) from error


def _report(counts: "RowCounts", output: str, changed: str) -> None:
    failed = counts.errors.total()
    summary = f"{counts.rows:,} rows, {counts.changed:,} {changed}, {failed:,} failed"
    click.echo(printable(f"{output}: {summary}"))
    for cause, count in counts.errors.most_common(3):
        log.warning("%s of the rows failed because %s.", f"{count:,}", cause)
    if failed == counts.rows > 0:
        raise RunError("Every row failed. Check --text and --id; restore also has --by-position.")


def _some(characters: str) -> str:
    more = f" and {len(characters) - _SHOWN:,} more" * (len(characters) > _SHOWN)
    return printable(characters[:_SHOWN]) + more
