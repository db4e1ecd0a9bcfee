"""A failed GPU call holds its stream until the program lets the group go."""

import subprocess
import sys
import time
from contextlib import nullcontext
from datetime import timedelta

import checkpoints
import mortals
import pytest
import torch
import torch.distributed as dist
from ranks import await_gpu, meet, new_group, on_islands
from test_islands import has_bridge
from test_zero_copy import until_direct

pytestmark = pytest.mark.gpu


def make_call(kind, rank, tensor, group):
    def call():
        if kind != "message":
            return dist.all_reduce(tensor, group=group)
        return dist.recv(tensor, 1, group) if rank == 0 else dist.send(tensor, 0, group)

    until_direct(call, group) if kind == "direct" else call()
    if kind != "replay":
        return call
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay


def _held(rank, size, device, kind, let_go):
    group = new_group()
    tensor = torch.zeros(3_000_000 if kind == "direct" else 100, dtype=torch.int32, device=device)
    marker = torch.zeros(1, pin_memory=True)
    call, one = make_call(kind, rank, tensor, group), torch.ones(1, device=device)
    torch.cuda.synchronize()
    if rank == 0:
        call()
        marker.copy_(one, non_blocking=True)
    meet("queued")
    if rank == 1:
        group.abort()
    else:
        with pytest.raises(dist.DistBackendError, match="rank 1 aborted"):
            await_gpu(group)
        time.sleep(0.3)
        assert marker == 0
        group.abort() if let_go == "abort" else dist.destroy_process_group(group)
        torch.cuda.synchronize()
        assert marker == 1
    meet("let go")


@pytest.mark.parametrize("let_go", ["abort", "destroy"])
@pytest.mark.parametrize("kind", ["flash", "direct", "replay", "message"])
def test_work_behind_a_failed_call_waits_until_the_group_is_let_go(ranks, kind, let_go):
    ranks.run(2, _held, "cuda", kind, let_go)


def _held_across_islands(rank, size, device):
    group, marker = new_group(), torch.zeros(1, pin_memory=True)
    dist.all_reduce(tensor := torch.ones(100, dtype=torch.int32, device=device), group=group)
    one = torch.ones(1, device=device)
    torch.cuda.synchronize()
    meet("connected")
    is_queued = False
    with pytest.raises(dist.DistBackendError, match=r"rank 2 called all_reduce\(100 x int32, max\)"):
        dist.all_reduce(tensor, dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM, group)
        marker.copy_(one, non_blocking=True)
        is_queued = True
        while True:
            group._get_backend(tensor.device)._check()
    time.sleep(0.3)
    assert marker == 0
    meet("held")
    group.abort()
    torch.cuda.synchronize()
    assert marker == is_queued


def test_a_mismatch_across_islands_holds_in_the_fixed_order(ranks):
    ranks.run(3, _held_across_islands, "cuda", environment=on_islands("aab", YALI_FIXED_ORDER="1"), timeout=60)


@pytest.mark.parametrize("let_go", ["abort", "destroy"])
@pytest.mark.parametrize("kind", ["flash", "replay", "message"])
def test_nccls_kernel_holds_its_stream_across_islands(ranks, kind, let_go):
    if not has_bridge(2):
        pytest.skip("needs two GPUs, or an NCCL that lets ranks share one")
    ranks.run(2, _held, "cuda", kind, let_go, environment=on_islands("ab"))


def _waited_for(rank, size, device):
    dist.all_reduce(tensor := torch.ones(2, device=device))
    work = dist.all_reduce(tensor[: 1 + rank], async_op=True)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 called all_reduce\(2 x"):
        work.wait(timedelta(seconds=20))
    while not work.is_completed():
        pass
    assert work.get_future_result().wait() != 0
    with pytest.raises(dist.DistBackendError, match=r"rank 1 called all_reduce\(2 x"):
        dist.barrier()


def test_the_work_of_a_held_call_ends_with_the_error(ranks):
    ranks.run(2, _waited_for, "cuda")


def _never_told(rank, size, device):
    dist.all_reduce(tensor := torch.ones(2, device=device))
    meet("set up")
    dist.all_reduce(tensor[: 1 + rank])
    time.sleep(1)
    with pytest.raises(dist.DistBackendError, match=r"rank 1 called all_reduce\(2 x"):
        dist.destroy_process_group()
    torch.cuda.synchronize()


def test_destroying_a_group_raises_a_failure_that_nothing_else_has():
    mortals.run(2, _never_told, "cuda")


def _broadcast_to_nobody(rank, size, device, is_last):
    dist.all_reduce(tensor := torch.ones(2, device=device))
    torch.cuda.synchronize()
    if rank == 0:
        dist.broadcast(tensor, 0)
    if rank == 0 and not is_last:
        dist.all_reduce(tensor)
    meet("queued")
    with pytest.raises(dist.DistBackendError, match="rank 1 has") if rank == 0 and not is_last else nullcontext():
        time.sleep(1 - rank)
        dist.destroy_process_group()
    return tensor.tolist()


def test_a_roots_broadcast_that_a_peer_has_left_holds_nothing_but_a_call_behind_it_does():
    assert mortals.run(2, _broadcast_to_nobody, "cuda", True) == [[2, 2]] * 2
    mortals.run(2, _broadcast_to_nobody, "cuda", False)


def _told_long_ago(rank, size, device):
    first = new_group()
    with pytest.raises(dist.DistBackendError):
        dist.all_reduce(torch.ones(1 + rank), group=first)
    dist.destroy_process_group(first)
    _never_told(rank, size, device)


def test_an_error_from_before_the_call_does_not_count_as_its_own():
    mortals.run(2, _told_long_ago, "cuda")


def _behind_another_group(rank, size, device):
    failing, healthy = new_group(), new_group()
    for group in (failing, healthy):
        dist.all_reduce(tensor := torch.ones(2, device=device), group=group)
    meet("set up")
    dist.all_reduce(tensor[: 1 + rank], group=failing)
    result = dist.all_reduce(tensor, group=healthy, async_op=True).get_future_result()
    with pytest.raises(dist.DistBackendError, match=r"rank 1 called all_reduce\(2 x"):
        await_gpu(failing)
    dist.destroy_process_group(healthy)
    assert result.wait() != 0
    dist.destroy_process_group(failing)
    torch.cuda.synchronize()


def test_a_group_whose_calls_are_queued_behind_a_held_stream_can_be_destroyed_first(ranks):
    ranks.run(2, _behind_another_group, "cuda")


PROGRAM = """
import os, sys, time, datetime, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("yali", "file://" + sys.argv[2], world_size=2, rank=rank, device_id=torch.device("cuda", 0))
dist.all_reduce(tensor := torch.ones(1, device="cuda"))
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    dist.all_reduce(tensor)
dist.barrier()

def die(seconds=0):
    if rank == 1:
        time.sleep(seconds)
        os.kill(os.getpid(), 9)

def catch():
    die()
    try:
        dist.all_reduce(tensor, async_op=True).wait(datetime.timedelta(seconds=60))
    except dist.DistBackendError as error:
        print("caught", error, flush=True)
"""
# What follows, and rank 0's exit status and output.
ENDINGS = {
    "catch(); print('read', tensor.item())": (1, "rank 1 was killed, crashed or exited. Ending the process"),
    "catch(); time.sleep(10); dist.all_reduce(tensor.fill_(5), group=dist.shrink_group([1])); print(tensor.item())": (
        0,
        "5.0",
    ),
    "catch()": (0, "caught"),
    "die(); dist.all_reduce(tensor); raise SystemExit(7)": (7, ""),
    "die(3); dist.all_reduce(tensor); dist.destroy_process_group(); print('read', tensor.item())": (
        1,
        "rank 1 was killed",
    ),
    "die(); time.sleep(1); torch.cuda._sleep(6 * 10**9); graph.replay(); dist.destroy_process_group(); "
    "print('read', tensor.item())": (1, "rank 1 "),
    "die(3); graph.replay(); dist.destroy_process_group(); print('read', tensor.item())": (
        1,
        "rank 1 cannot take part",
    ),
}


def start_pair(ending, folder):
    folder.mkdir()
    commands = [[sys.executable, "-c", PROGRAM + ending, str(rank), folder / "store"] for rank in range(2)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": checkpoints.without_mps()}
    return [subprocess.Popen(command, **options) for command in commands]


def finish(processes):
    try:
        return [(process.communicate(timeout=90)[0], process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_a_program_is_ended_only_if_it_is_stuck_and_never_reads_the_output(tmp_path):
    """They run side by side, since most take ten seconds."""
    pairs = [start_pair(ending, tmp_path / str(index)) for index, ending in enumerate(ENDINGS)]
    results = finish([process for pair in pairs for process in pair])[::2]
    wrong = [
        f"{ending}\n{actual}: {output}"
        for (ending, (status, text)), (output, actual) in zip(ENDINGS.items(), results, strict=True)
        if actual != status or text not in output or "read " in output
    ]
    assert not wrong, "\n".join(wrong)


def test_a_rank_may_destroy_its_group_and_exit_behind_a_replay(tmp_path):
    ending = """
if rank == 0:
    torch.cuda._sleep(4_000_000_000)
graph.replay()
if rank == 1:
    print("read", tensor.item())
dist.destroy_process_group()
"""
    (first, first_status), (second, second_status) = finish(start_pair(ending, tmp_path / "pair"))
    assert (first_status, second_status) == (0, 0) and "read 4.0" in second, first + second


def test_no_checkpoint_or_replay_outlives_a_fault():
    assert checkpoints.run_trials(range(9), jobs=9).problems == []


def test_those_trials_fail_if_the_stream_is_released(monkeypatch):
    monkeypatch.setenv("YALI_ON_FAILURE", "release")
    problems = checkpoints.run_trials([0, 2, 9, 18], jobs=4).problems
    assert any("differs" in problem for problem in problems) and any("wrong" in problem for problem in problems)
