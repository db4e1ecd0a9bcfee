"""Ranks that die, leave, fork or are interrupted, and what a job leaves behind."""

import contextlib
import os
import re
import resource
import signal
import threading
import time
from pathlib import Path

import chaos
import mortals
import pytest
import torch
import torch.distributed as dist
from ranks import await_gpu, meet, new_group, settle, store
from torch.utils.data import DataLoader


@pytest.mark.parametrize("seed", range(len(chaos.FAULTS)), ids=chaos.FAULTS)
def test_every_kind_of_fault_is_blamed_on_its_rank(device, seed):
    chaos.run_trial(seed + 1500, device)


def _killed(rank, size, device, victim):
    tensor = torch.ones(3_000_000, device=device)
    dist.all_reduce(tensor)
    if rank == victim:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGKILL]).start()
    with pytest.raises(dist.DistBackendError, match=f"rank {victim} was killed"):
        while True:
            dist.all_reduce(tensor)
            settle(device)
    with pytest.raises(dist.DistBackendError, match=f"rank {victim} was killed"):
        dist.barrier()
    if device == "cuda":  # PyTorch gives the new group only the device that the old one is bound to
        dist.group.WORLD.bound_device_id = tensor.device
    survivors = dist.shrink_group([victim])
    dist.all_reduce(total := torch.tensor(float(rank), device=device), group=survivors)
    return total.item()


@pytest.mark.parametrize("victim", [0, 2])
def test_a_rank_killed_in_a_collective_is_named_and_the_survivors_go_on(device, victim):
    expected = [6 - victim] * 4
    expected[victim] = mortals.Silent(-signal.SIGKILL)
    assert mortals.run(4, _killed, device, victim) == expected


def _killed_before_joining(rank, size, device):
    meet("ready")
    if rank == 2:
        signal.raise_signal(signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match=r"set-up .* rank 2 was killed"):
        new_group(timeout=600)


def test_a_rank_that_dies_before_a_new_group_is_made_is_named():
    mortals.run(3, _killed_before_joining)


def _killed_while_waiting(rank, size, device, stage):
    """Rank 1 comes only after rank 0 has raised."""
    shared, tensor = store(), torch.ones(4, device=device)
    if stage in ("call", "replay"):
        dist.all_reduce(tensor)
        settle(device)
    if stage == "replay":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.all_reduce(tensor)
    meet("ready")
    if stage == "meeting":
        dist.destroy_process_group()
    if rank == 1:
        return shared.wait(["raised"])
    if rank == 2:
        threading.Timer(0.3, signal.raise_signal, [signal.SIGKILL]).start()
    with pytest.raises(dist.DistBackendError, match=r"rank 2 was killed|share memory with rank 2 .* must be running"):
        if stage == "meeting":
            dist.init_process_group("yali", store=shared, rank=rank, world_size=size, timeout=mortals.LONG)
        graph.replay() if stage == "replay" else dist.all_reduce(tensor)
        settle(device)
    return shared.set("raised", "")


@pytest.mark.parametrize("stage", ["meeting", "set-up", "call"])
def test_a_rank_that_dies_while_another_is_late_is_named_without_waiting_for_that_one(device, stage):
    mortals.run(3, _killed_while_waiting, device, stage)


@pytest.mark.gpu
def test_a_rank_that_dies_in_a_replay_is_named_without_waiting_for_a_late_one():
    mortals.run(3, _killed_while_waiting, "cuda", "replay")


def _full_gpu(rank, size, device):
    dist.all_reduce(tensor := torch.ones(1, device=device))
    group, ballast = new_group(), []
    meet("ready")
    for length in (1 << 30, 1 << 24, 1 << 20) if rank == 1 else ():
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                ballast.append(torch.empty(length, dtype=torch.uint8, device=device))
    meet("full")
    with pytest.raises(dist.DistBackendError, match=r"on rank \d: cannot allocate \d+ bytes of GPU memory"):
        dist.all_reduce(tensor, group=group)
    ballast.clear()
    torch.cuda.empty_cache()
    meet("emptied")
    dist.all_reduce(tensor, group=new_group())
    return tensor.item()


@pytest.mark.gpu
def test_a_gpu_without_room_for_the_workspace_fails_every_rank_and_no_later_group(ipc):
    assert mortals.run(2, _full_gpu, "cuda") == [4, 4]


def _passed_on(rank, size, device):
    pairs = [new_group(members, 600) for members in ([0, 1], [1, 2])]
    meet("ready")
    if rank == 2:
        os._exit(0)
    with pytest.raises(dist.DistBackendError) as raised:
        dist.recv(torch.ones(1), rank + 1, pairs[rank])
    return str(raised.value)


def test_a_rank_that_leaves_because_of_an_error_passes_it_on():
    first, second, _ = mortals.run(3, _passed_on)
    assert "rank 1 has destroyed the group or exited. It had reported: " + second.removeprefix("yali: ") in first
    assert "rank 1 was killed" in second and "which is 1, 2 of its parent" in second


def _early_leaver(rank, size, device, politely):
    """Rank 1 is stopped in the last call, once it has done its part. The others finish that and go."""
    dist.all_reduce(tensor := torch.ones(100, device=device))
    settle(device)
    store().set(f"pid {rank}", str(os.getpid()))
    if rank == 0:
        straggler = int(store().get("pid 1"))
        store().wait(["calling"])
        time.sleep(0.3)
        os.kill(straggler, signal.SIGSTOP)
        if os.fork() == 0:
            time.sleep(1)
            os.kill(straggler, signal.SIGCONT)
            os._exit(0)
    if rank == 1:
        store().set("calling", "")
    dist.all_reduce(tensor)
    assert tensor.eq(size * size).all()
    if rank != 1 and not politely:
        os._exit(0)
    return "right"


@pytest.mark.parametrize("politely", [True, False])
def test_a_rank_that_has_finished_may_go(politely):
    assert mortals.run(3, _early_leaver, "cpu", politely)[1] == "right"


def _destroyed_in_a_wait(rank, size, device):
    dist.all_reduce(tensor := torch.ones(4, device=device))
    settle(device)
    time.sleep(3 * rank)
    work = dist.all_reduce(tensor, async_op=True)
    barrier = dist.barrier(async_op=True)
    dist.destroy_process_group()
    assert barrier.wait() and (device == "cpu" or work.wait())
    return tensor.tolist()


def test_destroying_a_group_lets_its_calls_wait_for_a_late_peer(device):
    assert mortals.run(2, _destroyed_in_a_wait, device) == [[4] * 4] * 2


def _own_handler(rank, size, device):
    dist.barrier()
    signals = []
    signal.signal(signal.SIGINT, lambda *_: signals.append("handled"))
    if rank == 0:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    else:
        time.sleep(1.5)
    dist.all_reduce(total := torch.ones(1))
    return total.item(), signals


def test_a_program_that_handles_ctrl_c_itself_keeps_its_group():
    assert mortals.run(2, _own_handler) == [(2, ["handled"]), (2, [])]


def _caught(rank, size, device):
    dist.barrier()
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    else:
        time.sleep(1.5)
    dist.all_reduce(total := torch.ones(1))
    return total.item()


def test_a_ctrl_c_that_was_caught_does_not_end_the_next_wait():
    assert mortals.run(2, _caught) == [2, 2]


class Meddling(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        with pytest.raises(dist.DistBackendError, match="a forked process cannot use"):
            dist.all_reduce(torch.ones(1), async_op=index % 2 == 0)
        if index >= 2:
            dist.group.WORLD.abort()
            dist.destroy_process_group()
        return index


def _forking(rank, size, device):
    dist.all_reduce(torch.ones(1, device=device), async_op=True).wait()
    loader = DataLoader(Meddling(), batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert list(loader) == [0, 1, 2, 3]
    dist.all_reduce(total := torch.tensor(rank + 1.0, device=device))
    return total.item()


def test_forked_workers_are_refused_and_do_no_harm(device):
    assert mortals.run(4, _forking, device) == [10] * 4


def _skipped_replay(rank, size, device):
    group, tensor = new_group(timeout=2), torch.ones(1000, device=device)
    meet("ready")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor, group=group)
    if rank != 2:
        graph.replay()
        assert tensor.isnan().all()
        with pytest.raises(dist.DistBackendError, match=r"waiting for rank 2\b"):
            dist.all_reduce(tensor, group=group)
    meet("failed")


@pytest.mark.gpu
def test_a_skipped_replay_stops_the_peers_kernels(ranks, released):
    ranks.run(3, _skipped_replay, "cuda")


def _after_the_timeout(rank, size, device):
    group, tensor = new_group(timeout=2), torch.ones(7, device=device)
    meet("ready")
    dist.all_reduce(tensor, group=group)
    await_gpu(group)
    for caller, awaited in ((1, "ranks 0, 2"), (0, "rank 2")):
        if rank == caller:
            with pytest.raises(dist.DistBackendError, match=f"timed out.* waiting for {awaited} "):
                dist.all_reduce(tensor, group=group)
                await_gpu(group)
        meet(f"rank {caller} has failed")


@pytest.mark.gpu
def test_a_kernel_that_starts_after_a_peers_timeout_names_the_rank_that_is_still_missing(ranks, released):
    ranks.run(3, _after_the_timeout, "cuda")


def _abort_reaches_messages(rank, size, device):
    tensor = torch.ones(4, device=device)
    dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0)
    settle(device)
    meet("connected")
    if rank == 0:
        dist.group.WORLD.abort()
    else:
        with pytest.raises(dist.DistBackendError, match="rank 0 aborted"):
            dist.recv(tensor, 0)
            settle(device)
    meet("failed")


def test_an_abort_reaches_a_peer_that_waits_for_a_message(ranks, device):
    ranks.run(2, _abort_reaches_messages, device)


def _all_killed(rank, size, device):
    dist.all_reduce(torch.ones(1_000_000))
    dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
    meet("used")
    signal.raise_signal(signal.SIGKILL)


def test_killing_every_rank_leaves_no_file():
    before = set(os.listdir("/dev/shm"))
    assert mortals.run(2, _all_killed) == [mortals.Silent(-signal.SIGKILL)] * 2
    assert set(os.listdir("/dev/shm")) <= before


def _stranger(rank, size, device):
    dist.all_reduce(torch.ones(1))
    files = [path for path in Path(f"/proc/{os.getpid()}/fd").iterdir() if "memfd:yali" in str(path.resolve())]
    assert files
    for path in files:
        if (child := os.fork()) == 0:
            os.setuid(65534)
            os._exit(1 if os.access(path, os.R_OK) else 0)
        assert os.waitpid(child, 0)[1] == 0 and os.access(path, os.R_OK)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_another_user_cannot_open_a_groups_memory():
    mortals.run(1, _stranger)


def _under_a_cap(rank, size, device):
    tensor = torch.ones(2**31 + 5, dtype=torch.uint8)
    mapped = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (128 << 20), resource.RLIM_INFINITY))
    dist.all_reduce(tensor)
    dist.recv(tensor, 0) if rank else dist.send(tensor.add_(1), 1)
    return tensor.min().item(), tensor.max().item()


def test_a_huge_message_needs_no_memory_of_its_own():
    assert mortals.run(2, _under_a_cap) == [(3, 3)] * 2
