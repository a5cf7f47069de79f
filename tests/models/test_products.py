import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.pytorch_utils import Conv1D

from raybatch.models import compiler, products
from raybatch.models.linear import PanelLinear

pytestmark = pytest.mark.skipif(not products.available(), reason="needs AVX2 and a C compiler")

seeded = settings(max_examples=60, derandomize=True, deadline=None)
shapes = st.tuples(st.integers(0, 21), st.integers(1, 70), st.integers(1, 50))


@seeded
@given(shapes, st.booleans())
def test_a_product_of_levels_is_exact(shape, is_extreme):
    torch.manual_seed(0)
    rows, width, outputs = shape
    levels, matrix = torch.randint(256, (rows, width)), torch.randint(-127, 128, (outputs, width))
    if is_extreme:  # where the instruction for bytes overflows
        levels, matrix = levels | 240, 127 * matrix.sign()
    weight, scale = products.panels(matrix.to(torch.int8)), torch.rand(outputs)
    found = products.of_levels(levels.to(torch.uint8), weight, scale)
    assert torch.equal(found, levels @ matrix.T * scale)


@seeded
@given(shapes)
def test_a_product_of_floats_is_right_and_the_same_for_a_row_alone(shape):
    torch.manual_seed(0)
    rows, width, outputs = shape
    states, matrix = torch.randn(width, rows).T, torch.randn(outputs, width)
    weight, bias = products.panels(matrix), torch.randn(outputs)
    found = products.of_floats(states, weight, bias)
    torch.testing.assert_close(found, (states.double() @ matrix.double().T + bias).float())
    for row in range(rows):
        assert torch.equal(products.of_floats(states[row : row + 1], weight, bias)[0], found[row])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["with a bias", "without", "GPT-2's"])
def test_a_layer_gives_the_exact_product_rounded(kind, dtype):
    torch.manual_seed(0)
    layer = Conv1D(40, 96) if kind == "GPT-2's" else torch.nn.Linear(96, 40, kind != "without")
    states = torch.randn(2, 9, 96, dtype=dtype)
    found = PanelLinear(layer.to(dtype).requires_grad_(False))(states)
    torch.testing.assert_close(found, layer.double()(states.double()).to(dtype))


@pytest.mark.parametrize("states", [torch.ones(2, 7), torch.ones(2, 8, device="meta")])
def test_states_of_another_width_or_device_are_refused(states):
    with pytest.raises(ValueError, match="width 8"):
        PanelLinear(torch.nn.Linear(8, 4))(states)


def test_a_compiler_that_does_not_target_avx2_is_passed_over(monkeypatch):
    monkeypatch.setattr(compiler, "_FLAGS", compiler._FLAGS + " -mno-avx2")
    monkeypatch.setattr(compiler, "library", compiler.library.__wrapped__)
    monkeypatch.setattr(products, "_compiles", products._compiles.__wrapped__)
    assert not products.available()
