import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from raybatch.decoding import search
from raybatch.engine import batch, batched
from raybatch.engine.engine import Engine
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE
from tests.models.reference import BEAMS, PASSES, TEXTS, assert_same, rows_of, run, spec_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PENALISED = BEAMS | {"no_repeat_ngram_size": 2, "min_length": 3, "suppress_tokens": [40]}


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2"])
@pytest.mark.parametrize("one_pass", PASSES)
def test_a_gpu_gives_the_cpus_results(checkpoint, family, one_pass):
    spec = spec_of(checkpoint(family, 2), PENALISED, dropout_members=2, samples=2)
    assert_same(run(spec, one_pass, device="cuda"), run(spec, one_pass), tolerance=1e-3)


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2"])
def test_bfloat16_on_a_gpu_is_close_to_float32(checkpoint, family):
    spec = spec_of(checkpoint(family), dropout_members=2, samples=2, precision="bfloat16")
    outcome = Engine(spec, "cuda").run(rows_of(TEXTS), set(PASSES))
    assert outcome.errors == {}
    expected = run(spec_of(checkpoint(family)), ENCODER).embedding
    np.testing.assert_allclose(outcome.results[ENCODER].embedding, expected, atol=0.1)


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2"])
def test_int8_on_a_gpu_is_close_to_the_cpus(checkpoint, family):
    spec = spec_of(checkpoint(family), precision="int8")
    assert len(run(spec, DECODER, device="cuda").output) == len(TEXTS)
    expected = run(spec, ENCODER).embedding
    np.testing.assert_allclose(run(spec, ENCODER, device="cuda").embedding, expected, atol=0.1)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_shared_heads_and_sliding_windows_on_a_gpu_give_the_cpus_results(checkpoint, family):
    spec = spec_of(checkpoint(family), PENALISED)
    assert_same(run(spec, DECODER, device="cuda"), run(spec, DECODER), tolerance=1e-3)


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2"])
@pytest.mark.parametrize("one_pass", [DECODER, ENSEMBLE])
def test_the_token_loop_never_drains_the_gpu(checkpoint, monkeypatch, family, one_pass):
    def strict(source, starts, settings, beat):
        try:  # from the end of the first step
            return search.beam_search(
                source, starts, settings, lambda: torch.cuda.set_sync_debug_mode("error")
            )
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(batch, "beam_search", strict)
    unforced = PENALISED | {"forced_eos_token_id": None}  # forcing waits, at the last step alone
    spec = spec_of(checkpoint(family), unforced, dropout_members=2)
    assert_same(run(spec, one_pass, device="cuda"), run(spec, one_pass), tolerance=1e-3)


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2"])
def test_attention_on_a_gpu_needs_only_fused_kernels(checkpoint, monkeypatch, family):
    fused = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
    monkeypatch.setattr(batched, "attention_kernels", lambda: sdpa_kernel(fused))
    spec = spec_of(checkpoint(family), precision="bfloat16")
    assert len(run(spec, DECODER, device="cuda").output) == len(TEXTS)
