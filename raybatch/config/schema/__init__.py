"""Every key of a job file, with its type, its default and the rules between keys.

`make docs` writes the manual's reference of job keys from the docstrings and the `examples`. Start
a key's docstring with a sentence that says what it does, and give the key an example.
"""

from raybatch.config.schema.corpora import Corpus, Dataset, Rated
from raybatch.config.schema.job import (
    MODEL_KEYS,
    OTHER_MODELS,
    Job,
    Key,
    ScoringConfig,
    names_a_corpus,
)
from raybatch.config.schema.models import Generation, Model, NamedModel, NliModel, Pooling, Servable
from raybatch.config.schema.monitoring import Alert, Flag, Retain
from raybatch.config.schema.resources import Resources
from raybatch.config.schema.section import Section

__all__ = [
    "MODEL_KEYS",
    "OTHER_MODELS",
    "Alert",
    "Corpus",
    "Dataset",
    "Flag",
    "Generation",
    "Job",
    "Key",
    "Model",
    "NamedModel",
    "NliModel",
    "Pooling",
    "Rated",
    "Resources",
    "Retain",
    "ScoringConfig",
    "Section",
    "Servable",
    "names_a_corpus",
]
