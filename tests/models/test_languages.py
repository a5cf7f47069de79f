"""Tiny models with the real tokenizer classes, which place the language codes."""

import functools
import json
import string

import pytest
import sentencepiece
import transformers
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as M2M_CODES
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART_CODES

from raybatch.engine.engine import Engine
from raybatch.engine.model_info import ModelInfo
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from tests.models import reference
from tests.models.reference import BEAMS, TEXTS, check, rows_of, run, spec_of
from tests.models.refusals import refused
from tests.tiny import save_tiny

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
PIECES = [*SPECIAL, "▁", *string.ascii_letters, *string.digits, *string.punctuation]
IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "forced_eos_token_id": 2}
FAMILY = {"mbart50": "mbart", "nllb": "m2m_100"}
GENERATION = BEAMS | {"suppress_tokens": [1]}
SIZE = 320  # room for NLLB's codes


def tokenizer_of(name, folder):
    if name.startswith("mbart"):
        kind = transformers.MBartTokenizer if name == "mbart" else transformers.MBart50Tokenizer
        return kind(vocab=[(piece, -1.0) for piece in [*PIECES, *MBART_CODES, "<mask>"]])
    codes = [">>deu<<", ">>fra<<", *(f">>x{number}<<" for number in range(len(PIECES) + 2, SIZE))]
    pieces = [*PIECES, *codes] if name == "marian" else PIECES
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    if name == "nllb":
        return transformers.NllbTokenizer(vocab=vocabulary, merges=[])
    words, model = folder / "words.json", folder / "pieces.model"
    words.write_text(json.dumps(vocabulary))
    with model.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXTS), model_writer=file, model_type="char", minloglevel=2
        )
    if name == "marian":
        return transformers.MarianTokenizer(str(model), str(model), str(words))
    codes = [f"__{code}__" for code in M2M_CODES["m2m100"]]
    return transformers.M2M100Tokenizer(str(words), str(model), additional_special_tokens=codes)


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        family = FAMILY.get(name, name)
        save_tiny(folder, family, vocab_size=SIZE, decoder_start_token_id=2, **IDS)
        for file in folder.glob("tokenizer*"):
            file.unlink()
        tokenizer_of(name, tmp_path_factory.mktemp("parts")).save_pretrained(folder)
        return str(folder)

    return save


@pytest.mark.parametrize(
    ("name", "source", "target", "tokens", "setting"),
    [
        ("mbart", "fr_XX", "de_DE", "▁ x </s> fr_XX", {"decoder_start_token_id": "de_DE"}),
        ("mbart50", "fr_XX", "de_DE", "fr_XX ▁ x </s>", {"forced_bos_token_id": "de_DE"}),
        ("m2m_100", "fr", "de", "__fr__ ▁ x </s>", {"forced_bos_token_id": "__de__"}),
        ("nllb", "fra_Latn", "deu_Latn", "fra_Latn ▁ x </s>", {"forced_bos_token_id": "deu_Latn"}),
        ("marian", None, "deu", ">>deu<< ▁ x </s>", {}),
    ],
)
def test_the_languages_are_those_asked_for(translator, name, source, target, tokens, setting):
    folder = translator(name)
    spec = spec_of(folder, GENERATION, source_language=source, target_language=target)
    id_of = reference.plain(folder)[1].convert_tokens_to_ids
    ids = id_of(tokens.split())
    generation = GENERATION | {key: id_of(code) for key, code in setting.items()}

    beam = run(spec, DECODER, ["x"])
    reference.assert_beam(beam, folder, generation, [ids])  # which counts no forced token
    assert target not in beam.output[0]
    prompt = ModelInfo(spec).prompt
    assert prompt.fill(["x"])[0].ids == ids
    # A row that is cut and permuted, and spells another code, keeps its own.
    (row,) = prompt.fill([">>fra<< de_DE __de__ deu_Latn " * 50], permute_seed=0)
    codes = [token for token in row.ids if token >= len(PIECES)]
    assert (row.truncated, codes) == (True, [token for token in ids if token >= len(PIECES)])

    # A logged answer follows the target's code, which does not count.
    logged = Engine(spec).run(rows_of(["x"], output=["no"]), {DECODER}).results[DECODER]
    given = [generation.get("decoder_start_token_id", 2), generation.get("forced_bos_token_id")]
    answer = id_of(["▁", "n", "o", "</s>"])
    log_p = reference.log_probabilities(folder, ids, [*filter(None, given), *answer])[-4:]
    assert logged.length[0, 0] == 4
    expected = float(log_p[range(4), answer].sum())
    assert logged.log_probability[0, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "key", "code", "nearest"),
    [
        ("mbart50", "source_language", "de", "de_DE"),
        ("mbart", "target_language", "fr_FR", "fr_XX"),
        ("m2m_100", "target_language", "de_DE", "de"),
        ("nllb", "target_language", "de", "deu_Latn"),
        ("marian", "target_language", "fr", "fra"),
    ],
)
def test_an_unknown_code_is_refused_with_the_nearest(translator, name, key, code, nearest):
    with refused(f"`{code}`", key, f"`{nearest}`"):
        check(spec_of(translator(name), **{key: code}), {ENCODER})


@pytest.mark.parametrize("key", ["source_language", "target_language"])
def test_a_model_without_codes_takes_no_language(checkpoint, key):
    with refused(checkpoint(), "no codes", key):
        check(spec_of(checkpoint(), **{key: "de"}), {ENCODER})


def test_two_target_languages_are_refused(translator):
    spec = spec_of(translator("m2m_100"), {"forced_bos_token_id": 5}, target_language="de")
    with refused("target_language", "forced_bos_token_id"):
        check(spec, {DECODER})
