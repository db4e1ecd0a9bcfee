import random
import time

import pytest
import torch
import torch.distributed as dist

LONGEST = 1_500_000


def _changing_calls(rank, size, device, calls):
    script, delays = random.Random(0), random.Random(rank + 1)
    patterns = torch.randint(-15, 16, (size, LONGEST + 1000), generator=torch.Generator().manual_seed(0)).to(device)
    typed = [(patterns.to(dtype), patterns.sum(0).to(dtype)) for dtype in (torch.float32, torch.bfloat16, torch.int32)]
    wrong = torch.zeros((), dtype=torch.bool, device=device)
    for _ in range(calls):
        inputs, total = script.choice(typed)
        count = int(LONGEST ** (script.random() ** (1 if device == "cuda" else 2)))
        start = script.randrange(1000)
        window = slice(start, start + count)
        tensor = inputs[rank, window].clone()
        if delays.random() < 0.01:
            torch.cuda._sleep(delays.randrange(500_000)) if device == "cuda" else time.sleep(delays.random() / 2000)
        dist.all_reduce(tensor)
        wrong |= tensor.ne(total[window]).any()
        if script.random() < 0.1:
            root = script.randrange(size)
            dist.broadcast(tensor.copy_(inputs[rank, window]), root)
            wrong |= tensor.ne(inputs[root, window]).any()
    assert not wrong.item()


@pytest.mark.parametrize("size", [3, 8])
def test_many_calls_with_changing_sizes_values_and_delays(ranks, device, size):
    ranks.run(size, _changing_calls, device, 100_000 if device == "cuda" else 4_000)


def _wrapping(rank, size, device):
    """Yali's only counter that wraps does so every 2^16 calls."""
    nothing = torch.empty(0, device=device)
    for _ in range(2**16 - 500):
        dist.all_reduce(nothing)
    for index in range(1000):
        if rank == 1 and index % 5 == 0:
            time.sleep(0.0003)
        dist.all_reduce(tensor := torch.full((1 + index % 7 * 3000,), index + rank, device=device))
        assert tensor.eq(2 * index + 1).all()


def test_calls_around_the_wrap_of_the_flags_with_a_slow_rank(ranks, device):
    ranks.run(2, _wrapping, device)
