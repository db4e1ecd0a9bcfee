"""What a group takes, and gives back."""

import os
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, meet, new_group


def host_workspaces():
    return Path("/proc/self/maps").read_text().count("memfd:yali")


def _host_lifetime(rank, size, device):
    files = set(os.listdir("/dev/shm"))
    assert host_workspaces() == 0
    dist.all_reduce(torch.ones(3_000_000))
    assert host_workspaces() == size
    assert set(os.listdir("/dev/shm")) <= files
    dist.destroy_process_group()
    assert host_workspaces() == 0


def test_the_cpu_workspace_lives_from_the_first_call_to_the_end_and_has_no_file(ranks):
    ranks.run(3, _host_lifetime)


def _gpu_only(rank, size, device):
    def free_memory(name):
        torch.cuda.synchronize()
        meet(f"before {name}")
        free, _ = torch.cuda.mem_get_info()
        meet(f"after {name}")
        return free

    dist.all_reduce(tensor := torch.ones(1, device=device))
    assert host_workspaces() == 0
    free = [free_memory("at first")]
    for cycle in range(4):
        group = new_group()
        dist.all_reduce(torch.ones(1), group=group)
        assert free_memory(f"unused {cycle}") == free[-1]
        dist.all_reduce(tensor, group=group)
        in_use = free_memory(f"used {cycle}")
        dist.destroy_process_group(group)
        free.append(free_memory(f"destroyed {cycle}"))
        assert free[-1] > in_use
    # The driver keeps one 2 MiB page per process from the first cycle on.
    assert len(set(free[1:])) == 1 and free[0] - free[1] <= size * 2**21


@pytest.mark.gpu
def test_only_a_device_type_in_use_gets_a_workspace():
    with Ranks() as fresh:  # no earlier test has left memory to be freed meanwhile
        fresh.run(2, _gpu_only, "cuda")


def _sleeping(rank, size, device):
    dist.barrier()
    if rank == 0:
        time.sleep(2)
    start = time.process_time()
    dist.all_reduce(torch.ones(1))
    return time.process_time() - start


def test_a_waiting_cpu_rank_sleeps(ranks):
    assert max(ranks.run(2, _sleeping)) < 0.5
