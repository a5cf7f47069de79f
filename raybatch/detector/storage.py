"""The `detector/` folder: `detector.json`, and one safetensors file that it names."""

import hashlib
import json
import logging
import re
import uuid
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import ValidationError

from raybatch import files
from raybatch.checkpoints import Checkpoint, Hashed
from raybatch.config import ScoringConfig
from raybatch.config.models import ResolvedModels
from raybatch.config.resolved import ResolvedConfig
from raybatch.config.schema import OTHER_MODELS
from raybatch.detector.fitted import FittedDetector
from raybatch.errors import DamagedError, JobError
from raybatch.runners.answer import ANSWER
from raybatch.runners.classes import CLASSES
from raybatch.runners.epochs import EPOCHS
from raybatch.runners.windows import WINDOWS
from raybatch.scores import error_model, ood, ood_v1
from raybatch.scores.score import Fit
from raybatch.served.spec import KEY_VARIABLE, is_loopback
from raybatch.store.checksums import verified, with_checksum
from raybatch.store.output import check_format
from raybatch.vocabulary.probed import Vocabulary

log = logging.getLogger("raybatch")

FORMAT = 1
_INDEX = "detector.json"
_KEYS = ("format", "identity", "recipe", "checkpoints", "passes", "rows", "notes", "fits", "arrays")
_ARRAYS = re.compile(r"[0-9a-f]{16}\.safetensors")


def save(detector: FittedDetector, folder: str) -> None:
    """The index is published last, so a reader finds the old detector or the new one."""
    new = contents(detector)
    for name, content in new.items():
        files.publish(files.join(folder, name), content)
    for stray in set(array_files(folder)) - new.keys():
        files.remove(files.join(folder, stray))


def contents(detector: FittedDetector) -> dict[str, bytes]:
    """Its files by their names: the arrays, and then the index."""
    arrays = {f"{name}.calibration": values for name, values in detector.calibration.items()}
    arrays |= {f"{name}.calibration_keys": keys for name, keys in detector.calibration_keys.items()}
    # The format sets apart the fits that are one Gaussian: they have a dot, and are under "notes".
    gaussians = {n: f for n, f in detector.fits.items() if f.arrays.keys() == {"mean", "whitening"}}
    for name, fit in detector.fits.items():
        prefix = name + ("." if name in gaussians else "/")
        arrays |= {prefix + key: values for key, values in fit.arrays.items()}
    config = detector.config
    index = {
        "format": FORMAT,
        "identity": detector.identity,
        "recipe": config.settings.as_json(),
        "checkpoints": config.models.identities(),
        "passes": config.fingerprint_fields(config.passes),
        "rows": detector.rows,
        "notes": {name: fit.notes for name, fit in gaussians.items()},
        "fits": {name: fit.notes for name, fit in detector.fits.items() if name not in gaussians},
        "versions": config.versions,
        "answer_columns": detector.answer_columns,
        "generates": config.generates,
        "rounded": config.rounds,
        "whole_rows": config.reads_whole_rows,
        "engine_version": config.engine_version,
        "evidence": sorted(config.evidence),
        "vocabulary": config.models.vocabulary and asdict(config.models.vocabulary),
    }
    if config.custom_scores:
        index |= {"code": config.code_digests, "kept": detector.kept}
    return _as_files(arrays, index)


def array_files(folder: str) -> list[str]:
    """The names of the files of arrays in a folder, whichever detector they are of."""
    return list(filter(_ARRAYS.fullmatch, (entry.base_name for entry in files.entries(folder))))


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
            if "format" in index:
                check_format(index, FORMAT, folder)
            index = verified(index)
        except (OSError, ValueError, TypeError) as error:
            raise DamagedError(f"Cannot read the detector {path}: {error}.") from error
        if lacking := [key for key in _KEYS if key not in index]:
            raise DamagedError(f"Cannot read the detector {path}: it has no `{lacking[0]}`.")
        return cls(folder, index)

    @classmethod
    def open(cls, folder: str) -> "SavedDetector":
        if saved := cls.find(folder):
            return saved
        raise JobError(
            f"There is no detector at {folder}: name the `detector` folder of an output."
        )

    def fitted(self, config: ResolvedConfig) -> FittedDetector:
        """The fitted state, for a config that is known to match it."""
        arrays = self.arrays
        calibration = _within(arrays, suffix=".calibration")
        identity, rows = self.index["identity"], self.index["rows"]
        keys = _within(arrays, suffix=".calibration_keys")
        columns = self.index.get("answer_columns", {}), self.index.get("kept", {})
        return FittedDetector(config, identity, self.fits(), calibration, rows, keys, *columns)

    def fits(self) -> dict[str, Fit]:
        arrays = self.arrays
        return {
            name: Fit({key: arrays[f"{name}.{key}"] for key in ("mean", "whitening")}, tuple(notes))
            for name, notes in self.index["notes"].items()
        } | {
            name: Fit(_within(arrays, prefix=f"{name}/"), tuple(notes))
            for name, notes in self.index["fits"].items()
        }

    def calibration(self) -> dict[str, np.ndarray]:
        """The calibration rows' sorted values of each score and part. This needs no model."""
        return _within(self.arrays, suffix=".calibration")

    @property
    def is_erased(self) -> bool:
        """Whether `forget` has taken rows out of it."""
        return bool(self.index.get("erased"))

    def save_erased(self, arrays: Mapping[str, np.ndarray], folder: str) -> None:
        """Save a copy with other arrays. Its identity was made of its rows, so it gets another."""
        index = self.index | {"identity": uuid.uuid4().hex, "erased": True}
        for name, content in _as_files(arrays, index).items():
            files.publish(files.join(folder, name), content)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        path = files.join(self.folder, self.index["arrays"])
        try:
            content = files.read_bytes(path)
        except OSError as error:
            raise DamagedError(f"Cannot read the detector's arrays, {path}: {error}") from error
        if _arrays_name(content) != self.index["arrays"]:
            raise DamagedError(f"The detector's arrays, {path}, do not match their checksum.")
        return safetensors.numpy.load(content)

    def restore(self, settings: Mapping[str, Any], hashed: Hashed) -> FittedDetector:
        """The detector with `settings` over its own. They may move a model, but not change it.

        It has the functions of its custom scores only after `with_functions`.
        """
        own = self._recipe
        # A stored file must not grant `trust_remote_code`.
        merged: dict[str, Any] = own | {"trust_remote_code": False}
        for key, value in settings.items():
            if value not in ("auto", ["all"]):
                merged[key] = (own.get(key) or {}) | value if isinstance(value, dict) else value
        named = [*merged["scores"], (merged.get("flag") or {}).get("score")]
        if unknown := [name for name in named if name and name not in own["scores"]]:
            raise JobError(
                f"The detector {self.folder} has no score {unknown[0]}. "
                f"It has {', '.join(own['scores'])}."
            )
        revisions = {name: found["revision"] for name, found in self.index["checkpoints"].items()}
        try:
            restored = ScoringConfig.model_validate(merged)
        except ValidationError as error:
            key = str(next(iter(error.errors()[0]["loc"]), "model"))
            raise JobError(f"The job's `{key}` does not fit the detector {self.folder}.") from error
        if restored.model and not restored.model.name:
            raise JobError(f"The detector {self.folder} has no `model`. Remove that key.")
        self._refuse_unnamed_servers(restored, settings)
        stored = None if "vocabulary" in (settings.get("model") or {}) else self.index["vocabulary"]
        models = ResolvedModels.find(restored, revisions, hashed, stored and Vocabulary(**stored))
        config = self._config(restored, models)
        config.check_scores()
        self._refuse_changes(config)
        fitted = self.fitted(config)
        for name in (
            error_model.scores_read(fitted.fits["p_error"].arrays) if config.evidence else ()
        ):
            if name not in config.columns:
                raise JobError(
                    f"The p_error of the detector {self.folder} reads {name}. Keep all of its "
                    f"`scores`: {', '.join(own['scores'])}."
                )
        return fitted

    def with_functions(
        self, restored: FittedDetector, named: Collection[str], code: str | None
    ) -> FittedDetector:
        """A stored file must not choose code to run, so the user must have `named` each score."""
        settings = restored.config.settings
        if unnamed := {
            name: function
            for name, function in settings.custom_scores.items()
            if name in settings.scores and name not in named
        }:
            raise JobError(
                f"The detector {self.folder} would import and call Python code. If you trust that "
                f"code, name it again: give `custom_scores` the value {json.dumps(unnamed)}."
            )
        config = restored.config.with_functions(code)
        for name, function in config.custom_scores.items():
            if function.digest != self.index.get("code", {}).get(name):
                raise JobError(
                    f"The detector {self.folder} was fitted with other code than {function.name} "
                    "has now. Use what it was fitted with, or fit a new one."
                )
        return replace(restored, config=config)

    def without_models(self) -> FittedDetector:
        """For scoring stored results. Its models are not looked for, and cannot be loaded."""
        settings, absent = ScoringConfig.model_validate(self._recipe), Checkpoint("", None, "")
        named = {key: absent for key in ("model", *OTHER_MODELS) if getattr(settings, key)}
        return self.fitted(self._config(settings, ResolvedModels(named, (), [[absent]], None)))

    def _config(self, restored: ScoringConfig, models: ResolvedModels) -> ResolvedConfig:
        evidence = frozenset(self.index.get("evidence", ()) if "p_error" in restored.scores else ())
        config = ResolvedConfig(restored, models, evidence, ANSWER.name not in self.index["passes"])
        config = replace(config, generates=self.index.get("generates", False))
        rounds, whole_rows = (self.index.get(key, False) for key in ("rounded", "whole_rows"))
        config = replace(config, rounds=rounds, reads_whole_rows=whole_rows)
        config = replace(config, engine_version=self.index.get("engine_version", 1))
        if (fit := self.fits().get("ood")) and ood_v1.wrote(fit.arrays):
            config = replace(config, saved_scores={"ood": ood_v1.SCORE})
        elif fit and (version := self.index["versions"].get("ood")) in ood.SCORED_BY_ARRAYS:
            has_new_classifier = restored.classifier and "ood_energy.scale" not in fit.arrays
            if has_new_classifier or version != ood.OF_A_MODEL.version:
                saved = ood.as_saved(config.score("ood"), version, fit.arrays)
                config = replace(config, saved_scores={"ood": saved})
        return config

    @property
    def _recipe(self) -> dict[str, Any]:
        """Its settings. One from before there was `long_inputs` read only the heads of rows."""
        recipe = self.index["recipe"]
        return recipe | {"model": recipe["model"] and {"long_inputs": "head"} | recipe["model"]}

    def _refuse_unnamed_servers(self, restored: ScoringConfig, given: Mapping[str, Any]) -> None:
        """A stored file must not decide that texts and a key leave this machine."""
        for key in filter(restored.is_served, ("model", "sentence_encoder")):
            section = getattr(restored, key)
            if not (is_loopback(section.endpoint) or (given.get(key) or {}).get("endpoint")):
                raise JobError(
                    f"The detector {self.folder} would send your texts, and any key in "
                    f"${section.key_variable or KEY_VARIABLE}, to {section.endpoint}. If you trust "
                    f"that server, name it again: `{key}: {{endpoint: {section.endpoint}}}`."
                )

    def _refuse_changes(self, config: ResolvedConfig) -> None:
        changed = self._changes(config)
        if "trust_remote_code" in changed and not config.settings.trust_remote_code:
            raise JobError(
                f"The detector {self.folder} was fitted with `trust_remote_code`. "
                "If you trust its models' code, set that again."
            )
        if changed == {"version"}:
            log.warning(
                "%s was fitted by a release that computed otherwise. Refit it.", self.folder
            )
        weights = {key: [checkpoint] for key, checkpoint in config.models.named.items()}
        weights["ensemble"] = list(config.models.members)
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
        for name, version in config.versions.items():
            if name not in config.saved_scores and self.index["versions"].get(name, 1) != version:
                raise JobError(f"{self.folder} holds another release's `{name}`. Fit a new one.")

    def _changes(self, config: ResolvedConfig) -> set[str]:
        """The keys that shape a score and that differ from the detector's own."""
        earlier = self.index["passes"]
        # A prediction that no score reads may be new to the detector.
        added = {CLASSES} - config.score_passes if CLASSES.name not in earlier else set()
        heads = {name for name in config.passes - added if not name.head}
        changed = {key for name in heads for key in config.changes(name, earlier)}
        if (model := config.settings.model) and config.passes & WINDOWS.keys():
            fitted_with = (self._recipe["model"] or {}).get("long_inputs", model.long_inputs)
            changed |= {"long_inputs"} if fitted_with != model.long_inputs else set()
        gone = earlier.keys() - config.fingerprint_fields(config.passes).keys()
        if EPOCHS in config.passes and any(name.startswith(CLASSES.name) for name in gone):
            changed.add("classifier")
        for part, source in ood.OPTIONAL_PARTS.items() if "ood" in config.settings.scores else ():
            if source.model not in config.models.named and f"ood/{part}.scale" in self.arrays:
                changed.add(source.model)
        if config.settings.rde.model_dump() != self.index["recipe"]["rde"]:
            changed.add("rde")
        return changed


def _as_files(arrays: Mapping[str, np.ndarray], index: dict[str, Any]) -> dict[str, bytes]:
    content = safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in arrays.items()})
    index = with_checksum(index | {"arrays": (name := _arrays_name(content))})
    return {name: content, _INDEX: (json.dumps(index, indent=1, allow_nan=False) + "\n").encode()}


def _arrays_name(content: bytes) -> str:
    return f"{hashlib.blake2b(content, digest_size=8).hexdigest()}.safetensors"


def _within(
    arrays: Mapping[str, np.ndarray], prefix: str = "", suffix: str = ""
) -> dict[str, np.ndarray]:
    return {
        key.removeprefix(prefix).removesuffix(suffix): values
        for key, values in arrays.items()
        if key.startswith(prefix) and key.endswith(suffix)
    }
