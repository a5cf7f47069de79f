"""Deleting the stored results that the job no longer uses."""

import logging

from raybatch import corpus, files
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.shard import WorkPlan
from raybatch.store.lease import Lease
from raybatch.store.lookup import Mapper
from raybatch.store.output import Output
from raybatch.store.segments import list_segments

log = logging.getLogger("raybatch")


def reclaim_results(plan: Plan, output: Output, lease: Lease, run: Mapper) -> list[str]:
    """Drop the results of other settings, and of rows that no corpus holds. Returns notes."""
    work = WorkPlan(plan, output, files.join(output.scratch(lease.run), "reclaim"), run, "reclaim")
    if empty := _emptied(plan, work, output):
        note = (
            f"Nothing was reclaimed, because {empty} is empty or has no row that can be scored, "
            "as after a failed export. If that is right, take it out of the job."
        )
        log.warning("%s", note)
        return [note]
    lease.check()
    before = _sizes(output)
    for folder in before.keys() - set(plan.result_folders(output).values()):
        files.remove(folder)
    work.lookup.prune()
    work.drop_damaged()
    freed = sum(before.values()) - sum(_sizes(output).values())
    log.info("Reclaimed %s bytes of stored results.", f"{freed:,}")
    return []


def _emptied(plan: Plan, work: WorkPlan, output: Output) -> str | None:
    """A corpus with no readable row, or such a file that has changed since it was first seen."""
    first_stamps = output.known_sources().first_stamps
    for role, sources in plan.corpora().items():
        if not work.readable_rows(*sources):
            return f"`{role}`"
        for source in sources:
            for file, path, stamp in source.stamped_files():
                batches = corpus.read([file], source.layout, source.schema)
                has_changed = first_stamps.get(path) != stamp
                if has_changed and not any(batch["error"].null_count for batch in batches):
                    return file.path
    return None


def _sizes(output: Output) -> dict[str, int]:
    folders = [output.path("store", name) for name in output.result_names()]
    return {folder: sum(segment.size for segment in list_segments(folder)) for folder in folders}
