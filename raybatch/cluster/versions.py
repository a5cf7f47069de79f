"""The libraries that shape results, and the refusal of a worker that has other releases of them."""

from importlib.metadata import PackageNotFoundError, version

from raybatch.errors import JobError

# A release of one of these can give other tokens, outputs, random draws or scores.
_MUST_MATCH = ("numpy", "sacrebleu", "scikit-learn", "sentencepiece", "tokenizers", "transformers")
# Only an adapter needs it, and a node that lacks it says so when it loads one.
_OPTIONAL = ("peft",)
# torch changes only rounding, as another device does. Ray checks its own version.
_RECORDED = ("pyarrow", "ray", "torch")


def installed_versions() -> dict[str, str]:
    found = {name: _version(name) for name in sorted(_MUST_MATCH + _OPTIONAL + _RECORDED)}
    return {name: v for name, v in found.items() if v != "missing" or name not in _OPTIONAL}


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "missing"


def check_versions(host: str, theirs: dict[str, str]) -> None:
    """On the driver. Versions that differ only after the second number are taken to agree."""
    ours = installed_versions()
    names = [name for name in _MUST_MATCH + _OPTIONAL if name in ours and name in theirs]
    if differing := [n for n in names if ours[n].split(".")[:2] != theirs[n].split(".")[:2]]:
        listed = "; ".join(f"{name} {theirs[name]}, not {ours[name]}" for name in differing)
        raise JobError(
            f"The worker on {host} has other libraries than the driver, and would give other "
            f"results: {listed}. Install the same versions on every node, as constraints.txt does."
        )
