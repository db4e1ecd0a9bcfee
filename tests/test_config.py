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
@pytest.mark.parametrize("value", ["off", "-1", "4x", "1.5", "4 4", "4294967296"])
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
    assert yali_torch.info()["cuda"]["path"] is None
    for count in (1, 1, 4_000_000):
        dist.all_reduce(torch.ones(count, device=device))
    dist.recv(torch.ones(1, device=device), 0) if rank else dist.send(torch.ones(1, device=device), 1)
    info = yali_torch.info()
    used = info[device]
    assert info["islands"] == [[0, 1]] and used["why"] and 0 < used["workspace_bytes"] <= 80 << 20
    assert used["path"] in (["shared_memory"] if device == "cpu" else ["ipc", "host"])
    assert used["calls"] == {"flash": 2, "stream": 1, "direct": 0, "across_islands": 0, "messages": 1}
    assert info["cuda"]["path"] is None if device == "cpu" else used["blocks"] > 0
    with pytest.raises(ValueError, match='the backend "yali"'):
        yali_torch.info(dist.new_group(backend="gloo"))
    dist.barrier()  # a rank that left now could break Gloo's set-up on the other


def test_info_tells_the_path_and_counts_the_calls(ranks, device):
    ranks.run(2, _info, device)


@pytest.mark.parametrize(
    ("name", "choices"),
    [
        ("YALI_TRANSPORT", "auto, ipc, pcie, host, nccl"),
        ("YALI_LOG", "warn, info"),
        ("YALI_ON_FAILURE", "hold, release"),
    ],
)
def test_an_unknown_choice_is_refused_with_the_list(ranks, name, choices):
    with pytest.raises(AssertionError, match=f'{name} must be one of {choices}, not "fast"'):
        ranks.run(2, _info, environment=[{name: "fast"}] * 2)


def test_ranks_must_ask_for_the_same_transport(ranks):
    with pytest.raises(AssertionError, match="YALI_TRANSPORT is host on rank 0 and auto on rank 1"):
        ranks.run(2, _info, environment=[{"YALI_TRANSPORT": "host"}, {"YALI_TRANSPORT": ""}])


def _threads_and_islands(rank, size, device):
    dist.barrier()
    return yali_torch.info()["cpu"]["threads"], yali_torch.info()["islands"]


def test_letter_case_and_spaces_make_no_difference(ranks):
    clean = {
        "YALI_CPU_THREADS": "3",
        "YALI_TRANSPORT": "ipc",
        "YALI_LOG": "info",
        "YALI_ISLAND": "a",
        "YALI_MAX_BLOCKS": "",
    }
    typed = {
        "YALI_CPU_THREADS": " 3\r\n",
        "YALI_TRANSPORT": "IPC ",
        "YALI_LOG": "\tInfo",
        "YALI_ISLAND": " a",
        "YALI_MAX_BLOCKS": " ",
    }
    assert ranks.run(2, _threads_and_islands, environment=[clean, typed]) == [(3, [[0, 1]])] * 2


def _wrapped_for_debugging(rank, size, device):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    try:
        group = new_group()
    finally:
        dist.set_debug_level(dist.DebugLevel.OFF)
    dist.barrier(group)
    return yali_torch.info(group)["islands"]


def test_info_sees_through_pytorchs_debugging_wrapper(ranks):
    assert ranks.run(2, _wrapped_for_debugging) == [[[0, 1]]] * 2
