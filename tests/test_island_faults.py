"""A fault on one island becomes an error on all."""

import contextlib
import os
import signal
import threading
import time
from datetime import timedelta

import mortals
import pytest
import torch
import torch.distributed as dist
from ranks import meet, new_group, on_islands, settle

pytestmark = pytest.mark.usefixtures("released")


def connected(device, timeout=600):
    group = new_group(timeout=600)
    dist.all_reduce(tensor := torch.ones(1000, device=device), group=group)
    assert tensor.eq(dist.get_world_size()).all()
    group._get_backend(torch.device(device))._set_default_timeout(timedelta(seconds=timeout))
    meet("connected")
    return group, tensor


def await_error(group, device):
    """NCCL's kernels report nothing, so a GPU call's error may come after its end."""
    backend = (group or dist.group.WORLD)._get_backend(torch.device(device))
    for _ in range(3000 * (device == "cuda")):
        backend._check()
        time.sleep(0.01)


def reduce_until_raised(tensor, group, match, **options):
    with pytest.raises(dist.DistBackendError, match=match):
        dist.all_reduce(tensor, group=group, **options)
        await_error(group, tensor.device.type)


def _mismatch(rank, size, device, odd_ranks):
    group, tensor = connected(device)
    op = dist.ReduceOp.MAX if rank in odd_ranks else dist.ReduceOp.SUM
    reduce_until_raised(tensor, group, rf"rank {odd_ranks} called all_reduce\(1000 x float32, max\)", op=op)
    meet("raised")
    dist.all_reduce(total := torch.ones(1, device=device))
    return total.item()


@pytest.mark.parametrize("odd_ranks", [[3], [2, 3]], ids=["within", "between"])
def test_a_mismatch_is_named_on_every_island_and_spares_other_groups(ranks, device, odd_ranks):
    assert ranks.run(4, _mismatch, device, odd_ranks, environment=on_islands("aabb"), timeout=60) == [4] * 4


def _no_result(rank, size, device):
    group, tensor = connected(device)
    with pytest.raises(dist.DistBackendError, match=r"called all_reduce\(1000 x float32, max\)"):
        dist.all_reduce(tensor, dist.ReduceOp.MAX if rank >= 2 else dist.ReduceOp.SUM, group)
        assert tensor.isnan().all()
        dist.all_reduce(tensor, group=group)
    meet("raised")


@pytest.mark.gpu
def test_in_the_fixed_order_a_mismatched_call_leaves_nans(ranks):
    ranks.run(4, _no_result, "cuda", environment=on_islands("aabb", YALI_FIXED_ORDER="1"), timeout=60)


def _wrong_length(rank, size, device):
    group, tensor = connected(device)
    reduce_until_raised(
        tensor.new_ones(1_000_000) if rank == 1 else tensor, group, r"rank 1 called all_reduce\(1000000 x"
    )
    meet("raised")


@pytest.mark.parametrize(
    "variables", [{}, {"YALI_FIXED_ORDER": "1"}, {"YALI_TRANSPORT": "nccl"}, {"TORCH_GLOO_LAZY_INIT": "1"}], ids=str
)
def test_a_call_of_another_length_is_named(ranks, device, variables):
    labels = "aaaa" if "YALI_TRANSPORT" in variables else "aabb"
    ranks.run(4, _wrong_length, device, environment=on_islands(labels, **variables), timeout=60)


def _wrong_splits(rank, size, device, sent):
    group, tensor = connected(device)
    splits = [[1, 1, sent if rank == 0 else 1], [8 if rank == 2 else 1, 1, 1]]
    with pytest.raises(dist.DistBackendError, match=f"rank 0 sends {4 * sent} bytes to rank 2, which expects 32"):
        dist.all_to_all_single(tensor.new_empty(sum(splits[1])), tensor[: sum(splits[0])], splits[1], splits[0], group)
        await_error(group, device)
        dist.all_reduce(tensor, group=group)  # a rank that had all it needed learns of it later
    meet("raised")


@pytest.mark.parametrize("sent", [0, 7, 9])
def test_splits_that_two_islands_disagree_on_raise_on_both(ranks, device, sent):
    ranks.run(3, _wrong_splits, device, sent, environment=on_islands("aab"), timeout=60)


def _too_long(rank, size, device):
    group, tensor = connected(device, timeout=3)
    with contextlib.suppress(dist.DistBackendError):
        if rank == 0:
            dist.send(tensor, 1, group)
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="expects 40 bytes with tag 0, but rank 0 sent 4000"):
            dist.recv(tensor[:10], 0, group)
    meet("raised")


def test_a_cpu_message_longer_than_its_receive_is_named(ranks):
    ranks.run(2, _too_long, environment=on_islands("ab"), timeout=60)


def _sender_killed(rank, size, device):
    meet("connected")
    if rank == 1:
        time.sleep(0.2)
        signal.raise_signal(signal.SIGKILL)
    with pytest.raises(dist.DistBackendError, match="rank 1 was killed"):
        dist.recv(torch.ones(1), 1)


def test_a_killed_sender_on_another_island_is_named():
    mortals.run(2, _sender_killed, environment=on_islands("ab"))


def _aborted_in_a_call(rank, size, device):
    """Whichever step the abort hits, an integer result is right or its call has failed."""
    group, _ = connected(device)
    tensor = torch.empty(8_000_000, dtype=torch.int32, device=device)
    if rank == 1:
        threading.Timer(0.2, group.abort).start()
    with pytest.raises(dist.DistBackendError, match="abort"):
        while True:
            work = dist.all_reduce(tensor.fill_(1), group=group, async_op=True)
            work.wait()
            is_right = tensor.eq(size).all().item()
            work.wait()
            assert is_right
    meet("raised")


@pytest.mark.parametrize("labels", ["aab", "aabb"])
def test_no_island_takes_a_failing_ones_data_for_a_result(ranks, device, labels):
    ranks.run(len(labels), _aborted_in_a_call, device, environment=on_islands(labels), timeout=60)


def _absent(rank, size, device, absent, match):
    group, tensor = connected(device, timeout=1)
    if rank not in absent:
        reduce_until_raised(tensor, group, match)
    meet("raised")


@pytest.mark.parametrize(
    ("absent", "match"),
    [([3], "timed out waiting for rank 3 "), ([2, 3], "timed out waiting for (ranks 2, 3|rank [23] or its island)")],
)
def test_a_timeout_names_the_absent_rank_or_its_island(ranks, device, absent, match):
    ranks.run(4, _absent, device, absent, match, environment=on_islands("aabb"), timeout=60)


def _aborted(rank, size, device):
    group, tensor = connected(device)
    if rank == 3:
        time.sleep(0.2)
        group.abort()
    else:
        reduce_until_raised(tensor, group, "rank 3 aborted the group")
    meet("raised")


def test_an_abort_reaches_every_island(ranks, device):
    ranks.run(4, _aborted, device, environment=on_islands("aabb"), timeout=60)


def _unanswered(rank, size, device):
    group, tensor = connected(device, timeout=3)
    dist.send(tensor, 1, group) if rank == 0 else dist.recv(tensor, 0, group)
    settle(device)
    if rank == 1:
        with pytest.raises(dist.DistBackendError, match="rank 1 timed out waiting for rank 0 to send 4000 bytes"):
            dist.recv(tensor, 0, group)
            await_error(group, device)
    meet("raised")


def test_a_message_across_islands_has_a_deadline(ranks, device):
    ranks.run(2, _unanswered, device, environment=on_islands("ab"), timeout=60)


def _killed(rank, size, device):
    dist.all_reduce(tensor := torch.ones(1000, device=device))
    settle(device)
    meet("connected")
    if rank == size - 1:
        time.sleep(0.2)
        signal.raise_signal(signal.SIGKILL)
    reduce_until_raised(tensor, None, f"rank {size - 1} was killed")


@pytest.mark.parametrize(("labels", "lazy"), [("aabb", "0"), ("aab", "0"), ("aab", "1")])
def test_a_killed_rank_is_named_on_every_island(device, labels, lazy):
    results = mortals.run(len(labels), _killed, device, environment=on_islands(labels, TORCH_GLOO_LAZY_INIT=lazy))
    assert results == [None] * (len(labels) - 1) + [mortals.Silent(-signal.SIGKILL)]


def _stopped(rank, size, device):
    group, tensor = connected(device, timeout=4)
    if rank == 3:
        signal.raise_signal(signal.SIGSTOP)
    reduce_until_raised(tensor, group, "timed out waiting for rank 3 ")


@pytest.mark.gpu
def test_a_stopped_rank_is_named_on_every_island():
    mortals.run(4, _stopped, "cuda", not_awaited=[3], environment=on_islands("aabb"))


def _interrupted(rank, size, device):
    dist.barrier()
    if rank == 0:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises((KeyboardInterrupt, dist.DistBackendError)):
            try:
                dist.barrier()
            finally:
                time.sleep(0.1)
    meet("interrupted")
    with pytest.raises(dist.DistBackendError, match="rank 0 aborted the group"):
        dist.recv(torch.ones(1), 1 - rank)


def test_ctrl_c_ends_a_wait_for_another_island():
    mortals.run(2, _interrupted, environment=on_islands("ab"))


def _leaves_at_once(rank, size, device):
    if rank == 0:
        dist.irecv(torch.ones(1), 0, tag=5)  # never answered
    dist.broadcast(tensor := torch.full((3_000_000,), float(rank)), 0)
    return tensor.max().item()


def test_a_rank_may_leave_after_its_last_call():
    assert mortals.run(4, _leaves_at_once, environment=on_islands("aabb")) == [0] * 4
