"""A decoder-only model reads what a batch's rows start with only once."""

import numpy as np
import pytest

from raybatch.decoding.decoder_only import DecoderOnly
from raybatch.engine.engine import Engine
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from tests.models.reference import (
    FEW,
    SHORT,
    assert_beam,
    assert_same,
    ids_of,
    input_states,
    rows_of,
    spec_of,
)

PREFIX = "0123456789" * 2 + ":"
TEXTS = [PREFIX + text for text in ("hello there", "A longer one, by far.", "x", "")]


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text"])
def test_rows_with_one_start_get_generates_results(checkpoint, family):
    folder = checkpoint(family)
    beam = Engine(spec_of(folder, SHORT)).run(rows_of(TEXTS), {DECODER}).results[DECODER]
    assert_beam(beam, folder, SHORT, TEXTS)


def test_the_start_is_read_once_for_all_batches_and_still_pooled(checkpoint, monkeypatch):
    folder, fed, run = checkpoint("llama"), [], DecoderOnly.run

    def counted(network, ids, *arguments, **options):
        fed.append(tuple(ids.shape))
        return run(network, ids, *arguments, **options)

    monkeypatch.setattr(DecoderOnly, "run", counted)
    engine = Engine(spec_of(folder, pool_layers="all"))
    for texts in (TEXTS[:2], TEXTS[1:3]):
        embedding = engine.run(rows_of(texts), {ENCODER}).results[ENCODER].embedding
        expected = [input_states(folder, text).mean((0, 1)) for text in texts]
        np.testing.assert_allclose(embedding, expected, atol=1e-4)
    shared = len(ids_of(folder, PREFIX))
    rest = 2, len(ids_of(folder, TEXTS[1])) - shared
    assert fed == [(1, shared), rest, rest]


def test_logged_answers_score_as_they_do_alone(checkpoint):
    engine, rows = Engine(spec_of(checkpoint("llama"))), rows_of(TEXTS, output=[*FEW, "yes"])
    together = engine.run(rows, {DECODER}).results[DECODER]
    for row in range(len(rows)):
        assert_same(engine.run(rows.slice(row, 1), {DECODER}).results[DECODER], together, [row])
