"""Scoring the datasets' shards, and bringing `scores/` in line with the corpora."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from raybatch import files
from raybatch.config import Job
from raybatch.detector.scorer import Scorer
from raybatch.pipeline.backlog import Backlog
from raybatch.pipeline.crew import Crew
from raybatch.pipeline.plan import KEEP, Plan
from raybatch.pipeline.work import Answered
from raybatch.report import examples, quality
from raybatch.report.findings import Scored
from raybatch.store.examples import keep_examples_of, write_examples
from raybatch.store.output import Output
from raybatch.store.parts import Parts, provisional, write_part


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
    writer = _Writer(plan.job, scorer, output, scorer.identity == backlog.identity)
    for item, (path, counts) in crew.do("Scoring", backlog.of("datasets"), writer.write):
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
    current = chain.from_iterable(found.parts for found in scored.values())
    keep_examples_of(output, current if plan.job.report.examples else ())
    return scored


@dataclass(frozen=True)
class _Writer:
    job: Job
    scorer: Scorer
    output: Output
    whole_fit: bool

    def write(self, shard: Answered) -> tuple[str, dict[str, int]]:
        """The score file's path, and counts of the rows that this run computed."""
        table = self.scorer.table(shard.results, shard.errors, self.job.embeddings)
        new = table.select(["error", "flagged"]).filter(pa.array(shard.computed))
        failed = len(new) - new["error"].null_count
        assert shard.item.part
        path = shard.item.part if self.whole_fit and not failed else provisional(shard.item.part)
        if count := self.job.report.examples:
            unusual = examples.of_shard(shard.rows, table, self.scorer.method.flag_score, count)
            write_examples(self.output, path, unusual)
        write_part(path, self._with_row_columns(table, shard.rows))
        flagged = pc.sum(new["flagged"]).as_py() or 0
        return path, {"rows": len(new), "failed": failed, "flagged": flagged}

    def _with_row_columns(self, table: pa.Table, rows: pa.Table) -> pa.Table:
        table = table.add_column(0, "id", rows["id"])
        if "reference" in rows.column_names and "output" in table.column_names:
            texts = table["output"].to_pylist(), rows["reference"].to_pylist()
            for name, column in quality.measure_rows(self.job.metric, *texts).items():
                table = table.append_column(name, column)
        for name in rows.column_names:
            if name.startswith(KEEP):
                table = table.append_column(name.removeprefix(KEEP), rows[name])
        return table
