from unittest import mock

import numpy as np
import pytest
import torch

from raybatch.engine.sentence_encoder import SentenceEncoder
from raybatch.runners.likeness import LIKENESS
from raybatch.runners.sentence import SENTENCE
from tests.models import reference
from tests.models.reference import TEXTS, rows_of, spec_of
from tests.tiny_pretrained import save_sentence_encoder

OUTPUTS = ["hello there", "A fox.", "yes " * 30, None, "", "no", "0" * 500]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_sentence_encoder(tmp_path_factory.mktemp("encoder"))


def states(folder, text):
    model, tokenizer = reference.plain(folder)
    return model(**tokenizer(text, truncation=True, return_tensors="pt")).last_hidden_state[0]


def test_likeness_is_the_cosine_and_bertscore_of_each_pair_alone(folder):
    runner = SentenceEncoder(spec_of(folder))
    found = runner.run(rows_of(TEXTS, output=OUTPUTS), {LIKENESS}).results[LIKENESS]
    for row, (text, output) in enumerate(zip(TEXTS, OUTPUTS, strict=True)):
        expected = [0, 0, 0]
        if output:
            ours, theirs = states(folder, text), states(folder, output)
            pairs = torch.cosine_similarity(theirs[1:-1, None], ours[None, 1:-1], dim=-1)
            whole = torch.cosine_similarity(ours.mean(0), theirs.mean(0), dim=0)
            expected = [whole, pairs.amax(1).mean(), pairs.amax(0).mean()]
        values = [found.cosine[row], found.precision[row], found.recall[row]]
        np.testing.assert_allclose(values, expected, atol=1e-5)
    assert found.truncated.tolist() == [False] * 6 + [True]


def test_a_text_is_encoded_once_for_both_passes(folder):
    runner = SentenceEncoder(spec_of(folder))
    alone = runner.run(rows_of(TEXTS), {SENTENCE}).results[SENTENCE]
    with mock.patch.object(runner, "embed", wraps=runner.embed) as embed:
        both = runner.run(rows_of(TEXTS, output=OUTPUTS), {SENTENCE, LIKENESS}).results
    assert sum(len(call.args[0]) for call in embed.call_args_list) == len(TEXTS) + 5
    reference.assert_same(both[SENTENCE], alone)
