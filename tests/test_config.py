"""The YALI_* variables, and what a group tells about itself."""

import pytest
import torch
import torch.distributed as dist
from calls import CALLS, Data
from ranks import new_group

import yali_torch

NAMES = ["YALI_ZERO_COPY_MB", "YALI_MAX_BLOCKS", "YALI_CPU_THREADS"]


def _configured(rank, size, device, name, value, message):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(dist.DistBackendError, match=message):
        if rank == 1:
            patch.setenv(name, value)
        new_group()
    dist.all_reduce(total := torch.ones(1), group=new_group())
    assert total == size


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", ["off", "-1", "4x", "1.5", " 4", "4294967296"])
def test_a_malformed_value_is_named_on_every_rank(ranks, name, value):
    ranks.run(2, _configured, "cpu", name, value, f'on rank 1: {name} must be a whole number .* not "{value}"')


def test_a_call_needs_at_least_one_block(ranks):
    ranks.run(2, _configured, "cpu", "YALI_MAX_BLOCKS", "0", "YALI_MAX_BLOCKS must be a whole number from 1")


@pytest.mark.parametrize("name", NAMES)
def test_ranks_that_are_configured_differently_are_refused(ranks, name):
    ranks.run(3, _configured, "cpu", name, "7", rf"{name} is \d+ on rank 0 and 7 on rank 1")


def _threaded(rank, size, device, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YALI_CPU_THREADS", str(threads))
        group = new_group()
    for count in (size * 3, size * 150_001, size * 700_001):
        for name, make in CALLS.items():
            call = make(data := Data(torch.empty(count)))
            data.refill()
            call.run(group)
            assert call.result is None or torch.equal(call.result, call.expected()), (name, count)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 called all_reduce\(5 x"):
        dist.all_reduce(torch.ones(5 if rank == 1 else 3_000_000), group=group)
    return yali_torch.info(group)["cpu"]["threads"]


@pytest.mark.parametrize(("size", "threads"), [(2, 4), (3, 3)])
def test_large_cpu_calls_can_run_on_several_threads(ranks, size, threads):
    assert ranks.run(size, _threaded, "cpu", threads) == [threads] * size


def _info(rank, size, device):
    assert yali_torch.info()["gpu"] is None
    dist.all_reduce(torch.ones(1, device=device))
    gpu = yali_torch.info()["gpu"]
    assert gpu is None if device == "cpu" else gpu["blocks"] > 0 < gpu["workspace_bytes"] <= 64 << 20
    with pytest.raises(ValueError, match='the backend "yali"'):
        yali_torch.info(dist.new_group(backend="gloo"))


def test_info_tells_what_the_gpu_holds(ranks, device):
    ranks.run(2, _info, device)
