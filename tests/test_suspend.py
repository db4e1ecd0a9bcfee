"""Handing a group's GPU memory back. tests/cpp/gpu_suspension_test.cpp has the engine's cases."""

import time

import mortals
import pytest
import torch
import torch.distributed as dist
from ranks import meet, new_group

import yali_torch

GROUPS = 4  # the driver takes memory for streams and page tables in steps of 2 MiB


def _refusals(rank, size, device):
    backend, data = dist.group.WORLD._get_backend(torch.device(device)), torch.ones(3, device=device)
    dist.all_reduce(data)
    with pytest.raises(ValueError, match="not suspended"):
        backend.resume()
    backend.suspend()
    assert backend.memory_stats()["suspended"] == 1 and yali_torch.info()["cuda"]["workspace_bytes"] == 0
    with pytest.raises(ValueError, match="suspended already"):
        backend.suspend()
    if device == "cuda":
        with pytest.raises(ValueError, match=r"no GPU call before resume\(\)"):
            dist.all_reduce(data)
    dist.barrier()
    backend.resume()
    dist.all_reduce(data)
    stats = backend.memory_stats()
    assert stats["suspended"] == 0 and (stats["suspend"] > 0) == (device == "cuda")
    return data.tolist()


def test_a_suspended_group_takes_only_calls_on_the_cpu(ranks, device):
    assert ranks.run(2, _refusals, device) == [[4.0] * 3] * 2


def _memory(rank, size, device):
    def free_bytes(name):
        torch.cuda.synchronize()
        meet(f"before {name}")
        free = torch.cuda.mem_get_info()[0]
        meet(f"after {name}")
        return free

    data, received = (torch.ones(16 << 20, device=device) for _ in range(2))

    def calls(group):
        data.fill_(1)
        dist.all_reduce(data, group=group)
        batch = [
            dist.P2POp(dist.isend, data, (rank + 1) % size, group),
            dist.P2POp(dist.irecv, received, (rank - 1) % size, group),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()

    def use(group):
        deadline = time.monotonic() + 10
        for _ in range(3):
            calls(group)
        while yali_torch.info(group)["cuda"]["mapped_bytes"] < 2 * data.nbytes and time.monotonic() < deadline:
            time.sleep(0.01)
        return group._get_backend(data.device)

    # The kernels and PyTorch's graph take memory too, which is no group's.
    first, graph = new_group(), torch.cuda.CUDAGraph()
    backend = use(first)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        calls(first)
    backend.suspend()
    before = free_bytes("the groups")
    backends = [use(new_group()) for _ in range(GROUPS)]
    in_use = free_bytes("in use")
    for each in backends:
        each.suspend()
    suspended = free_bytes("suspended")
    backend.resume()
    received.zero_()
    graph.replay()
    assert bool((received == size).all())
    return [(before - free) / size / GROUPS for free in (in_use, suspended)]


@pytest.mark.gpu
def test_a_suspended_group_holds_under_two_mebibytes_and_its_graph_replays():
    in_use, suspended = mortals.run(2, _memory, "cuda")[0]
    print(f"{in_use / 2**20} MiB for each rank and group in use, and {suspended / 2**20} suspended")
    assert in_use > 20 << 20 and suspended < 2 << 20
