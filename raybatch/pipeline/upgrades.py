"""When the model changes, its detector and the flags that it gave go to `detectors/`."""

import logging
from collections.abc import Mapping
from typing import Any

from raybatch import files
from raybatch.config.resolved import ResolvedConfig
from raybatch.detector.storage import SavedDetector
from raybatch.errors import DamagedError
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.retention import copy_scores
from raybatch.store import detectors
from raybatch.store.lookup import Mapper
from raybatch.store.output import Output

log = logging.getLogger("raybatch")


def model_name(checkpoints: Mapping[str, Mapping[str, Any]]) -> str | None:
    """With the fingerprint, as weights can change under one name. A URI's options are left out."""
    names = (f"{n.partition('?')[0]}@{c['fingerprint'][:12]}" for n, c in checkpoints.items())
    return ", ".join(names) or None


def keep_earlier_detector(plan: Plan, output: Output, run: Mapper) -> list[str]:
    """Call it before the run saves its own. Returns notes."""
    if not (saved := _saved(output.path("detector"))):
        return []
    names = detectors.names(output)
    last = _saved(output.path(detectors.FOLDER, names[-1])) if names else None
    # A run that was killed before it saved its own detector may have begun a copy.
    if last and last.index == saved.index and plan.job.detector != last.folder:
        files.remove(output.path(detectors.FOLDER, names.pop()))
    if not (changed := _changes(saved, plan.config)):
        return []
    number = 1 + max(map(detectors.number_of, names), default=0)
    folder = f"{detectors.FOLDER}/{number:03}-{plan.night.date}"
    for name in ("detector.json", saved.index["arrays"]):
        if files.exists(source := files.join(saved.folder, name)):
            files.publish(output.path(folder, name), files.read_bytes(source))
    copy_scores(plan, output, output.path(folder, "scores"), run)
    before, after = map(model_name, (saved.index["checkpoints"], plan.config.models.identities()))
    change = detectors.ModelChange(
        date=plan.night.date, before=before, after=after, changed=changed, detector=folder
    )
    detectors.write_change(output, change)
    return [
        f"The model has changed ({', '.join(changed)}), so tonight's scores cannot be compared "
        f"with earlier ones. The earlier detector and its scores are in {folder}."
    ]


def _saved(folder: str) -> SavedDetector | None:
    try:
        return SavedDetector.find(folder)
    except DamagedError as error:
        log.debug("No copy is kept: %s", error)  # a run that wanted to use it has warned
        return None


def _changes(saved: SavedDetector, config: ResolvedConfig) -> list[str]:
    """The weights, and the keys that shape all that a model computes, such as its prompt."""
    sides = saved.index["checkpoints"], config.models.identities()
    before, after = ({found["fingerprint"] for found in side.values()} for side in sides)
    earlier = saved.index["passes"]
    keys = {
        key
        for name in config.passes
        if name.name in earlier
        for key in config.changes(name, earlier)
        if key not in (name.model, "version", "seed", *name.settings)
    }
    return ["weights"] * (before != after) + sorted(keys)
