"""A sentence encoder's unit vector for each text."""

from typing import TYPE_CHECKING

from raybatch.passes import Fields, Pass
from raybatch.runners.encoder import Encoded

if TYPE_CHECKING:
    from raybatch.engine.sentence_encoder import SentenceBatch


def embed(batch: "SentenceBatch") -> Fields:
    return {"embedding": batch.texts().vectors.cpu().numpy()}


SENTENCE = Pass("sentence", Encoded, embed, model="sentence_encoder")
