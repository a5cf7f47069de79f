"""The job file: its keys (`schema`), and reading it (`loading`)."""

from raybatch.job.loading import load_job, read_job
from raybatch.job.schema import Corpus, Dataset, Flag, Job, Recipe

__all__ = ["Corpus", "Dataset", "Flag", "Job", "Recipe", "load_job", "read_job"]
