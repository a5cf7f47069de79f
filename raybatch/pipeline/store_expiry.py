"""`retain.store_days`: deleting the stored results that no run has used for so long.

`store/used/` has the keys of each corpus file that a run has held, and the last date on which one
did. Once one is too old, the store is cut down to the keys of the others.
"""

import logging
from functools import partial
from itertools import chain
from typing import Any

import pyarrow as pa

from raybatch import files
from raybatch.passes import Pass, PassResult
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.sources import Source
from raybatch.store.arrivals import read_arrivals
from raybatch.store.keys import KEY
from raybatch.store.lookup import KEYS_A_TASK, Lookup, Mapper, Request
from raybatch.store.output import Output, check_format
from raybatch.store.segments import Segment, read_segment
from raybatch.store.tables import serialised

log = logging.getLogger("raybatch")

FORMAT = 1
_USED = ("store", "used")
_DATES = "dates.json"
_UNKNOWN = "unknown"  # in place of a source: whatever was stored before dates were kept


def expire_results(plan: Plan, output: Output, scratch: str, run: Mapper) -> None:
    used, night = output.path(*_USED), plan.night
    if not (plan.passes and plan.job.retain and (days := plan.job.retain.store_days)):
        files.remove(used)  # its dates would be wrong after a run that does not keep them
        return
    stored = output.read_json(*_USED, _DATES)
    if stored:
        check_format(stored, FORMAT, used)
    # Of a result with no date, it is only known that no run after the last one has used it.
    before = max(
        ((a.latest or a).night for a in read_arrivals(output).values()), default=night.date
    )
    sources = stored.get("sources", {_UNKNOWN: {"date": before, "rows": []}})
    folders = {name: stored.get("folders", {}).get(name, before) for name in output.result_names()}

    is_due = any(night.is_past(own["date"], days) for own in sources.values())
    for digest in filter(None, run(partial(_if_damaged, used), list(sources.items()) * is_due)):
        log.warning("A file of %s is damaged, so some results may be deleted early.", used)
        del sources[digest]

    plans = [plan, *map(plan.at_seed, plan.seeds[1:])]
    held = {s.digest: s for own in plans for s in chain(*own.corpora().values())}
    new = [source for digest, source in held.items() if digest not in sources]
    for source, rows in zip(new, run(partial(_write_keys, used), new), strict=True):
        sources[source.digest] = {"date": night.date, "rows": rows}
    for digest in held:
        sources[digest]["date"] = max(sources[digest]["date"], night.date)
    in_use = {folder for own in plans for folder in own.result_folders(output).values()}
    for name, date in list(folders.items()):
        if output.path("store", name) in in_use:
            folders[name] = max(date, night.date)
        elif night.is_past(date, days):
            files.remove(output.path("store", name))
            del folders[name]

    live = {digest: own for digest, own in sources.items() if not night.is_past(own["date"], days)}
    rows_of = {
        _name(digest, number): rows
        for digest, own in live.items()
        for number, rows in enumerate(own["rows"])
    }
    if len(live) < len(sources):
        # An earlier model's folder has no pass in this job, and the join only needs a name.
        passes = {Pass(name, PassResult, dict): output.path("store", name) for name in folders}
        requests = [Request(files.join(used, n), r, frozenset(passes)) for n, r in rows_of.items()]
        Lookup(requests, passes, files.join(scratch, "expiry"), run).drop_unmatched()
    output.write_json({"format": FORMAT, "sources": live, "folders": folders}, *_USED, _DATES)
    for entry in files.entries(used):
        if entry.base_name not in (_DATES, *rows_of):
            files.remove(files.join(used, entry.base_name))


def _if_damaged(folder: str, entry: tuple[str, dict[str, Any]]) -> str | None:
    digest, own = entry
    for number, rows in enumerate(own["rows"]):
        path = files.join(folder, _name(digest, number))
        if not files.exists(path) or read_segment(Segment(path, rows, 0)) is None:
            return digest
    return None


def _write_keys(folder: str, source: Source) -> list[int]:
    """Returns the rows of each file."""
    counts, held = list[int](), list[pa.Array]()

    def write() -> None:
        keys = pa.table({"key": pa.chunked_array(held, KEY)})
        files.publish(files.join(folder, _name(source.digest, len(counts))), serialised(keys))
        counts.append(len(keys))
        held.clear()

    for batch in source.read(scratch=""):  # only sources that pick from others use it
        held.append(batch["key"])
        if sum(map(len, held)) >= KEYS_A_TASK // 2:
            write()
    write()
    return counts


def _name(digest: str, number: int) -> str:
    return f"{digest}-{number}.arrow"
