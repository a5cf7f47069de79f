"""The GPU's way through the token loop, as far as a CPU can check it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raybatch.decoding import active_rows, batching, reduction, search
from raybatch.engine import batch
from raybatch.engine.engine import Engine
from raybatch.runners.decoder import DECODER
from raybatch.runners.ensemble import ENSEMBLE
from tests.models.reference import (
    BEAMS,
    SHORT,
    TEXTS,
    assert_beam,
    assert_same,
    rows_of,
    run,
    spec_of,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2"])
@pytest.mark.parametrize("changes", [{}, {"early_stopping": True}, {"num_beams": 1}])
def test_acting_a_step_late_gives_generates_results(checkpoint, monkeypatch, family, changes):
    monkeypatch.setattr(active_rows, "QUEUED", {"cpu"})
    folder, generation = checkpoint(family), BEAMS | changes
    assert_beam(run(spec_of(folder, generation), DECODER), folder, generation)


def test_acting_a_step_late_changes_no_ensembles_results(checkpoint, monkeypatch):
    spec = spec_of(checkpoint(), dropout_members=2)
    expected = run(spec, ENSEMBLE)
    monkeypatch.setattr(active_rows, "QUEUED", {"cpu"})
    assert_same(run(spec, ENSEMBLE), expected)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=9), st.booleans())
def test_an_input_leaves_at_its_last_step_or_if_queued_one_later(last_steps, queued):
    present, left = torch.arange(len(last_steps)), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(active_rows, "QUEUED", {"cpu"} if queued else set())
        places = active_rows.ActiveRows(len(present), present.device)
        for step in range(max(last_steps) + 1 + queued):
            left |= dict.fromkeys(present.tolist(), step)
            if (kept := places.update(torch.tensor(last_steps)[present] > step)) is not None:
                moved = present.clone()
                moved[kept.gaps] = moved[kept.movers]
                present = present[kept.order]
                assert moved[: len(kept)].tolist() == present.tolist()
    assert len(present) == 0
    assert left == {row: step + queued for row, step in enumerate(last_steps)}


class Searched(Exception):
    """The search is over. Its results cannot be read."""


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2", "llama"])
@pytest.mark.parametrize("one_pass", [DECODER, ENSEMBLE])
def test_only_the_active_rows_read_the_device(checkpoint, monkeypatch, family, one_pass):
    """A tensor on torch's meta device has no values, so any look at one raises."""

    def second_input_leaves(self, going_on):
        if len(going_on) == 3:
            return active_rows.Kept(*map(self._send, ([0, 2], [1], [2])))
        return None

    def search_and_stop(*arguments):
        raise Searched(search.beam_search(*arguments).tokens.device.type)

    for table in (batching.ENCODER_TOKENS, batching._SEQUENCES, reduction._CHUNK_VALUES):
        monkeypatch.setitem(table, "meta", table["cuda"])
    monkeypatch.setattr(torch, "get_device_module", lambda device: torch.cpu)
    monkeypatch.setattr(active_rows.ActiveRows, "update", second_input_leaves)
    monkeypatch.setattr(batch, "beam_search", search_and_stop)
    # Not those penalties that check their token ids on the device, once, before the loop.
    bans = {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "forced_eos_token_id": None}
    bans |= {"min_length": 0}
    folder = checkpoint(family, attention_dropout=0.1) if family == "llama" else checkpoint(family)
    engine = Engine(spec_of(folder, SHORT | bans, dropout_members=2), "meta")
    with pytest.raises(Searched, match="meta"):
        engine.run(rows_of(TEXTS[:3]), {one_pass})
