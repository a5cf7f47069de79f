"""The compiled loops against float64 arithmetic, and the engine without them."""

import ctypes

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raybatch.engine.engine import Engine
from raybatch.models import compiler, kernels, products
from tests.models.reference import BEAMS, PASSES, TEXTS, assert_same, rows_of, spec_of
from tests.models.targets import compiled_for

pytestmark = pytest.mark.skipif(not kernels.available(), reason="needs a C compiler")
quick = settings(derandomize=True, deadline=None, max_examples=25)
dtypes, seeds = st.sampled_from([torch.float32, torch.bfloat16]), st.integers(0, 999)


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def assert_close(ours, exact, tolerance=1e-5):
    torch.testing.assert_close(ours.double(), exact, rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="class", params=["native", "AVX2", "128 bits"])
def each_target(request):
    with compiled_for(request.param):
        yield


type_pairs = st.sampled_from(kernels._ATTENTION_DTYPES)
widths = st.sampled_from([6, 16, 48, 64])


@quick
@given(type_pairs, st.integers(1, 80), st.integers(1, 70), widths, st.booleans(), seeds)
def test_attention_weighs_the_values_that_the_mask_shows(
    each_target, types, queries, places, width, is_step, seed
):
    (dtype, cached), slots = types, 1 + is_step * (seed % 4)
    query, keys = normal(seed, 2, queries, 3, width).to(dtype).transpose(1, 2), places * slots
    key, value = normal(seed + 1, 2, 2, 3, keys + 5, width).to(cached)[..., :keys, :]
    mask = normal(seed + 2, 2, 1, queries if seed % 3 else 1, keys).to(dtype)
    mask[..., 1:][mask[..., 1:] < 0] = -torch.inf
    bias = normal(seed + 3, 1, 3, queries, places).to(dtype) if seed % 5 else None
    scores = 0.4 * query.double() @ key.double().mT + mask
    scores += 0 if bias is None else bias.repeat_interleave(slots, -1)
    output = kernels.attend(query, key, value, mask, bias, 0.4, is_step=is_step)
    tolerance = 1e-5 if dtype == torch.float32 else 2**-8
    assert_close(output, scores.softmax(-1) @ value.double(), tolerance)


@quick
@given(st.integers(1, 70), st.integers(1, 70), st.booleans(), seeds)
def test_padding_changes_no_bit_of_attention(each_target, length, padding, is_step, seed):
    padded, mask = (
        normal(seed, 3, 2, 2, length + padding, 32),
        torch.zeros(2, 1, 1, length + padding),
    )
    mask[0, ..., length:] = -torch.inf
    together = kernels.attend(*padded, mask, None, 0.2, is_step=is_step)
    alone = kernels.attend(
        *padded[:, :1, :, :length], torch.zeros(length), None, 0.2, is_step=is_step
    )
    assert torch.equal(alone, together[:1, :, :length])


@pytest.mark.parametrize("wrong", [torch.ones(2, 9).double(), torch.ones(2, 9, device="meta")])
def test_a_tensor_of_another_type_or_device_never_reaches_the_c(wrong):
    with pytest.raises(ctypes.ArgumentError, match=r"pointer to torch\.float32 on the CPU"):
        kernels.quantise(wrong, torch.ones(9), torch.ones(9))


@quick
@given(dtypes, st.integers(8, 3000), st.sampled_from([0.1, 3, 60]), seeds)
def test_the_likeliest_tokens_and_the_entropy_are_the_softmaxs(dtype, size, spread, seed):
    logits = (normal(seed, 3, size + 1) * spread - 100).to(dtype)[:, 1:]
    exact = logits.double().log_softmax(-1)
    log_p, token, entropy = kernels.likeliest(logits, 8)
    assert_close(log_p, exact.topk(8).values)
    assert_close(log_p, exact.gather(1, token))
    assert_close(entropy, torch.special.entr(exact.exp()).sum(-1))


@quick
@given(dtypes, st.integers(2, 1500), st.integers(2, 5), seeds)
def test_a_mixture_has_the_entropies_of_its_definition(dtype, size, members, seed):
    logits = (normal(seed, 3, members, size) * 4).to(dtype)
    weights = normal(seed + 1, 3, 2, members).softmax(-1)
    normalisers, log_mean, entropies = kernels.mix(logits.unbind(1), weights)
    log_p, weights = logits.double().log_softmax(-1), weights.double()
    mean = weights @ log_p.exp()
    assert_close(normalisers, logits.double().logsumexp(-1))
    assert_close(log_mean, mean[:, 0].log())
    assert_close(entropies[:, 0], torch.special.entr(mean).sum(-1))
    assert_close(entropies[:, 1], (weights @ torch.special.entr(log_p.exp())).sum(-1))
    assert_close(entropies[:, 2], -(mean * (weights @ log_p)).sum(-1))


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_spoils_its_own_rows_entropy(fault):
    logits = normal(0, 2, 700)
    logits[1, 600] = fault
    assert kernels.likeliest(logits, 4)[2].isfinite().tolist() == [True, False]
    entropies = kernels.mix([logits, normal(1, 2, 700)], torch.full((2, 2, 2), 0.5))[2]
    assert entropies.isfinite().flatten(1).all(1).tolist() == [True, False]


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_a_missing_or_failing_compiler_is_reported(monkeypatch, command):
    monkeypatch.setenv("CC", command)
    with compiled_for("native"):
        assert not kernels.available()
        assert command in kernels.compiler_fault()


def test_kernels_that_are_turned_off_are_not_missed(monkeypatch):
    monkeypatch.setenv("RAYBATCH_KERNELS", "0")
    monkeypatch.delattr(compiler, "library")
    with compiled_for("native"):
        assert not kernels.available() and not products.available()
        assert kernels.compiler_fault() is None


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_nothing_is_compiled_once_the_model_is_loaded(checkpoint, monkeypatch, precision):
    engine = Engine(
        spec_of(checkpoint("t5"), BEAMS, dropout_members=2, samples=1, precision=precision)
    )
    with compiled_for("native"):
        engine.load(PASSES)
        monkeypatch.delattr(compiler, "library")
        assert not engine.run(rows_of(TEXTS[:2]), PASSES).errors


@pytest.mark.parametrize(("family", "bans"), [("t5", {}), ("llama", {"no_repeat_ngram_size": 2})])
def test_without_a_compiler_results_are_the_same(checkpoint, monkeypatch, family, bans):
    folder = checkpoint(family, attention_dropout=0.1) if bans else checkpoint(family)
    engine = Engine(spec_of(folder, BEAMS | bans, dropout_members=2, samples=2))
    compiled = engine.run(rows_of(TEXTS), PASSES).results
    monkeypatch.setattr(kernels, "available", lambda: False)
    monkeypatch.delattr(kernels, "_functions")
    monkeypatch.delattr(kernels, "_attention")
    for name, result in engine.run(rows_of(TEXTS), PASSES).results.items():
        assert_same(result, compiled[name])


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_a_callers_default_type_and_device_change_nothing(default):
    logits, weights = normal(0, 3, 64), torch.full((3, 2, 2), 0.5)

    def results():
        tops, mixed = kernels.likeliest(logits, 4), kernels.mix([logits, -logits], weights)
        return *tops, *mixed, *kernels.quantise(logits, logits[0], logits[1])

    expected = results()
    torch.set_default_dtype(default)
    try:
        with torch.device("meta"):
            found = results()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, expected)


def test_attention_takes_values_of_another_type():
    query, key, value = normal(0, 3, 1, 2, 5, 64)
    value, mask = value.bfloat16(), torch.zeros(5)
    exact = (query.double() @ key.double().mT).softmax(-1) @ value.double()
    assert_close(kernels.attend(query, key, value, mask, None, 1, is_step=True), exact)


def test_a_damaged_or_unwritable_cache_only_costs_a_compilation(monkeypatch, tmp_path):
    source = tmp_path / "quick.c"
    source.write_text("int answer(void) { return 42; }")
    library = compiler.library
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    library(source)
    [whole] = (tmp_path / "first").rglob("*.so")
    cut = tmp_path / "second" / whole.relative_to(tmp_path / "first")
    cut.parent.mkdir(parents=True)
    cut.write_bytes(whole.read_bytes()[:1000])
    for cache in (tmp_path / "second", source):  # no folder can be made in a file
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
        assert library(source).answer() == 42
