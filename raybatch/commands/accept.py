"""Making rows familiar: from a group or a file to the folder's accepted rows, and back."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from raybatch import files
from raybatch.commands.last_run import LastRun, last_run
from raybatch.commands.listed import Content, Listed, read_listed, stored_contents
from raybatch.commands.selection import Selection, datasets_of, selected_rows
from raybatch.corpus.layout import listing
from raybatch.errors import JobError
from raybatch.opening import editing
from raybatch.report.render.export import spelled
from raybatch.report.wording import counted
from raybatch.scores import SCORES
from raybatch.store import accepted
from raybatch.store.accepted import Acceptance
from raybatch.store.output import Output
from raybatch.store.tables import ROWS

log = logging.getLogger("raybatch")

# The fields of `Content`, as `rows` has them.
_CONTENT = ("text", "text_pair", "messages", "answer")
_NO_TEXT = Content("", None, None, None)  # of a scored row whose text is not stored


def accept_rows(
    output: Output, dataset: str | None, group: int | None, path: str | None
) -> Acceptance | None:
    """A group, or the rows of the file at `path`. None if all were accepted before."""
    with editing(output, "accepting rows") as catalog:
        return stage_acceptance(last_run(catalog), dataset, group, path)


def stage_acceptance(
    run: LastRun, dataset: str | None, group: int | None, path: str | None
) -> Acceptance | None:
    catalog = run.catalog
    if run.job.detector:
        raise JobError(
            "The job names a `detector`, which is not fitted again, so it cannot accept rows. "
            "Write them out with `raybatch rows`, and give that file to `raybatch accept "
            "--rows` on the folder of the job that fitted the detector. Then run that job."
        )
    if SCORES[score := run.context.flag_score].checks_against:
        raise JobError(
            f"Accepting makes a text familiar, which does not change {score}, the score that "
            "this job flags by. Add such rows to its `calibration` instead."
        )
    names = datasets_of(run, Selection(dataset, group=group))
    if not (names := [name for name in names if not run.job.datasets[name].permute]):
        raise JobError(f"The rows of {dataset} are permuted, and cannot be accepted.")
    tables = accepted.accepted_rows(catalog).values()
    earlier = {Content.of(row) for table in tables for row in table.to_pylist()}
    contents: Iterable[Content]
    if path is None:
        contents = (row.content for row in _stored(run, names, group) if row.content)
        room = max(1, accepted.MOST_ROWS - len(earlier))  # with none, the store refuses
    else:
        contents, room = _listed(run, names, path), None
    chosen = _fresh(map(_require_text, contents), earlier, room)
    if len({content.output is None for content in chosen}) > 1:
        log.warning("Only some rows have a logged answer, so all are accepted without one.")
        chosen = _fresh((content._replace(output=None) for content in chosen), earlier, room)
    if not (rows := [content._asdict() for content in chosen]):
        return None
    return accepted.accept(catalog, rows, names[0] if len(names) == 1 else None, group)


def take_back(output: Output, number: int | None) -> Acceptance:
    with editing(output, "accepting rows") as catalog:
        return accepted.undo(catalog, number)


def _stored(run: LastRun, names: list[str], group: int | None = None) -> Iterator[Listed]:
    """The last run's rows of these datasets. A row with an error has no content."""
    current = [file for name in names for file in run.catalog.current(ROWS, name)]
    score = run.context.flag_score
    columns = ("id", "error", "group", score, *_CONTENT)
    for file, rows in selected_rows(run, Selection(group=group), current, columns):
        for row in rows.to_pylist():
            content = Content(*map(row.get, _CONTENT)) if row.get("text") else _NO_TEXT
            scored = None if row["error"] else content
            yield Listed(file.partition, spelled(row["id"]), scored, score=row.get(score))


def _require_text(content: Content) -> Content:
    if content == _NO_TEXT:
        raise JobError(
            "An earlier release did not store the text of some of these rows, so none was "
            "accepted. Run the job again on that corpus, or give --rows a file with their `text`."
        )
    return content


def _fresh(contents: Iterable[Content], earlier: set[Content], most: int | None) -> list[Content]:
    """Each row once. Past `most`, those with the smallest hashes, which is a uniform sample."""
    rows, is_sampled = {}, False
    for content in contents:
        if content not in earlier:
            rows[files.digest(content)] = content
        if most and len(rows) > 2 * most:
            rows, is_sampled = {digest: rows[digest] for digest in sorted(rows)[:most]}, True
    if most and (is_sampled or len(rows) > most):
        log.warning(
            "At most %s rows can be accepted in all, so a sample of %s stands for the group.",
            *(f"{accepted.MOST_ROWS:,}", f"{most:,}"),
        )
    return [rows[digest] for digest in sorted(rows)[:most]]


def _listed(run: LastRun, names: list[str], path: str) -> list[Content]:
    """The rows that a file means, as they are stored, or else as the file has them."""
    datasets, listed = run.job.datasets, read_listed(path, run.context.flag_score)
    # A foreign file's `dataset` may mean something else, and --dataset leaves the others out.
    listed = [row if row.dataset in datasets else replace(row, dataset=None) for row in listed]
    if others := sum(row.dataset not in (None, *names) for row in listed):
        log.warning("Passing over %s of other or permuted datasets.", counted(others, "row"))
    contents = [row.content for row in listed if row.content and row.is_backup]
    listed = [row for row in listed if row.dataset in (None, *names) and not row.is_backup]
    matched = stored_contents(listed, _stored(run, names))
    contents += [*matched.values(), *_by_id(run, names, [r for r in listed if not r.content])]
    if foreign := [row for row in listed if row.content and row not in matched]:
        log.warning(
            "The last run did not store %s of the file. They are accepted as the file has them, "
            "and the next run computes any results that it lacks.",
            counted(len(foreign), "row"),
        )
    for row in foreign:
        assert row.content
        # Unless the corpus has logged answers, the file's `output` is what the model generated.
        is_logged = any(datasets[name].output for name in names if row.dataset in (None, name))
        content = row.content.as_scored()
        contents.append(content if is_logged else content._replace(output=None))
    if not contents:
        raise JobError(f"{path} has no row that can be accepted.")
    return contents


def _by_id(run: LastRun, names: list[str], listed: list[Listed]) -> Iterator[Content]:
    wanted, matches = set(listed), defaultdict[Listed, set[Content | None]](set)
    for stored in _stored(run, names) if wanted else ():
        for row in wanted & {Listed(name, stored.id, None) for name in (None, stored.dataset)}:
            matches[row].add(stored.content and _require_text(stored.content))
            if len(matches[row] - {None}) > 1:
                raise JobError(
                    f"Rows that differ have the id {row.id!r}. Keep the `text` column in the file, "
                    "or name one dataset with --dataset."
                )
    if unknown := [row.id or "" for row in listed if row not in matches]:
        raise JobError(
            f"No row of {listing(names)} has the id {listing(unknown, 5)}, so none was accepted."
        )
    if failed := sum(contents == {None} for contents in matches.values()):
        log.warning("Passing over %s that could not be scored.", counted(failed, "row"))
    return (content for contents in matches.values() for content in contents if content)
