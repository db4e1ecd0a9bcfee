"""async_op, futures, and CUDA's stream ordering and tensor lifetime."""

import random
import threading
import time
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import before_rank_0, meet, new_group

SLOW = 100_000_000  # GPU cycles: some tens of milliseconds


def _in_order(rank, size, device, returns_at_once=True):
    tensor = torch.ones(300_000, device=device)
    dist.all_reduce(tensor)
    with before_rank_0("posted") if returns_at_once else nullcontext():
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(3)]
        assert rank == 0 or not returns_at_once or not works[0].is_completed()
    dist.all_reduce(tensor)
    assert all(work.wait() for work in works)
    assert tensor.eq(size**5).all()
    assert works[0].result()[0].data_ptr() == tensor.data_ptr()
    assert works[-1].is_completed()


def test_asynchronous_calls_return_at_once_and_run_in_order(ranks, device):
    ranks.run(3, _in_order, device)


def _callbacks(rank, size, device):
    def reduce_again(future):
        return dist.all_reduce(future.value()[0] + 1, async_op=True).get_future().wait()[0]

    futures = [
        dist.all_reduce(torch.full((10,), float(value), device=device), async_op=True).get_future().then(reduce_again)
        for value in range(50)
    ]
    for value, future in enumerate(futures):
        assert future.wait().eq((value * size + 1) * size).all()


def test_a_future_callback_can_make_a_call_and_wait_for_it(ranks, device):
    ranks.run(2, _callbacks, device)


def _callback_waits_for_a_later_call(rank, size, device, how):
    group, tensors = new_group(timeout=2), [torch.ones(1), torch.full((1,), 5.0)]
    dist.barrier(group)
    with before_rank_0("attached"):
        first, second = (dist.all_reduce(tensor, group=group, async_op=True) for tensor in tensors)
        future = second.get_future()
        wait = {"work": second.wait, "future": lambda: second.get_future().wait(), "earlier future": future.wait}[how]
        chained = first.get_future().then(lambda _: wait()) if rank == 1 else None
    if how == "earlier future":
        with pytest.raises(RuntimeError, match=r"callback has held up|timed out"):
            (chained or second).wait()
        return meet("failed")
    (chained or second).wait()
    dist.all_reduce(tensors[0], group=group)
    assert [tensor.item() for tensor in tensors] == [4, 10]


@pytest.mark.parametrize("how", ["work", "future", "earlier future"])
def test_a_cpu_callback_that_waits_for_a_later_call_never_hangs(ranks, how):
    ranks.run(2, _callback_waits_for_a_later_call, "cpu", how)


def _early_result(rank, size, device):
    dist.all_reduce(tensor := torch.ones(4, device=device))
    time.sleep(0.3 * rank)
    return dist.all_reduce(tensor, async_op=True).result()[0].tolist()


def test_a_result_that_is_asked_for_early_is_the_sum(ranks, device):
    assert ranks.run(2, _early_result, device) == [[4] * 4] * 2


def _outcomes(rank, size, device):
    group, tensor = new_group(timeout=1), torch.ones(4, device=device)
    meet("made")
    outcomes = [dist.all_reduce(tensor, group=group, async_op=True).get_future_result().wait()]
    message = dist.isend(tensor, 1, group) if rank == 0 else dist.irecv(tensor, 0, group)
    future = message.get_future_result()
    message.wait()
    outcomes.append(future.wait())
    if rank == 0:
        outcomes.append(dist.all_reduce(tensor, group=group, async_op=True).get_future_result().wait())
    meet("failed")
    return outcomes


def test_a_future_result_says_how_the_call_ended(ranks, device):
    success, timeout = 0, 1  # c10d's WorkResult
    assert ranks.run(2, _outcomes, device) == [[success, success, timeout], [success, success]]


def _barrier_beside_a_saver(rank, size, device):
    """The ranks order the two threads' calls differently, as with async_save."""
    dist.all_reduce(torch.ones(1, device=device))
    total = torch.ones(1)
    saver = threading.Timer(0.3 * rank, dist.all_reduce, [total])
    saver.start()
    time.sleep(0.15)
    dist.barrier()
    saver.join()
    return total.item()


@pytest.mark.gpu
def test_a_barrier_of_a_gpu_job_is_apart_from_another_threads_cpu_calls(ranks):
    assert ranks.run(2, _barrier_beside_a_saver, "cuda") == [2, 2]


def _wait_with_timeout(rank, size, device):
    tensor = torch.ones(1, device=device)
    dist.all_reduce(tensor)
    with before_rank_0("gave up"):
        work = dist.all_reduce(tensor, async_op=True)
        if rank != 0:
            with pytest.raises(dist.DistBackendError, match="timed out after 50 ms"):
                work.wait(timedelta(milliseconds=50))
    work.wait(timedelta(seconds=20))
    assert work.is_completed() and tensor.item() == 4


def test_wait_with_a_timeout_raises_and_can_be_repeated(ranks, device):
    ranks.run(2, _wait_with_timeout, device)


def _never_waited(rank, size, device):
    tensor = torch.ones(100_000, device=device)
    dist.all_reduce(tensor.clone(), async_op=True).get_future().then(lambda future: future.value())
    dist.all_reduce(tensor, async_op=True)
    dist.destroy_process_group()
    assert tensor.eq(size).all()


def test_destroying_a_group_lets_its_calls_finish(ranks, device):
    ranks.run(2, _never_waited, device)


def _threads(rank, size, device):
    def work(group, scale, results):
        # On one stream, the two groups' kernels could queue in opposite orders on two ranks.
        with torch.cuda.stream(torch.cuda.Stream(place)) if device == "cuda" else nullcontext():
            for value in range(300):
                tensor = torch.full((5000,), float(value * scale), device=place)
                dist.all_reduce(tensor, group=group)
                results.append(tensor.eq(value * scale * size).all().item())

    # This also loads PyTorch's kernels, which would otherwise wait for the other thread's collective.
    place = torch.full((5000,), 1.0, device=device).eq(1).all().device
    results = []
    threads = [threading.Thread(target=work, args=(new_group(), scale, results)) for scale in (1, -3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 600


def test_two_threads_with_a_group_each(ranks, device):
    ranks.run(2, _threads, device)


def _host_moves_on(rank, size, device):
    small, large = (torch.ones(count, device=device) for count in (10, 5_000_000))
    never_used = torch.ones(10, dtype=torch.int16, device=device)
    gathered = torch.empty(size * 10, device=device)
    dist.all_reduce(small)
    torch.cuda.synchronize()
    with before_rank_0("queued"):
        dist.all_reduce(small)
        dist.all_reduce(large, async_op=True).wait()
        dist.all_reduce(never_used, dist.ReduceOp.BXOR)
        dist.broadcast(large, 0)
        dist.all_gather_into_tensor(gathered, small)
    assert gathered.eq(size * size).all() and large.eq(size).all() and never_used.eq(1).all()


@pytest.mark.gpu
def test_after_the_first_call_the_host_does_not_wait_for_peers(ranks):
    ranks.run(3, _host_moves_on, "cuda")


def _set_up_beside_a_spinning_kernel(rank, size, device):
    first, second = torch.ones(10, device=device), torch.ones(10, device=device)
    dist.all_reduce(first)
    group = new_group()
    torch.cuda.synchronize()
    if rank == 1:
        work = dist.all_reduce(first, async_op=True)
    dist.all_reduce(second, group=group)
    if rank == 0:
        work = dist.all_reduce(first, async_op=True)
    work.wait()
    assert first.eq(4).all() and second.eq(2).all()


@pytest.mark.gpu
def test_a_group_sets_itself_up_while_another_group_waits(ranks):
    ranks.run(2, _set_up_beside_a_spinning_kernel, "cuda", timeout=10)


def _stream_order(rank, size, device):
    tensor = torch.zeros(1_000_000, device=device)
    dist.all_reduce(tensor)
    for use_future in (False, True):
        producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(producer):
            torch.cuda._sleep(SLOW * (1 + rank))
            work = dist.all_reduce(tensor.fill_(rank + 1), async_op=True)
        with torch.cuda.stream(consumer):
            work.get_future().wait() if use_future else work.wait()
            assert tensor.eq(3).all()
            tensor.zero_()


@pytest.mark.gpu
def test_a_call_follows_the_current_stream_and_a_wait_orders_the_waiting_one(ranks):
    ranks.run(2, _stream_order, "cuda")


def _alternating_streams(rank, size, device):
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    values = torch.arange(10_000, device=device).float().unsqueeze(1).repeat(1, 64)
    expected = values * size
    torch.cuda.synchronize()
    delays = random.Random(rank)
    for index, row in enumerate(values):
        with torch.cuda.stream(streams[index % 2]):
            if delays.random() < 0.05:
                torch.cuda._sleep(200_000)
            dist.all_reduce(row)
    torch.cuda.synchronize()
    assert torch.equal(values, expected)


@pytest.mark.gpu
def test_calls_on_alternating_streams_keep_the_hosts_order(ranks):
    ranks.run(4, _alternating_streams, "cuda")


def _dropped_tensor(rank, size, device, wait_on_side_stream):
    count = 1_000_000
    dist.all_reduce(torch.ones(count, device=device))
    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    with before_rank_0("reallocated"):
        tensor = torch.full((count,), 5.0, device=device)
        work = dist.all_reduce(tensor, async_op=True)
        if wait_on_side_stream:
            with torch.cuda.stream(side):
                work.wait()
        del tensor, work
        fresh = [torch.ones(count, device=device) for _ in range(4)]
    torch.cuda.synchronize()
    assert all(tensor.eq(1).all() for tensor in fresh)


@pytest.mark.gpu
@pytest.mark.parametrize("wait_on_side_stream", [False, True])
def test_a_dropped_tensor_is_not_reused_while_its_call_runs(ranks, wait_on_side_stream):
    ranks.run(2, _dropped_tensor, "cuda", wait_on_side_stream)


def _reused_at_once(rank, size, device):
    dist.all_reduce(torch.ones(1, device=device))
    torch.cuda.synchronize()
    with before_rank_0("reallocated"):
        tensor = torch.ones(50_000_000, device=device)
        address = tensor.data_ptr()
        dist.all_reduce(tensor, async_op=True).wait()
        del tensor
        assert torch.ones(50_000_000, device=device).data_ptr() == address
    meet("done")


@pytest.mark.gpu
def test_after_a_wait_the_same_stream_can_reuse_the_memory_at_once(ranks):
    ranks.run(2, _reused_at_once, "cuda")


def _late_future(rank, size, device):
    first, second = torch.ones(2, 5, device=device)
    dist.all_reduce(first.clone())
    works = [dist.all_reduce(first, async_op=True)]
    with before_rank_0("the first has ended"):
        works.append(dist.all_reduce(second, async_op=True))
        assert works[0].get_future().wait()[0].tolist() == [size] * 5
    works[1].wait()
    assert second.tolist() == [size] * 5


@pytest.mark.gpu
def test_a_future_that_is_asked_for_late_waits_for_no_later_call(ranks):
    ranks.run(2, _late_future, "cuda")
