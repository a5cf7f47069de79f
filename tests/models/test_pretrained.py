import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from raybatch.engine import language_model
from raybatch.engine.classifier import Classifier
from raybatch.errors import JobError
from raybatch.models.spec import EngineSpec, Weights
from raybatch.runners import runner_class
from raybatch.runners.class_dropout import CLASS_DROPOUT
from raybatch.runners.classes import CLASSES
from raybatch.runners.language import LANGUAGE
from raybatch.runners.sentence import SENTENCE
from tests.models.reference import rows_of
from tests.tiny import BOS, EOS, WINDOW
from tests.tiny_pretrained import save_classifier, save_language_model, save_sentence_encoder

TEXTS = ["the parcel is late", "a", "where is {text} %s?", "long " * 60, "my lid was lost"]
PAIRS = [None, "b", "it is here", "and longer " * 30, None]
CLASSIFYING = [CLASSES, CLASS_DROPOUT]


def spec(folder, **options):
    return EngineSpec(Weights(str(folder)), **options)


def load(name, spec, **options):
    runner = runner_class(name.model)(spec, **options)
    runner.load([name])
    return runner


def check(name, specs):
    runner_class(name.model).check(specs, [name])


def run(name, folder, texts=TEXTS, pairs=PAIRS, **options):
    return load(name, spec(folder, **options)).run(rows_of(texts, pairs), [name]).results[name]


def one_by_one(auto_class, folder, *, join=False):
    """The library's model on each row alone, cut by the library's tokenizer."""
    model, tokenizer = (auto.from_pretrained(folder) for auto in (auto_class, AutoTokenizer))
    for row in zip(TEXTS, PAIRS, strict=True):
        texts = [text for text in row if text]
        texts = [" ".join(texts)] if join else texts
        with torch.no_grad():
            yield model(**tokenizer(*texts, truncation=True, return_tensors="pt"))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_language_model(tmp_path_factory.mktemp("gpt2"))


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "distilbert", "electra", "gpt2", "bart", "deberta-v2", "fnet"]
)
def test_a_batch_is_classified_as_its_rows_are_alone(tmp_path, family):
    extra = {"relative_attention": True, "pos_att_type": ["c2p"], "pooler_hidden_size": 16}
    folder = save_classifier(tmp_path, family, **(extra if family == "deberta-v2" else {}))
    classifier = load(CLASSES, spec(folder))

    together = classifier.run(rows_of(TEXTS, PAIRS), CLASSIFYING).results

    outputs = one_by_one(AutoModelForSequenceClassification, folder)
    expected = torch.cat([output.logits for output in outputs]).log_softmax(-1)
    np.testing.assert_allclose(together[CLASSES].log_probability, expected, atol=1e-4)
    assert together[CLASSES].truncated.tolist() == [False, False, False, True, False]
    assert together[CLASSES].n_tokens.max() == WINDOW
    samples = together[CLASS_DROPOUT].log_probability
    for row in (1, 4):  # those that were padded
        alone = classifier.run(rows_of([TEXTS[row]], [PAIRS[row]]), [CLASS_DROPOUT]).results
        np.testing.assert_allclose(alone[CLASS_DROPOUT].log_probability[0], samples[row], atol=1e-4)
        assert len(set(samples[row, :, 0])) == 5


@pytest.mark.parametrize("rate", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_dropout_samples_spread_as_those_of_training_mode_do(tmp_path, rate):
    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, rate: 0.2}
    folder, texts = save_classifier(tmp_path, **rates), [f"item {n}" for n in range(100, 200)]
    model = AutoModelForSequenceClassification.from_pretrained(folder).train()
    batch = AutoTokenizer.from_pretrained(folder)(texts, return_tensors="pt")
    torch.manual_seed(0)
    with torch.no_grad():
        theirs = torch.stack([model(**batch).logits for _ in range(5)], dim=1).numpy()

    ours, reseeded = (
        run(CLASS_DROPOUT, folder, texts, [None] * 100, seed=seed).log_probability
        for seed in (0, 1)
    )

    def spread(logits):
        return np.diff(logits).std(axis=1).mean()

    assert spread(ours) == pytest.approx(spread(theirs), rel=0.2)
    assert not np.allclose(ours, reseeded)


@pytest.fixture(scope="module")
def narrow_reader(bert):
    return Classifier.inspect(spec(bert, max_input_tokens=12))[1]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 13), st.integers(1, 13))
def test_a_pair_is_cut_as_the_tokenizer_cuts_it(narrow_reader, first, second):
    text, pair = "x" * first, "y" * second

    (row,) = narrow_reader.read([text], [pair])

    expected = narrow_reader.tokenizer(text, pair, truncation=True, max_length=12)
    assert (row.ids, row.types) == (expected["input_ids"], expected["token_type_ids"])
    assert row.truncated == (first + second + 3 > 12)


def test_special_tokens_in_a_text_are_text(bert):
    (row,) = Classifier.inspect(spec(bert))[1].read(["a</s>b"], ["<s>"])

    assert (row.ids.count(BOS), row.ids.count(EOS), len(row.ids)) == (1, 2, 3 + 6 + 3)


def test_permuting_shuffles_each_text_within_its_own_place(bert):
    reader = Classifier.inspect(spec(bert))[1]
    texts, pairs = ["other", "0123456789"], [None, "ABCDEFGHIJ"]

    plain, shuffled, reseeded = (reader.read(texts, pairs, seed)[1].ids for seed in (None, 0, 1))

    assert plain != shuffled != reseeded
    assert shuffled == reader.read(texts[1:], pairs[1:], 0)[0].ids
    assert [shuffled[0], *sorted(shuffled[1:11]), shuffled[11], *sorted(shuffled[12:22])] == (
        plain[:22]
    )


@pytest.mark.parametrize("logits", [1 << 25, 5000])
@pytest.mark.parametrize(
    ("family", "config"), [("gpt2", {}), ("gemma2", {"final_logit_softcapping": 1.0})]
)
def test_log_probability_equals_the_librarys_loss(tmp_path, monkeypatch, family, config, logits):
    monkeypatch.setitem(language_model.LOGITS, "cpu", logits)
    folder = save_language_model(tmp_path, family, **config)
    model, tokenizer = (a.from_pretrained(folder) for a in (AutoModelForCausalLM, AutoTokenizer))
    ours, widest = load(LANGUAGE, spec(folder)), []
    head = ours.model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, output: widest.append(output.numel()))

    result = ours.run(rows_of(TEXTS, PAIRS), [LANGUAGE]).results[LANGUAGE]

    assert max(widest) <= logits
    for row, texts in enumerate(zip(TEXTS, PAIRS, strict=True)):
        own = tokenizer.encode(" ".join(filter(None, texts)), add_special_tokens=False)
        ids = torch.tensor([[BOS, *own][:WINDOW]])
        assert result.length[row] == ids.shape[1] - 1
        loss = model(ids, labels=ids).loss.item()
        assert -result.log_probability[row] / result.length[row] == pytest.approx(loss, rel=1e-4)


def pool_with(folder, pooling, *others):
    kinds = ["Transformer", "Pooling", *others]
    modules = [{"path": f"{n}_{k}", "type": f"models.{k}"} for n, k in enumerate(kinds)]
    Path(folder, "modules.json").write_text(json.dumps(modules))
    if pooling:
        Path(folder, "1_Pooling").mkdir()
        Path(folder, "1_Pooling", "config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        (None, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda s: s[0]),
        ({"pooling_mode_weightedmean_tokens": True}, lambda s: torch.arange(1.0, len(s) + 1) @ s),
        (
            {"pooling_mode": ["max", "lasttoken", "mean_sqrt_len_tokens"]},
            lambda s: torch.cat([s.amax(0), s[-1], s.sum(0) / len(s) ** 0.5]),
        ),
    ],
)
def test_a_sentence_is_pooled_as_its_checkpoint_says(tmp_path, pooling, pool):
    folder = save_sentence_encoder(tmp_path)
    if pooling:
        pool_with(folder, pooling, "Normalize")

    embedding = run(SENTENCE, folder).embedding

    pooled = [pool(out.last_hidden_state[0]) for out in one_by_one(AutoModel, folder, join=True)]
    np.testing.assert_allclose(embedding, [v / v.norm() for v in pooled], atol=1e-4)


def test_a_sentence_encoders_own_length_and_case_are_followed(tmp_path):
    folder = save_sentence_encoder(tmp_path)
    settings = {"max_seq_length": 10, "do_lower_case": True}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(settings))

    result = run(SENTENCE, folder, ["ABCDEFGXYZ", "abcdefgx"], [None, None])

    assert result.truncated.tolist() == [True, False]
    np.testing.assert_allclose(*result.embedding, atol=1e-6)


@pytest.mark.parametrize(
    ("pooling", "others", "message"),
    [(None, [], "no 1_Pooling/config.json"), ({"pooling_mode": "cls"}, ["CNN"], "CNN module")],
)
def test_a_sentence_encoder_that_cannot_be_followed_is_refused(tmp_path, pooling, others, message):
    pool_with(save_sentence_encoder(tmp_path), pooling, *others)
    with pytest.raises(JobError, match=message):
        check(SENTENCE, [spec(tmp_path)])


def test_a_row_that_fails_is_marked_and_the_others_are_scored(tmp_path):
    folder = save_classifier(tmp_path, vocab_size=130)  # it lacks "~" and the merged tokens
    finished = []
    classifier = load(CLASSES, spec(folder), on_progress=finished.append)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    classifier.model.get_input_embeddings().weight[tokenizer.get_vocab()["!"]] = torch.nan

    def fill_memory(module, arguments):
        if arguments[0].numel() > 40:
            raise torch.OutOfMemoryError

    classifier.model.get_input_embeddings().register_forward_pre_hook(fill_memory)
    texts = ["a" * 20, "~", "b!", "c" * 50, "d" * 30, "e"]

    outcome = classifier.run(rows_of(texts, [None] * 6), CLASSIFYING)

    assert list(outcome.errors) == [1, 2, 3]
    for row, cause in {1: "does not have", 2: "non-finite", 3: "out of memory"}.items():
        assert cause in outcome.errors[row]
    assert outcome.results[CLASS_DROPOUT].n_tokens.tolist() == [22, 32, 3]
    assert sum(finished) == 6


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        (CLASSES, {"labels": ["yes", "no"]}, r"different labels: .* \['yes', 'no'\]"),
        (CLASSES, {"labels": ["score"]}, "made for regression"),
        (CLASSES, {"problem_type": "multi_label_classification"}, "made for multi_label"),
        (
            CLASS_DROPOUT,
            {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
            "dropout rate of 0",
        ),
    ],
)
def test_an_unfit_classifier_is_refused(bert, tmp_path, name, config, message):
    with pytest.raises(JobError, match=message):
        check(name, [spec(bert), spec(save_classifier(tmp_path, **config))])


def test_a_model_of_another_kind_is_refused(bert, gpt2, tiny_members):
    for name, folder, message in [
        (CLASSES, gpt2, "GPT2LMHeadModel, not a text classifier"),
        (LANGUAGE, bert, "not a causal language model"),
        (SENTENCE, tiny_members[0], "not a sentence encoder"),
    ]:
        with pytest.raises(JobError, match=message):
            check(name, [spec(folder)])


@pytest.mark.parametrize(
    ("window", "message"), [(WINDOW + 1, f"at most {WINDOW} tokens"), (4, "no room")]
)
def test_a_window_that_roberta_cannot_have_is_refused(tmp_path, window, message):
    folder = save_classifier(tmp_path, "roberta")
    with pytest.raises(JobError, match=message):
        check(CLASSES, [spec(folder, max_input_tokens=window)])


def test_missing_weights_are_refused_by_name(tmp_path):
    save_classifier(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["classifier.weight"]
    save_file(weights, tmp_path / "model.safetensors")

    with pytest.raises(JobError, match=r"classifier\.weight"):
        load(CLASSES, spec(tmp_path))
