"""The input as a classifier sees it: its last hidden states, and its logits."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raybatch.passes import Fields, FloatArray, Pass
from raybatch.runners.profile import Profile, profile_fields

if TYPE_CHECKING:
    from raybatch.engine.batched import Batch
    from raybatch.engine.classifier import Classifier


@dataclass(frozen=True)
class ClassProfile(Profile):
    logits: FloatArray  # [rows, classes], float32


def class_profile(batch: "Batch[Classifier]") -> Fields:
    states, is_token, logits = batch.runner.states_and_logits(batch.rows)
    fields = profile_fields([row.ids for row in batch.rows], states, is_token)
    return fields | {"logits": logits.float().cpu().numpy()}


CLASS_PROFILE = Pass("class_profile", ClassProfile, class_profile, model="classifier")
