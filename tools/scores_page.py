"""The reference of scores, from their registry and the docstrings of their modules."""

import inspect
from collections.abc import Iterator
from importlib import import_module

from raybatch import scores
from tools import docstrings

_TITLES = {
    "ood": "The default score",
    "mahalanobis": "Mahalanobis distance",
    "robust": "Robust density",
    "probability": "Probabilities",
    "ensemble": "Ensembles",
    "bleuvar": "Variation under dropout",
    "meta": "Meta-Crafting",
    "vocabulary": "Lost characters",
    "answers": "Answers",
    "grounding": "Support in a context",
    "consistency": "Agreement with samples",
}
# The modules that hold more of a family's method, with their headings.
_MORE = {
    "ood": {
        "ood_signals": "The signals",
        "ood_classifier": "With a classifier",
        "bigrams": "Word order and vocabulary",
        "topic": "Topics",
        "by_class": "Classes",
        "class_ridge": "The class regression",
    },
    "mahalanobis": {"density": "Directions that hold only rounding"},
    "probability": {"hypotheses": "Notation"},
    "meta": {
        "meta_features": "The features that need no fit",
        "meta_density": "The feature that is fitted",
    },
    "answers": {"error_model": "How p_error is fitted", "error_features": "What p_error reads"},
}
_INSTEAD = {"output_nll": ", or the dataset's `logprobs`"}
_METHODS = {
    "P-values": ("scores.conformal", "pipeline.holdout"),
    "The search for groups": ("groups.search", "groups.scan"),
    "Accepted rows": ("scores.familiar",),
}


def page() -> Iterator[str]:
    yield "# Scores"
    yield (
        "This page defines the scores, and [Choosing a score](../choosing.md) says which to use. "
        "Every score grows as a row gets less familiar, or its answer more doubtful. A *pass* is "
        "one run of a model over a row, and scores that need the same pass share it. In the "
        "formulas, h is a row's pooled hidden states, y is an output, and logarithms are natural."
    )
    for family in scores._FAMILIES:
        yield f"## {_TITLES.get(family, family)}"
        yield from _family(family)
    for title, modules in _METHODS.items():
        yield f"## {title}"
        yield from (docstrings.of(import_module(f"raybatch.{name}")) for name in modules)


def _family(family: str) -> Iterator[str]:
    members = import_module(f"raybatch.scores.{family}").SCORES
    lines = ["| Score | A high value means | Passes | Job keys |", "|---|---|---|---|"]
    for score in members:
        needs = dict.fromkeys("ensemble" if p.ensemble else p.model for p in score.needs)
        needs.pop("nli_model", None)  # it has a default
        is_fitted = bool(score.fit or score.made_from)
        keys = [*needs, *score.checks_against, *["fit"] * is_fitted, *["rated"] * score.rated]
        passes = ", ".join(p.name for p in score.needs) or "those of the other scores"
        needed = ", ".join(f"`{key}`" for key in keys) + _INSTEAD.get(score.name, "")
        lines.append(f"| `{score.name}` | {score.meaning} | {passes} | {needed} |")
    yield "\n".join(lines)
    # A formula is a function named as its score is, or as `pe_s_tu` ends or `md_enc` begins.
    names = {w for s in members for w in (s.name, s.name[3:], s.name.split("_")[0])} - {"p_error"}
    for name, title in {family: "", **_MORE.get(family, {})}.items():
        module = import_module(f"raybatch.scores.{name}")
        formulas = [
            f"- `{function.__name__}`: {' '.join(docstrings.of(function).split())}"
            for function in filter(inspect.isfunction, vars(module).values())
            if function.__name__ in names and function.__module__ == module.__name__
        ]
        yield from filter(None, [title and f"### {title}", docstrings.of(module)])
        yield from filter(None, ["\n".join(formulas)])
