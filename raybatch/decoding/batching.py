"""Batches by a token budget, longest rows first, so that a lack of memory shows at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from raybatch.decoding import graphs
from raybatch.decoding.lock_step import LockStep, PeerOutOfMemory
from raybatch.models.device import kind_of

Result = TypeVar("Result")

ENCODER_TOKENS = {"cpu": 1024, "gpu": 32768}  # in one forward pass
_TOKENS_A_THREAD = 512  # so that a layer's activations stay in the cache
_SEQUENCES = {"cpu": 256, "gpu": 4096}  # more would not make the matrix products faster
_CPU_CACHE_BYTES = 1536 << 20
_GPU_CACHE_SHARE = 0.4  # of what the weights leave; logits and activations need the rest


@dataclass(frozen=True)
class Budget:
    """The most that a batch may hold."""

    rows: int
    tokens: int
    output_tokens: int = 0  # what each row adds to its input's length

    def rows_of(self, length: int) -> int:
        return max(1, min(self.rows, self.tokens // (length + self.output_tokens)))


def tokens_a_pass(device: torch.device) -> int:
    """How many of a batch's tokens the encoder reads at a time."""
    most = ENCODER_TOKENS[kind_of(device)]
    return min(most, _TOKENS_A_THREAD * torch.get_num_threads()) if device.type == "cpu" else most


def by_length(lengths: Mapping[int, int], tokens: int) -> Iterator[list[int]]:
    """The rows in groups of like length, each of which holds at most `tokens` with its padding."""
    waiting = sorted(lengths, key=lambda row: -lengths[row])
    while waiting:
        size = max(1, tokens // lengths[waiting[0]])
        yield waiting[:size]
        del waiting[:size]


def encoder_budget(device: torch.device, cores: int) -> Budget:
    return Budget(cores * _SEQUENCES[kind_of(device)], cores * 4 * ENCODER_TOKENS[kind_of(device)])


def decoder_budget(
    device: torch.device, cores: int, beams: int, steps: int, bytes_a_token: Sequence[int]
) -> Budget:
    """`bytes_a_token` is the size of the cache of each model that decodes the batch."""
    # Divided among both members and cores, the usual memory would leave each part too few rows.
    memory = _CPU_CACHE_BYTES * min(2, cores, len(bytes_a_token))
    if device.type != "cpu":
        gpu = torch.get_device_module(device)
        total = gpu.get_device_properties(device).total_memory
        memory = int(_GPU_CACHE_SHARE * (total - gpu.memory_allocated(device)))
    sequences = cores * _SEQUENCES[kind_of(device)]
    return Budget(sequences // beams, memory // sum(bytes_a_token), beams * steps)


def run_batches(
    lengths: Mapping[int, int],
    budget: Budget,
    work: Callable[[list[int]], Result],
    gang: LockStep | None = None,
) -> Iterator[tuple[list[int], Result | None]]:
    """Each batch of the rows in `lengths` with its result; None for a row too large even alone."""
    waiting = sorted(lengths, key=lengths.__getitem__, reverse=True)
    if gang:
        budget = Budget(budget.rows, gang.least(budget.tokens), budget.output_tokens)
    limit = budget
    while waiting:
        longest = lengths[waiting[0]]
        batch = waiting[: limit.rows_of(longest)]
        result = _attempt(work, batch, gang)
        if result is None and len(batch) > 1:
            tokens = len(batch) // 2 * (longest + budget.output_tokens)
            limit = Budget(budget.rows, tokens, budget.output_tokens)
            continue
        if result is None:
            limit = budget  # that row was to blame, not the size of the batches
        del waiting[: len(batch)]
        yield batch, result


def _attempt(
    work: Callable[[list[int]], Result], batch: list[int], gang: LockStep | None
) -> Result | None:
    """None if memory ran out, here or on any rank of the gang."""
    try:
        result = work(batch)
        if gang:
            gang.roll_call()  # a rank may have failed after the last exchange
    except PeerOutOfMemory:
        return None
    except torch.OutOfMemoryError:
        graphs.release_memory()
        if gang:
            gang.report_out_of_memory()
        return None
    return result
