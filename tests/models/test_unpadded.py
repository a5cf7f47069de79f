import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from raybatch.decoding import unpadded
from raybatch.engine.engine import Engine
from raybatch.engine.sentence_encoder import SentenceEncoder
from raybatch.models import kernels
from raybatch.runners.encoder import ENCODER
from raybatch.runners.sentence import SENTENCE
from tests.models.reference import TEXTS, rows_of, run, spec_of

pytestmark = pytest.mark.skipif(not kernels.available(), reason="needs a C compiler")

WIDE_HEADS = {"hidden_size": 32, "num_attention_heads": 2}
LONG = [*TEXTS, "0123456789" * 9]  # more queries than the attention kernel takes at once


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta", "camembert"])
def test_each_vector_is_that_of_transformers_for_the_row_alone(checkpoint, family):
    folder = checkpoint(family, **WIDE_HEADS)
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        states = [model(torch.tensor([tokenizer.encode(text)]))[0][0] for text in LONG]
    expected = torch.stack([row.mean(0) for row in states])

    engine, encoder = Engine(spec_of(folder)), SentenceEncoder(spec_of(folder))
    means = engine.run(rows_of(LONG), {ENCODER}).results[ENCODER].embedding
    units = encoder.run(rows_of(LONG), {SENTENCE}).results[SENTENCE].embedding
    assert unpadded.can_run(engine.model.encoder)
    assert unpadded.can_run(encoder.model)
    np.testing.assert_allclose(means, expected, atol=1e-5)
    np.testing.assert_allclose(units, torch.nn.functional.normalize(expected), atol=1e-5)


def test_int8_gives_the_same_bits_as_with_padding(checkpoint, monkeypatch):
    spec = spec_of(checkpoint("bert", **WIDE_HEADS), precision="int8")
    without_padding = run(spec, ENCODER, LONG).embedding
    monkeypatch.setattr(unpadded, "can_run", lambda model: False)
    np.testing.assert_array_equal(without_padding, run(spec, ENCODER, LONG).embedding)


def test_bfloat16_is_near_to_float32(checkpoint):
    folder = checkpoint("bert", **WIDE_HEADS)
    narrow = run(spec_of(folder, precision="bfloat16"), ENCODER, LONG).embedding
    np.testing.assert_allclose(narrow, run(spec_of(folder), ENCODER, LONG).embedding, atol=0.05)
