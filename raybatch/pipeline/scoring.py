"""Scoring the datasets' shards, and bringing `scores/` in line with the corpora."""

from collections import Counter
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from raybatch import files
from raybatch.detector.scorer import Scorer
from raybatch.pipeline.backlog import Backlog
from raybatch.pipeline.crew import Crew
from raybatch.pipeline.plan import KEEP, Plan
from raybatch.pipeline.work import Answered
from raybatch.store.output import Output
from raybatch.store.parts import Parts, provisional, write_part


@dataclass(frozen=True)
class Scored:
    rows: int
    parts: list[str]  # paths, in input order
    computed: Counter[str]  # of the rows computed in this run: "rows", "failed" and "flagged"


def score_datasets(
    plan: Plan, scorer: Scorer, backlog: Backlog, crew: Crew, output: Output
) -> dict[str, Scored]:
    names = {dataset: backlog.part_names(dataset) for dataset in backlog.parts}
    # Outdated files go first, so that no reader ever meets a row twice.
    for entry in files.entries(output.path("scores")):
        if entry.base_name not in names:
            files.remove(output.path("scores", entry.base_name))
    for dataset, parts in backlog.parts.items():
        parts.keep_only(names[dataset])

    computed: dict[str, Counter[str]] = {dataset: Counter() for dataset in names}
    written = {}
    finish = partial(
        _write_scores, scorer, plan.job.embeddings, scorer.identity == backlog.identity
    )
    for item, (path, counts) in crew.do("Scoring", backlog.of("datasets"), finish):
        written[item.part] = path
        computed[item.role.partition(".")[2]].update(counts)

    scored = {}
    for dataset, parts in backlog.parts.items():
        planned = (files.join(parts.folder, name) for name in names[dataset])
        paths = [written.get(path, path) for path in planned]
        # A try that was given up on may have left its own version of a file.
        Parts(parts.folder).keep_only([files.inner_path(p).rpartition("/")[2] for p in paths])
        rows = sum(shard.rows for shard in backlog.shards(*plan.datasets[dataset]))
        scored[dataset] = Scored(rows, paths, computed[dataset])
    return scored


def _write_scores(
    scorer: Scorer, embeddings: bool, whole_fit: bool, shard: Answered
) -> tuple[str, dict[str, int]]:
    table = scorer.table(shard.results, shard.errors, embeddings)
    table = table.add_column(0, "id", shard.rows["id"])
    for name in shard.rows.column_names:
        if name.startswith(KEEP):
            table = table.append_column(name.removeprefix(KEEP), shard.rows[name])
    new = table.select(["error", "flagged"]).filter(pa.array(shard.computed))
    failed = len(new) - new["error"].null_count
    assert shard.item.part
    path = shard.item.part if whole_fit and not failed else provisional(shard.item.part)
    write_part(path, table)
    return path, {
        "rows": len(new),
        "failed": failed,
        "flagged": pc.sum(new["flagged"]).as_py() or 0,
    }
