"""Deleting the stored results that the job no longer uses."""

import logging

from raybatch import files
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.shard import WorkPlan
from raybatch.store.lease import Lease
from raybatch.store.lookup import Mapper
from raybatch.store.output import Output
from raybatch.store.segments import list_segments

log = logging.getLogger("raybatch")


def reclaim_results(plan: Plan, output: Output, lease: Lease, run: Mapper) -> None:
    """Drop the results of other settings, and of rows that no corpus holds."""
    scratch = files.join(output.scratch(lease.run), "reclaim")
    lookup = WorkPlan(plan, output, scratch, run, "reclaim").lookup
    lease.check()
    before = _sizes(output)
    for folder in before.keys() - set(plan.result_folders(output).values()):
        files.remove(folder)
    lookup.prune()
    freed = sum(before.values()) - sum(_sizes(output).values())
    log.info("Reclaimed %s bytes of stored results.", f"{freed:,}")


def _sizes(output: Output) -> dict[str, int]:
    entries = files.entries(output.path("store"))
    folders = [output.path("store", entry.base_name) for entry in entries if not entry.is_file]
    return {folder: sum(segment.size for segment in list_segments(folder)) for folder in folders}
