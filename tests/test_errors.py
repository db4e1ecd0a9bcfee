"""Bad arguments, mismatched calls, timeouts and aborts."""

import resource
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import meet, new_group, settle

Op = dist.ReduceOp


def _refusals(rank, size, device):
    def tensor(dtype=torch.float32, count=4):
        return torch.ones(count, device=device).to(dtype)

    backend = dist.group.WORLD._get_backend(torch.device(device))
    freed = tensor()
    freed.untyped_storage().resize_(0)
    refusals = {
        "cannot reduce float32 with band": lambda: dist.all_reduce(tensor(), Op.BAND),
        "cannot reduce bfloat16 with bxor": lambda: dist.all_reduce(tensor(torch.bfloat16), Op.BXOR, async_op=True),
        "cannot reduce bool with avg": lambda: dist.all_reduce(tensor(torch.bool), Op.AVG),
        "int32 with premul_sum": lambda: dist.all_reduce(tensor(torch.int32), dist._make_nccl_premul_sum(2.0)),
        "complex numbers with max": lambda: dist.group.WORLD.allreduce(tensor(torch.complex64), Op.MAX),
        "cannot reduce tensors of Float8_e8m0fnu": lambda: dist.all_reduce(tensor(torch.float8_e8m0fnu)),
        "dense tensors.*layout Sparse": lambda: backend.broadcast(tensor().to_sparse(), 0),
        "expanded tensor": lambda: dist.all_reduce(tensor(count=1).expand(4)),
        "storage has been freed": lambda: dist.all_reduce(freed),
        "one tensor per rank, not 2": lambda: dist.group.WORLD.allreduce([tensor(), tensor()]),
        "root 7 is not one of the group's 2 ranks": lambda: dist.group.WORLD.broadcast(tensor(), 7),
        "3 output tensors for 2 ranks": lambda: dist.all_gather([tensor()] * 3, tensor()),
        "input of 4 elements, but this rank's output has 5": lambda: dist.all_gather([tensor(count=5)] * 2, tensor()),
        "output of 9 elements for 2 inputs of 4": lambda: dist.all_gather_into_tensor(tensor(count=9), tensor()),
        "input of Float and an output of Int": lambda: dist.all_gather_into_tensor(tensor(torch.int32, 8), tensor()),
        "output of 4 elements, but this rank's input has 3": lambda: dist.reduce_scatter(
            tensor(), [tensor(count=3)] * 2
        ),
        "1 input tensors for 2 ranks": lambda: dist.reduce_scatter(tensor(), [tensor()]),
        "input of 7 elements for 2 outputs of 4": lambda: dist.reduce_scatter_tensor(tensor(), tensor(count=7)),
        "root -1 is not one": lambda: dist.group.WORLD.reduce(tensor(), -1),
        "gather got 1 output tensors for 2 ranks": lambda: dist.gather(tensor(), [tensor()], 0),
        r"input of shape \[2, 2\], but .* shape \[4\]": lambda: dist.scatter(tensor(), [tensor().view(2, 2)] * 2, 0),
        "only on its root, rank 1": lambda: dist.group.WORLD.gather([tensor()] * 2, tensor(), 1),
        "3 rows, which do not divide among 2": lambda: dist.all_to_all_single(tensor(count=3), tensor(count=3)),
        "3 input splits for 2 ranks": lambda: dist.all_to_all_single(tensor(), tensor(), None, [1, 1, 2]),
        r"output splits \[5, -1\], .* 4 rows": lambda: dist.all_to_all_single(tensor(), tensor(), [5, -1]),
        r"input splits \[2, 1\], .* 4 rows": lambda: dist.all_to_all_single(tensor(), tensor(), None, [2, 1]),
        "send 2 elements to itself, but receive 3": lambda: dist.all_to_all_single(tensor(), tensor(count=4), [3, 1]),
        "all_to_all got 1 output tensors": lambda: dist.all_to_all([tensor()], [tensor()] * 2),
        "peer 2 is not one": lambda: dist.group.WORLD.send([tensor()], 2, 0),
        "recv cannot write to an expanded": lambda: dist.recv(tensor(count=1).expand(4), 1),
        "1 outputs for 2 inputs": lambda: dist.group.WORLD.allgather_into_tensor_coalesced([tensor()], [tensor()] * 2),
    }
    if device == "cuda":
        refusals["needs a source rank"] = lambda: dist.recv(tensor())
        refusals["input on cuda:. and an output on cpu"] = lambda: dist.all_gather([torch.ones(4)] * 2, tensor())
    for message, call in refusals.items():
        if rank == 0:  # alone, which shows that nothing was sent
            with pytest.raises((ValueError, TypeError), match=message):
                call()
        dist.all_reduce(good := tensor())
        assert good.eq(size).all()


def test_a_bad_call_is_refused_at_once_and_the_group_goes_on(ranks, device):
    ranks.run(2, _refusals, device)


def _second_gpu(rank, size, device):
    dist.all_reduce(torch.ones(1, device="cuda:0"))
    with pytest.raises(ValueError, match=r"on cuda:1, but rank 0 of this group uses cuda:0"):
        dist.all_reduce(torch.ones(1, device="cuda:1"))
    settle(device)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_is_refused(ranks):
    ranks.run(1, _second_gpu, "cuda")


USUAL = "all_reduce(77 x float32, sum)"
ODD_CALLS = {
    "all_reduce(5000011 x float32, sum)": lambda tensor: dist.all_reduce(tensor.new_ones(5_000_011)),
    "all_reduce(0 x float32, sum)": lambda tensor: dist.all_reduce(tensor[:0]),
    "all_reduce(77 x int32, sum)": lambda tensor: dist.all_reduce(tensor.int()),
    "all_reduce(77 x float32, max)": lambda tensor: dist.all_reduce(tensor, Op.MAX),
    "broadcast(77 x float32, root 1)": lambda tensor: dist.broadcast(tensor, 1),
}


def _mismatch(rank, size, device, odd):
    tensor = torch.ones(77, device=device)
    with pytest.raises(dist.DistBackendError) as raised:
        ODD_CALLS[odd](tensor) if rank == 1 else dist.all_reduce(tensor)
        settle(device)
    assert device == "cpu" or rank == 1 or tensor.isnan().all()
    return str(raised.value)


@pytest.mark.parametrize("odd", ODD_CALLS)
def test_a_mismatch_raises_on_every_rank_and_names_both_calls(ranks, device, odd, released):
    for message in ranks.run(2, _mismatch, device, odd):
        assert f"rank 1 called {odd}" in message and f"rank 0 called {USUAL}" in message


def _near_miss(rank, size, device, what):
    tensor = torch.ones(409_600 if what == "count" and rank == 2 else 409_598, device=device)
    with pytest.raises(dist.DistBackendError) as raised:
        dist.broadcast(tensor, 1 if what == "root" and rank == 2 else 0)
        settle(device)
    return str(raised.value)


@pytest.mark.parametrize(("what", "odd"), [("count", "409600 x float32, root 0"), ("root", "409598 x float32, root 1")])
def test_a_slight_mismatch_raises_on_all_four_ranks(ranks, device, what, odd):
    for message in ranks.run(4, _near_miss, device, what):
        assert f"rank 2 called broadcast({odd})" in message and "called broadcast(409598 x float32, root 0)" in message


def _absent_rank(rank, size, device, count, connected):
    group = new_group(timeout=1)
    tensor = torch.ones(count, device=device)
    if connected:
        meet("ready")
        dist.all_reduce(tensor, group=group)
    if rank != 2:
        start = time.monotonic()
        with pytest.raises(dist.DistBackendError, match=r"timed out.* waiting for rank 2\b"):
            dist.all_reduce(tensor, group=group, async_op=True).wait(timedelta(seconds=20))
        assert time.monotonic() - start > 0.5
        assert device == "cpu" or not connected or tensor.isnan().all()
        with pytest.raises(dist.DistBackendError, match="timed out"):
            dist.all_reduce(tensor, group=group)
    meet("failed")
    if rank == 2 and connected:
        with pytest.raises(dist.DistBackendError, match="timed out before this rank made the call"):
            dist.all_reduce(tensor, group=group, async_op=True).wait(timedelta(seconds=20))
    dist.all_reduce(tensor.fill_(1))
    assert tensor.eq(size).all()


@pytest.mark.parametrize(("count", "connected"), [(4, False), (4, True), (40_000, True), (3_000_000, True)])
def test_a_wait_ends_at_the_timeout_and_names_the_absent_rank(ranks, device, count, connected, released):
    ranks.run(3, _absent_rank, device, count, connected)


def _absent_at_creation(rank, size, device):
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="waiting for ranks 1, 2"):
            new_group(timeout=0.3)
    meet("failed")


def test_creating_a_group_ends_at_the_timeout(ranks):
    ranks.run(3, _absent_at_creation)


def _failed_future(rank, size, device):
    group = new_group(timeout=1)
    if rank == 0:
        with pytest.raises(RuntimeError, match="waiting for rank 1"):
            dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
    meet("failed")


def test_a_cpu_future_carries_the_error(ranks):
    ranks.run(2, _failed_future)


def _abort(rank, size, device):
    dist.all_reduce(tensor := torch.ones(4, device=device))
    settle(device)
    dist.barrier()
    if rank == 0:
        threading.Timer(0.2, dist.group.WORLD.abort).start()
    if rank != 2:
        with pytest.raises(dist.DistBackendError, match="rank 0 aborted the group"):
            dist.all_reduce(tensor)
            settle(device)
    meet("failed")


def test_an_abort_ends_the_waits_of_every_rank(ranks, device):
    ranks.run(3, _abort, device)


def _idle_abort(rank, size, device):
    dist.all_reduce(tensor := torch.ones(4, device=device))
    settle(device)
    dist.barrier()
    meet("idle")
    if rank == 0:
        dist.group.WORLD.abort()
    with pytest.raises(dist.DistBackendError, match="rank 0 aborted the group"):
        dist.all_reduce(tensor)
        settle(device)


def test_an_abort_between_calls_reaches_the_peers(ranks, device):
    ranks.run(2, _idle_abort, device)


def _lost_call(rank, size, device):
    dist.barrier()
    meet("connected")
    # No memory can be had for this tensor's contiguous copy.
    first = torch.ones(2**21).as_strided((2**19,) * 3, (1, 1, 1)) if rank == 0 else torch.ones(4)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in (first, torch.ones(4))]
    with pytest.raises(RuntimeError, match="allocate" if rank == 0 else "rank 0 aborted"):
        works[0].wait()
    with pytest.raises(dist.DistBackendError, match="rank 0 aborted"):
        works[1].wait()


def test_a_queued_call_that_fails_locally_is_not_replaced_by_the_next(ranks):
    ranks.run(2, _lost_call)


def _cannot_allocate(rank, size, device):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if rank == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(dist.DistBackendError, match=r"rank 1: cannot allocate \d+ bytes .* 100000 .*ulimit -f"):
            dist.all_reduce(torch.ones(1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_all_ranks_hear_why_one_could_not_set_up(ranks):
    ranks.run(3, _cannot_allocate)
