"""A sentence encoder's unit vector for each text."""

from typing import TYPE_CHECKING

from raybatch.passes import Fields, Pass
from raybatch.runners.encoder import Encoded

if TYPE_CHECKING:
    from raybatch.engine.batched import Batch
    from raybatch.engine.sentence_encoder import SentenceEncoder


def embed(batch: "Batch[SentenceEncoder]") -> Fields:
    return {"embedding": batch.runner.embed(batch.rows)}


SENTENCE = Pass("sentence", Encoded, embed, model="sentence_encoder")
