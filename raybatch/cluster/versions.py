"""The libraries that shape results, and the refusal of a worker that has other releases of them."""

from importlib.metadata import PackageNotFoundError, version

from raybatch.errors import JobError

# A release of one of these can give other tokens, outputs, random draws or scores.
_MUST_MATCH = ("numpy", "sacrebleu", "scikit-learn", "sentencepiece", "tokenizers", "transformers")
# torch changes only rounding, as another device does. Ray checks its own version.
_RECORDED = ("pyarrow", "ray", "torch")


def installed_versions() -> dict[str, str]:
    return {name: _version(name) for name in sorted(_MUST_MATCH + _RECORDED)}


def _version(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "missing"


def check_versions(host: str, theirs: dict[str, str]) -> None:
    """On the driver. Versions that differ only after the second number are taken to agree."""
    ours = installed_versions()
    if differing := [n for n in _MUST_MATCH if ours[n].split(".")[:2] != theirs[n].split(".")[:2]]:
        listed = "; ".join(f"{name} {theirs[name]}, not {ours[name]}" for name in differing)
        raise JobError(
            f"The worker on {host} has other libraries than the driver, and would give other "
            f"results: {listed}. Install the same versions on every node, as constraints.txt does."
        )
