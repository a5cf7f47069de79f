"""The job file: its keys (`schema`), and reading it (`loading`)."""

from raybatch.config.loading import load_job, read_job
from raybatch.config.schema import Corpus, Dataset, Flag, Job, ScoringConfig

__all__ = ["Corpus", "Dataset", "Flag", "Job", "ScoringConfig", "load_job", "read_job"]
