"""The step that searches each dataset's new rows for groups, and fills in their column `group`.

An older row keeps the group that it was given on its own night.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from itertools import compress

import pyarrow as pa
import pyarrow.compute as pc

from raybatch import columns, files, groups
from raybatch.detector.fitted import USAGE, FittedDetector
from raybatch.detector.usage import Usage
from raybatch.errors import DamagedError
from raybatch.groups.points import sample
from raybatch.groups.regions import Region, earlier_ids, labels
from raybatch.groups.words import long_words
from raybatch.pipeline.context import Run
from raybatch.report.explain.examples import shown_ids
from raybatch.store.arrivals import read_arrivals
from raybatch.store.data_files import DataFile, read_file, read_keys, write_file
from raybatch.store.editing import rewritten
from raybatch.store.groups import FoundGroup, Groups, Search, read_groups
from raybatch.store.shuffle import in_tasks, map_files
from raybatch.store.tables import GROUP_ROWS, ROWS
from raybatch.text import excerpt
from raybatch.version import __version__

log = logging.getLogger("raybatch")

MOST_EARLIER_FILES = 64
LANGUAGE_TEXTS = 200  # of a group, by which its language is told
SHORT_WORDS = ("Chinese", "Japanese", "Korean", "Vietnamese")  # have hardly any long ones
MOST_REMEMBERED = 200  # ids, of which those not seen for longest are forgotten


def group(run: Run, detector: FittedDetector) -> None:
    catalog, names = run.catalog, run.plan.grouped
    state = read_groups(catalog) if names else Groups()
    if state.detector != detector.identity:
        regions = [(number, region.after_refit()) for number, region in state.regions]
        state = replace(state, regions=regions, detector=detector.identity)
    catalog.remove(GROUP_ROWS, (f for f in catalog.files(GROUP_ROWS) if f.partition not in names))
    with run.step("looking for new groups", "score_s"):
        for name in names:
            search = state.searches.get(name)
            if not search or search.identity != _identity(run, name):
                state = _search_and_label(run, detector, name, state)
    searches = {name: state.searches[name] for name in names}
    catalog.state["groups"] = asdict(replace(state, searches=searches))


def _identity(run: Run, dataset: str) -> str:
    searched = [*run.catalog.current(ROWS, dataset), *run.catalog.files(GROUP_ROWS, dataset)]
    has_examples = run.plan.job.report.examples > 0
    checksums = [file.checksum for file in searched]
    versions = __version__, groups.VERSION
    return files.digest(versions, checksums, has_examples, _night(run, dataset))


def _night(run: Run, dataset: str) -> str | None:
    """The night whose rows are searched, or None if the dataset is judged as a whole."""
    night = read_arrivals(run.catalog)[dataset]
    is_whole = run.plan.job.datasets[dataset].known_domain or night.is_static or night.latest
    return None if is_whole or not night.since else night.night


def _is_of(night: str | None) -> pc.Expression:
    return pc.field("first_seen") == night if night else pc.scalar(True)


def _files_with(run: Run, dataset: str, rows: pc.Expression) -> list[DataFile]:
    stored = run.catalog.current(ROWS, dataset)
    return list(compress(stored, map_files(partial(_has_rows, rows), stored, run.executor.map)))


def _has_rows(rows: pc.Expression, file: DataFile) -> bool:
    return len(read_keys(file, ["first_seen", "group"]).filter(rows)) > 0


def _search_and_label(run: Run, detector: FittedDetector, dataset: str, state: Groups) -> Groups:
    catalog, night, new = run.catalog, _night(run, dataset), list[FoundGroup]()
    catalog.remove(GROUP_ROWS, catalog.files(GROUP_ROWS, dataset))
    if run.plan.finds_groups:
        new, members = _search(run, detector, dataset, state)
        if new and run.plan.job.report.examples:
            rows = pa.concat_tables(members)
            catalog.add(GROUP_ROWS, [write_file(catalog.staged_tables, GROUP_ROWS, dataset, rows)])
    seen = {group.id: group.region for group in new}
    if seen or (dataset in state.searches and state.searches[dataset].groups):
        searched = _files_with(run, dataset, _is_of(night))
        edits = dict.fromkeys(searched, partial(_labelled, night, seen))
        catalog.replace(ROWS, rewritten(catalog, ROWS, edits, run.executor.map))
    regions = [*(item for item in state.regions if item[0] not in seen), *seen.items()]
    searches = state.searches | {dataset: Search(_identity(run, dataset), new, night)}
    return Groups(searches, regions[-MOST_REMEMBERED:], max([state.last_id, *seen]), state.detector)


def _search(
    run: Run, detector: FittedDetector, dataset: str, earlier: Groups
) -> tuple[list[FoundGroup], list[pa.Table]]:
    """The groups, and the rows of each for the table `groups`."""
    from raybatch.groups.search import find_groups  # imports scipy

    def sampled(rows: pc.Expression) -> pa.Table:
        tasks = in_tasks(_files_with(run, dataset, rows))
        return sample(run.executor.map(partial(_sample, rows, seed), tasks), seed)

    assert detector.reference
    seed, is_searched = detector.config.settings.seed, _is_of(_night(run, dataset))
    points, history = sampled(is_searched), cache(partial(_history, run, dataset, seed))
    if not (new := find_groups(points, detector.reference, seed, history)):
        return [], []
    # A topic that was accepted is still denser here than among the fit rows.
    is_accepted = detector.is_like_accepted(points)
    new = [candidate for candidate in new if is_accepted[candidate.rows].mean() < 0.5]
    labelled = sampled(~is_searched & pc.field("group").is_valid())
    ids = earlier_ids([one.region for one in new], dict(earlier.regions), points, labelled)
    numbered, members, last_id = [], [], earlier.last_id
    usage = Usage.from_arrays(detector.fits[USAGE].arrays) if USAGE in detector.fits else None
    for one, earlier_id in zip(new, ids, strict=True):
        last_id += earlier_id is None
        number, rows = earlier_id or last_id, points.take(one.rows)
        words, texts = list(map(int, one.words)), rows["text"].to_pylist()
        language = (
            usage.foreign_language(texts[:: 1 + len(texts) // LANGUAGE_TEXTS]) if usage else None
        )
        if usage and language and language not in SHORT_WORDS:
            words = long_words(texts, usage.words)
        numbered.append(
            FoundGroup(number, one.region, one.p_value, one.expected_share, words, language)
        )
        shown = {"id": shown_ids(rows["id"]), "text": rows["text"]}
        members.append(pa.table({"key": rows["row"], "group": [number] * len(rows), **shown}))
    return numbered, members


def _history(run: Run, dataset: str, seed: int) -> pa.Table:
    """A sample of the latest earlier rows that were in no group, also of those that have left."""
    rows = ~_is_of(_night(run, dataset)) & pc.field("group").is_null()
    # Only the same detector gives vectors that can be compared.
    makers = {file.facts.get("made_by") for file in run.catalog.current(ROWS, dataset)} - {None}
    left = (
        file
        for file in run.catalog.retained(ROWS, dataset)
        if file.facts.get("made_by") in makers and not file.facts.get("has_no_text")
    )
    latest = [*left, *_files_with(run, dataset, rows)][-MOST_EARLIER_FILES:]
    try:
        return sample(run.executor.map(partial(_sample, rows, seed), in_tasks(latest)), seed)
    except DamagedError as error:
        log.warning("%s Small groups are not compared with earlier nights.", error)
        return sample([], seed)


def _sample(rows: pc.Expression, seed: int, some_files: Sequence[DataFile]) -> pa.Table:
    texts = [*columns.TEXT_COLUMNS, "passage"]
    names = ["key", "id", "first_seen", "group", *columns.POINT_COLUMNS, *texts]
    tables = (read_file(f, names).filter(rows & pc.field("vector").is_valid()) for f in some_files)
    points = sample(map(columns.as_points, tables), seed)
    heads = pa.array(map(excerpt, columns.shown_texts(points)), pa.string())
    kept = points.select(["key", "vector", "words", "row", "id", "group"])
    return kept.append_column("text", heads)


def _labelled(night: str | None, regions: Mapping[int, Region], rows: pa.Table) -> pa.Table:
    """The same table if no label changes, so that its file is not written again."""
    is_scored, before = rows["vector"].is_valid(), rows["group"].combine_chunks()
    points = columns.as_points(rows.select(columns.POINT_COLUMNS).filter(is_scored))
    ids = columns.spread(labels(regions, points), is_scored)
    if night:
        ids = pc.if_else(pc.equal(rows["first_seen"].combine_chunks(), night), ids, before)
    if before.equals(ids):
        return rows
    return rows.set_column(rows.column_names.index("group"), "group", ids)
