"""The `detector/` folder: `detector.json`, and one safetensors file that it names."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from raybatch import files
from raybatch.config import ScoringConfig
from raybatch.detector.lineup import Lineup
from raybatch.detector.method import Method
from raybatch.detector.scorer import Scorer
from raybatch.errors import JobError
from raybatch.oov import Vocabulary
from raybatch.passes import Pass
from raybatch.scores import Density, Fit
from raybatch.store.output import check_format

log = logging.getLogger("raybatch")

FORMAT = 1
_INDEX = "detector.json"


def save(scorer: Scorer, folder: str) -> None:
    """The index is published last, so a reader finds the old detector or the new one."""
    arrays = {f"{name}.calibration": values for name, values in scorer.calibration.items()}
    arrays |= {f"{name}.calibration_keys": keys for name, keys in scorer.calibration_keys.items()}
    for name, density in scorer.densities.items():
        arrays |= {f"{name}.mean": density.mean, f"{name}.whitening": density.whitening}
    for name, fit in scorer.fits.items():
        arrays |= {f"{name}/{key}": values for key, values in fit.arrays.items()}
    content = safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})
    arrays_name = f"{hashlib.blake2b(content, digest_size=8).hexdigest()}.safetensors"
    method = scorer.method
    files.publish(files.join(folder, arrays_name), content)
    index = {
        "format": FORMAT,
        "identity": scorer.identity,
        "recipe": method.recipe.settings(),
        "checkpoints": method.checkpoints(),
        "passes": method.ingredients(method.passes),
        "rows": scorer.rows,
        "notes": {name: density.notes for name, density in scorer.densities.items()},
        "fits": {name: fit.notes for name, fit in scorer.fits.items()},
        "versions": method.versions,
        "vocabulary": method.lineup.vocabulary and asdict(method.lineup.vocabulary),
        "arrays": arrays_name,
    }
    files.publish_json(files.join(folder, _INDEX), index)
    for entry in files.entries(folder):
        if entry.base_name not in (_INDEX, arrays_name):
            files.remove(files.join(folder, entry.base_name))


@dataclass(frozen=True)
class SavedDetector:
    folder: str
    index: dict[str, Any]

    @classmethod
    def find(cls, folder: str) -> "SavedDetector | None":
        path = files.join(folder, _INDEX)
        try:
            if not files.exists(path):
                return None
            index = dict(files.read_json(path))
        except (OSError, ValueError, TypeError) as error:
            raise JobError(f"Cannot read the detector {path}: {error}") from error
        check_format(index, FORMAT, folder)
        return cls(folder, index)

    @classmethod
    def open(cls, folder: str) -> "SavedDetector":
        if saved := cls.find(folder):
            return saved
        raise JobError(
            f"There is no detector at {folder}: name the `detector` folder of an output."
        )

    def scorer(self, method: Method) -> Scorer:
        """The fitted state, for a method that is known to match it."""
        arrays = self._arrays()
        densities = {
            name: Density(arrays[f"{name}.mean"], arrays[f"{name}.whitening"], tuple(notes))
            for name, notes in self.index["notes"].items()
        }
        fits = {
            name: Fit(_within(arrays, prefix=f"{name}/"), tuple(notes))
            for name, notes in self.index["fits"].items()
        }
        calibration = _within(arrays, suffix=".calibration")
        identity, rows = self.index["identity"], self.index["rows"]
        keys = _within(arrays, suffix=".calibration_keys")
        return Scorer(method, identity, densities, fits, calibration, rows, keys)

    def calibration(self) -> dict[str, np.ndarray]:
        """The calibration rows' sorted values of each score and part. This needs no model."""
        return _within(self._arrays(), suffix=".calibration")

    def _arrays(self) -> dict[str, np.ndarray]:
        path = files.join(self.folder, self.index["arrays"])
        try:
            return safetensors.numpy.load(files.read_bytes(path))
        except (OSError, safetensors.SafetensorError) as error:
            raise JobError(f"Cannot read the detector's arrays, {path}: {error}") from error

    def restore(self, settings: Mapping[str, Any]) -> Scorer:
        """The detector with `settings` over its own. They may move a model, but not change it."""
        own = self.index["recipe"]
        merged = own | {"trust_remote_code": False}  # a stored file must not grant that
        for key, value in settings.items():
            if value not in ("auto", ["all"]):
                merged[key] = (own.get(key) or {}) | value if isinstance(value, dict) else value
        revisions = {name: found["revision"] for name, found in self.index["checkpoints"].items()}
        try:
            recipe = ScoringConfig.model_validate(merged)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            raise JobError(f"The job's `{key}` does not fit the detector {self.folder}.") from error
        if recipe.model and not recipe.model.name:
            raise JobError(f"The detector {self.folder} has no `model`. Remove that key.")
        stored = None if "vocabulary" in (settings.get("model") or {}) else self.index["vocabulary"]
        method = Method(recipe, Lineup.find(recipe, revisions, stored and Vocabulary(**stored)))
        if unknown := [name for name in method.recipe.scores if name not in own["scores"]]:
            raise JobError(
                f"The detector {self.folder} has no score {unknown[0]}. "
                f"It has {', '.join(own['scores'])}."
            )
        method.check_scores()
        self._refuse_changes(method)
        return self.scorer(method)

    def _refuse_changes(self, method: Method) -> None:
        for name, version in method.versions.items():
            if self.index["versions"][name] != version:
                raise JobError(f"{self.folder} holds another release's `{name}`. Fit a new one.")
        changed = self._changes(method)
        if "trust_remote_code" in changed and not method.recipe.trust_remote_code:
            raise JobError(
                f"The detector {self.folder} was fitted with `trust_remote_code`. "
                "If you trust its models' code, set that again."
            )
        if changed == {"version"}:
            log.warning(
                "%s was fitted by a release that computed otherwise. Refit it.", self.folder
            )
        weights = {key: [checkpoint] for key, checkpoint in method.lineup.named.items()}
        weights["ensemble"] = list(method.lineup.members)
        for key in sorted(changed - {"version"}, key=lambda key: (key not in weights, key)):
            if not (now := ", ".join(checkpoint.name for checkpoint in weights.get(key, ()))):
                what = f"with another `{key}` setting"
            elif self.index["recipe"].get(key):
                what = f"with other weights than those of {now}"
            else:
                what = f"without a `{key}`"
            raise JobError(
                f"The detector {self.folder} was fitted {what}. "
                "Use what it was fitted with, or fit a new one."
            )

    def _changes(self, method: Method) -> set[str]:
        """The keys that shape a score and that differ from the detector's own."""
        earlier = self.index["passes"]
        changed = {key for name in method.passes for key in method.changes(name, earlier)}
        gone = earlier.keys() - method.ingredients(method.passes).keys()
        if Pass.EPOCHS in method.passes and any(name.startswith(Pass.CLASSES) for name in gone):
            changed.add("classifier")
        if "ood" in method.recipe.scores and Pass.SENTENCE in gone:
            changed.add("sentence_encoder")
        if method.recipe.rde.model_dump() != self.index["recipe"]["rde"]:
            changed.add("rde")
        return changed


def _within(
    arrays: Mapping[str, np.ndarray], prefix: str = "", suffix: str = ""
) -> dict[str, np.ndarray]:
    return {
        key.removeprefix(prefix).removesuffix(suffix): values
        for key, values in arrays.items()
        if key.startswith(prefix) and key.endswith(suffix)
    }
