"""Making groups: in a store that others have used, after restarts, and at the limits of the process."""

import ctypes
import os
import resource
import socket
import subprocess
import sys
from datetime import timedelta

import mortals
import pytest
import torch
import torch.distributed as dist
from ranks import meet, new_group


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def join(shared, rank, size, seconds=20):
    dist.init_process_group("yali", store=shared, rank=rank, world_size=size, timeout=timedelta(seconds=seconds))


def _many_groups(rank, size, device, port):
    dist.destroy_process_group()
    shared = dist.TCPStore("127.0.0.1", port, size, rank == 0)
    join(shared, rank, size)

    def count_keys():
        dist.barrier()
        dist.barrier()
        keys = shared.num_keys()
        dist.barrier()
        return keys

    before = count_keys()
    for _ in range(30):
        dist.all_reduce(torch.ones(1), group=(group := new_group()))
        dist.destroy_process_group(group)
    return count_keys() - before


def test_groups_leave_no_keys_in_the_store(ranks):
    assert ranks.run(3, _many_groups, "cpu", free_port()) == [0] * 3


def _after_attempts_in_vain(rank, size, device, path, alone):
    shared = dist.FileStore(path)
    dist.destroy_process_group()
    if rank in alone:
        with pytest.raises(dist.DistBackendError, match=rf"waiting for rank {0 if 0 not in alone else 2} "):
            join(shared, rank, size, 0.5)
        dist.distributed_c10d._world.group_count = 0
    shared.set(f"tried {rank}", "")
    shared.wait([f"tried {peer}" for peer in range(size)])
    join(shared, rank, size)
    dist.all_reduce(total := torch.ones(1))
    return total.item()


@pytest.mark.parametrize("alone", [[0, 1], [1, 2]])
def test_keys_that_a_failed_attempt_has_left_mislead_nobody(ranks, tmp_path, alone):
    assert ranks.run(3, _after_attempts_in_vain, "cpu", str(tmp_path / "store"), alone) == [3] * 3


DIES_ONCE = """
import os, pathlib, time, torch, torch.distributed as dist
dist.init_process_group("yali")
dist.all_reduce(total := torch.ones(1))
died = pathlib.Path(__file__).with_name("died")
is_first = not died.exists()
dist.barrier()
if is_first and dist.get_rank() == 1:
    died.touch()
    os.kill(os.getpid(), 9)
time.sleep(100 * is_first)  # its agent restarts it without counting
dist.all_reduce(total)
print("total", total.item(), "after", os.environ["TORCHELASTIC_RESTART_COUNT"])
"""


def test_two_agents_resume_though_their_restart_counts_differ(tmp_path):
    (script := tmp_path / "dies_once.py").write_text(DIES_ONCE)
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", "--rdzv-backend=c10d"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1", script]
    agents = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        outputs = sorted(agent.communicate(timeout=120)[0] for agent in agents)
    finally:
        for agent in agents:
            agent.terminate()
    assert outputs == ["total 4.0 after 0\n", "total 4.0 after 1\n"]


def _few_descriptors(rank, size, device, spare):
    meet("ready")
    if rank == 1:
        highest = max(map(int, os.listdir("/proc/self/fd")))
        while os.open(os.devnull, os.O_RDONLY) < highest:  # fills the gaps
            pass
        resource.setrlimit(resource.RLIMIT_NOFILE, (os.open(os.devnull, os.O_RDONLY) + 1 + spare,) * 2)
    with pytest.raises(dist.DistBackendError, match=r"on rank 1: .* limit on open files is \d+: raise `ulimit -n`"):
        new_group()


@pytest.mark.parametrize("spare", [1, 3])
def test_the_limit_on_open_files_is_named_on_every_rank(spare):
    mortals.run(2, _few_descriptors, "cpu", spare)


def _no_room_for_a_thread(rank, size, device, call):
    dist.all_reduce(tensor := torch.ones(1))
    meet("ready")
    if rank == 1:
        # A default stack that cannot be mapped, which unlike `ulimit -u` binds root too.
        libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 50))
        assert libc.pthread_setattr_default_np(attributes) == 0
    with pytest.raises(dist.DistBackendError, match=r"rank 1 .* cannot start a thread .* `ulimit -u`"):
        (dist.all_reduce(tensor, async_op=True) if call == "collective" else dist.irecv(tensor, 1 - rank, tag=1)).wait()
    meet("raised")


@pytest.mark.parametrize("call", ["collective", "message"])
def test_a_lack_of_threads_is_named_on_every_rank(call):
    mortals.run(2, _no_room_for_a_thread, "cpu", call)
