"""Names for all that shapes a detector and its scores. While a name stays, neither is made anew."""

from collections.abc import Callable
from typing import Any

from raybatch import files, groups
from raybatch.columns import COLUMNS
from raybatch.detector import usage
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.sources import Shard
from raybatch.scores import conformal
from raybatch.version import __version__


def detector_identity(plan: Plan, shards_of: Callable[..., list[Shard]]) -> str:
    """By the rows' content, so that a fit file that is copied or touched changes nothing."""
    config, settings, contents = plan.config, plan.config.settings, []
    for sources in (plan.fit, plan.calibration, plan.rated, plan.accepted):
        shards = shards_of(*sources)
        contents.append((sum(s.rows for s in shards), sum(s.checksum for s in shards) % 2**64))
    passes = {name.name: config.fingerprint(name) for name in config.stored(config.passes)}
    options = sorted(settings.scores), settings.rde.components, settings.seed
    versions = __version__, config.versions, conformal.VERSION, usage.VERSION
    return files.digest(versions, passes, options, contents, _shared(plan))


def scoring_identity(plan: Plan, detector: str) -> str:
    """All that shapes a file of scored rows, besides the rows."""
    job, config = plan.job, plan.config
    passes = config.fingerprint_fields(plan.passes)
    declared = [column.name for column in COLUMNS]
    columns = declared, config.settings.scores, job.embeddings, job.metric, job.report.examples
    flags = config.flag_score, config.flag_rate, conformal.VERSION
    return files.digest(detector, passes, columns, config.versions, flags, _shared(plan))


def _shared(plan: Plan) -> list[Any]:
    config, rated = plan.config, plan.job.rated
    return [
        plan.wants_groups and groups.VERSION,
        bool(config.settings.classifier),
        config.review_score and (sorted(config.evidence), plan.calibration_config.settings.scores),
        None if plan.detector else plan.answer_columns,
        rated and (rated.at_least, rated.sampling, plan.job.metric),
        *config.code_digests.items(),
        *plan.kept.items(),
    ]
