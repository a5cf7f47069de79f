"""What a run owes to earlier erasures: to finish one that was killed, and to say if rows return."""

import logging
from collections import Counter
from itertools import chain

from raybatch import files
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.shard import WorkPlan
from raybatch.report.wording import counted
from raybatch.store.forgotten import finish_erasure, is_pending, read_hashes
from raybatch.store.output import Output
from raybatch.store.tables import read_table

log = logging.getLogger("raybatch")


def finish_forgetting(output: Output) -> None:
    if output.manifest() and is_pending(output):
        with output.lease():
            finish_erasure(output)
        log.info("Finished an erasure that was interrupted.")


def warn_of_forgotten(plan: Plan, work: WorkPlan, scratch: str) -> None:
    """Among the rows that this run has read. It names no text."""
    hashes, counts = read_hashes(work.output), Counter[str]()
    if not (hashes.texts or hashes.contents):
        return
    for source in chain(plan.fitting, *plan.datasets.values()):
        for shard in work.shards(source):
            if files.exists(path := source.shard_path(scratch, shard.number)):
                keys = read_table(path, first_column_only=True)["key"].drop_null()
                counts[source.role.removeprefix("datasets.")] += int(hashes.holds(keys).sum())
    for name, rows in (+counts).items():
        work.notes.append(
            f"The corpus of {name} still has {counted(rows, 'forgotten row')}, which this run "
            "stores again. Delete them from the corpus, and then repeat `raybatch forget`."
        )
        log.warning("%s", work.notes[-1])
