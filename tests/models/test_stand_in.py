"""The stand-in for a GPU refuses what CUDA refuses, and counts what CUDA would wait for."""

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from raybatch.models import compiler
from tests.stand_in import NAME, stand_in


def numbers():
    return torch.arange(6.0, device=NAME).view(2, 3)


def test_it_computes_as_the_cpu_does_and_views_share_memory(gpu):
    values = numbers()
    values.T[1:].mul_(10)
    assert (values @ values.T).tolist() == [[500, 1400], [1400, 4109]]
    assert values.device == gpu.device


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x + torch.ones(3), "same device"),
        (lambda x: torch.cat([x, torch.ones(2, 3)]), "same device"),
        (lambda x: torch.tensor(1.0).add_(x.sum()), "same device"),
        (lambda x: x.index_select(0, torch.tensor([0])), "same device"),
        (lambda x: nn.Linear(3, 2)(x), "same device"),
        (lambda x: torch.ones(6)[x.long()], "indices should be"),
        (lambda x: x.numpy(), "Use Tensor.cpu"),
        (lambda x: x.normal_(generator=torch.Generator()), "generator"),
        (lambda x: torch.rand(2, device=NAME, generator=torch.Generator()), "generator"),
        (lambda x: x.long() @ x.long().T, "not implemented for"),
        (lambda x: torch._int_mm(x.to(torch.int8), x.to(torch.int8).T), "more than 16 rows"),
        (lambda x: torch.histogram(x, 2), "Could not run"),
        (lambda x: x.to_mkldnn(), "Could not run"),
        (lambda x: torch.ops.mkldnn._reorder_linear_weight(x, 1), "Could not run"),
        (lambda x: scaled_dot_product_attention(*[x.half()] * 3, x[:, :2]), "dtype for bias"),
        (lambda x: compiler.FLOATS.from_param(x), "pointer"),
        (lambda x: compiler.FLOATS.from_param([x]), "pointer"),
    ],
)
def test_it_refuses_what_cuda_refuses(gpu, call, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        call(numbers())


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        (lambda x: x.sum().item(), 1),
        (lambda x: bool(x.any()), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x.unique(), 1),
        (lambda x: x[x > 1], 1),
        (lambda x: x[[0, 1]], 1),
        (lambda x: x[torch.tensor([0])], 1),
        (lambda x: x.repeat_interleave(x[0].long(), dim=1), 1),
        (lambda x: x.__setitem__(x[0, :1].long(), 7), 1),
        (lambda x: torch.tensor([1], device=NAME), 1),
        (lambda x: torch.get_device_module(NAME).synchronize(), 1),
        (lambda x: x.__setitem__(x > 1, 7), 0),
        (lambda x: x.__setitem__(0, 7), 0),
        (lambda x: x * torch.tensor(2.0), 0),
        (lambda x: x[x[0, :1].long()].where(x > 1, 0).softmax(-1).topk(2), 0),
        (lambda x: torch.ones(2).to(NAME, non_blocking=True), 0),
    ],
)
def test_it_counts_the_waits(gpu, call, waits):
    call(numbers())
    assert gpu.counts.waits.total() == waits


def test_it_counts_kernels_and_copies_but_no_views(gpu):
    values = torch.ones(2, 3).to(NAME)
    (values.T[1:] + 1).sum().cpu()
    assert gpu.counts.operations == {"add": 1, "sum": 1}
    assert gpu.counts.copies == {"to device": 1, "to host": 1}
    assert gpu.counts.bytes_copied == {"to device": 24, "to host": 4}


def test_a_copy_that_does_not_block_is_unfinished_until_the_host_waits(gpu):
    first, copied = numbers().to("cpu", non_blocking=True), torch.get_device_module(NAME).Event()
    copied.record()
    second = numbers().to("cpu", non_blocking=True)
    assert first.isnan().all()
    copied.synchronize()
    assert first.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert second.isnan().all()


def test_its_memory_runs_out_and_is_freed():
    with stand_in(memory=1000):
        for _ in range(2):
            assert torch.ones(200, device=NAME).sum().item() == 200
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(200, device=NAME) + 1


def test_a_graph_computes_only_when_replayed_and_on_the_same_memory(gpu):
    runtime, values = torch.get_device_module(NAME), numbers()
    graph = runtime.CUDAGraph()
    with runtime.graph(graph):
        total = values.add_(1).sum()
    assert values.sum().item() == 15
    assert total.isnan()
    values.zero_()
    gpu.reset_counts()
    graph.replay()
    graph.replay()
    assert gpu.counts.operations.total() == 2
    assert total.item() == 12
    with pytest.raises(RuntimeError, match="capturing"), runtime.graph(runtime.CUDAGraph()):
        total.item()


def test_afterwards_the_process_has_no_gpu_of_ours_and_trains_on_the_cpu():
    with stand_in():
        assert torch.accelerator.is_available()
    assert torch.accelerator.is_available() == torch.cuda.is_available()
    layer = nn.Linear(1, 1, bias=False)
    before = layer.weight.item()
    layer(torch.ones(1)).backward()
    torch.optim.AdamW(layer.parameters(), lr=1.0, weight_decay=0).step()
    assert layer.weight.item() == pytest.approx(before - 1)
