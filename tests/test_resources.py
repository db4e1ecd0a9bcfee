"""What a group takes, and gives back."""

import os
import re
import shutil
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, before_rank_0, meet, new_group
from test_messages import exchange


def host_workspaces():
    """A group of a few ranks also has a status page of under 256 KiB."""
    spans = re.findall(r"^(\w+)-(\w+) .*memfd:yali", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return sum(int(end, 16) - int(start, 16) >= 2**18 for start, end in spans)


def _host_lifetime(rank, size, device):
    files = set(os.listdir("/dev/shm"))
    assert host_workspaces() == 0
    dist.all_reduce(torch.ones(3_000_000))
    assert host_workspaces() == size
    assert set(os.listdir("/dev/shm")) <= files
    meet("counted")
    work = dist.irecv(torch.ones(1), 0) if rank == 1 else dist.isend(torch.ones(1), 1) if rank == 0 else None
    assert work is None or work.wait()
    dist.destroy_process_group()  # while `work` still refers to it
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
def test_only_a_device_type_in_use_gets_a_workspace(ipc):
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


def holdings():
    status = Path("/proc/self/status").read_text()
    threads, resident = (int(re.search(rf"{name}:\s+(\d+)", status)[1]) for name in ("Threads", "VmRSS"))
    return threads, len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("memfd:yali"), resident


def _many_lifetimes(rank, size, device):
    tensor = torch.empty(100_000, device=device)  # a new one each time would leave holes in malloc's heap

    def cycle():
        group = new_group()
        dist.all_reduce(tensor.fill_(1), group=group, async_op=True).wait()
        dist.send(tensor, 1, group) if rank == 0 else dist.recv(tensor, 0, group)
        assert tensor.min() == tensor.max() == 2
        dist.destroy_process_group(group)

    for _ in range(40):  # until PyTorch's pools and the allocators have settled
        cycle()
    *before, resident_before = holdings()
    for _ in range(200):
        cycle()
    *after, resident_after = holdings()
    assert after == before
    assert resident_after - resident_before < 4096  # KiB; the store keeps each group's keys


def test_making_and_destroying_groups_leaks_nothing(ranks, device):
    ranks.run(2, _many_lifetimes, device)


def _many_groups(rank, size, device):
    used = shutil.disk_usage("/dev/shm").used
    tensor = torch.full((16, 4 << 20), rank + 1, dtype=torch.uint8).repeat(1, 4)
    for row in tensor:
        dist.all_reduce(row, group=new_group())
    assert tensor.min() == tensor.max() == 36 and shutil.disk_usage("/dev/shm").used - used < 1 << 20


def test_many_groups_take_no_room_in_dev_shm(ranks):
    ranks.run(8, _many_groups)


def _unused_groups(rank, size, device):
    dist.all_reduce(torch.ones(1, device=device))
    meet("set up")
    free, resident = torch.cuda.mem_get_info()[0], holdings()[-1]
    groups = [new_group() for _ in range(64)]
    assert torch.cuda.mem_get_info()[0] >= free and holdings()[-1] - resident < len(groups) * 1000
    meet("measured")


@pytest.mark.gpu
def test_an_unused_group_holds_less_than_a_megabyte(ranks):
    ranks.run(2, _unused_groups, "cuda")


def _crowded(rank, size, device):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        for index in range(1000):
            dist.all_reduce(tensor := torch.tensor([index]))
            assert tensor.item() == size * index
    finally:
        os.sched_setaffinity(0, cores)


def test_eight_ranks_make_progress_on_two_cores(ranks):
    ranks.run(8, _crowded, timeout=5)


def _late_after_a_matrix_product(rank, size, device):
    """Hopper's products need clusters of empty multiprocessors, which the waiting ranks must leave."""
    matrix = torch.ones(4096, 4096, dtype=torch.bfloat16, device=device)
    tensor = (matrix @ matrix).float()
    inbox = {peer: torch.empty_like(tensor) for peer in ([0] if rank else range(1, size))}

    def swap_with_rank_0():
        exchange([(tensor, peer) for peer in inbox], [(received, peer) for peer, received in inbox.items()])

    for name, call in (("collective", lambda: dist.all_reduce(tensor)), ("messages", swap_with_rank_0)):
        call()
        torch.cuda.synchronize()
        with before_rank_0(name):
            if rank == 0:
                assert (matrix @ matrix)[0, 0].item() == 4096
            call()
    assert all(result.eq(4096 * size * size).all() for result in (tensor, *inbox.values()))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [4, 8])
def test_waiting_ranks_leave_room_for_a_late_one_to_compute(ranks, size):
    ranks.run(size, _late_after_a_matrix_product, "cuda")
