import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.t5.modeling_t5 import T5Config, T5DenseActDense
from transformers.pytorch_utils import Conv1D

from raybatch.cluster.worker import kernels_on
from raybatch.models import kernels, linear, products
from tests.models.targets import compiled_for

pytestmark = pytest.mark.skipif(not products.available(), reason="needs AVX2 and a C compiler")

seeded = settings(max_examples=30, derandomize=True, deadline=None)
shapes = st.tuples(st.integers(0, 21), st.integers(1, 70), st.integers(1, 150))


@pytest.fixture(scope="class", params=["native", "AVX-512 without VNNI", "AVX-VNNI", "AVX2"])
def each_target(request):
    with compiled_for(request.param):
        yield


@seeded
@given(shapes, st.booleans())
def test_a_product_of_levels_is_exact(each_target, shape, is_extreme):
    """Integers from 0 to 254 are their own levels, at a width that no Hadamard matrix mixes."""
    torch.manual_seed(0)
    rows, width, outputs = shape
    width += width % 16 == 0
    states, matrix = torch.randint(255, (rows, width)), torch.randint(-127, 128, (outputs, width))
    if is_extreme:  # where the instruction for bytes overflows
        states, matrix = states.clamp(min=240), 127 * matrix.sign()
    states[:, 0] = 254
    by_output = torch.stack([torch.zeros(outputs), torch.rand(outputs), torch.zeros(outputs)])
    weight, by_input = (
        products.panels(matrix.to(torch.int8)),
        (torch.ones(width), torch.zeros(width)),
    )
    layer = products.PanelLinear(weight, width, by_output, *by_input, dtype=torch.float32)
    assert torch.equal(layer(states.float()), states @ matrix.T * by_output[1])


@seeded
@given(shapes)
def test_a_product_of_floats_is_right_and_the_same_for_a_row_alone(each_target, shape):
    torch.manual_seed(0)
    rows, width, outputs = shape
    states, exact = torch.randn(width, rows).T, torch.nn.Linear(width, outputs)
    layer = linear.panel_layer(exact)
    product = layer(states)
    torch.testing.assert_close(product, exact.double()(states.double()).float())
    for row in range(rows):
        assert torch.equal(layer(states[row]), product[row])


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_new"])
def test_a_layer_takes_over_only_an_activation_that_it_has(name):
    network = T5DenseActDense(T5Config(d_model=70, d_ff=70, feed_forward_proj=name)).eval()
    for layer in (network.wi, network.wo):
        torch.nn.init.eye_(layer.weight)
    states = torch.linspace(-15, 15, 7000).view(-1, 70)
    exact = network.act(states.double()).float()
    linear.speed_up(network, torch.device("cpu"), torch.float32)
    torch.testing.assert_close(network(states), exact, rtol=1e-6, atol=5e-7)
    assert isinstance(network.act, torch.nn.Identity) == (name != "gelu_new")
    assert network.wi(states * torch.nan).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["with a bias", "without", "GPT-2's"])
def test_a_layer_gives_the_exact_product_rounded(kind, dtype):
    torch.manual_seed(0)
    layer = Conv1D(40, 96) if kind == "GPT-2's" else torch.nn.Linear(96, 40, kind != "without")
    states = torch.randn(2, 9, 96, dtype=dtype)
    product = linear.panel_layer(layer.to(dtype).requires_grad_(False))(states)
    torch.testing.assert_close(product, layer.double()(states.double()).to(dtype))


@pytest.mark.parametrize("states", [torch.ones(2, 7), torch.ones(2, 8, device="meta")])
def test_states_of_another_width_or_device_are_refused(states):
    with pytest.raises(ValueError, match="width 8"):
        linear.panel_layer(torch.nn.Linear(8, 4))(states)


def test_a_compiler_that_does_not_target_avx2_is_passed_over_and_reported(monkeypatch):
    monkeypatch.setattr(kernels, "_load_all", lambda: None)  # it could compile the other kernels
    with compiled_for("128 bits"):
        assert not products.available()
        assert "does not target AVX2" in kernels_on("cpu")["compiler_fault"]
