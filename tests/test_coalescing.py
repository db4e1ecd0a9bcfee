"""The coalesced calls, and sparse tensors."""

import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import meet
from reference import assert_same_result, operator, random_values, reduce
from torch.distributed.distributed_c10d import _coalescing_manager

SHAPES = [(3, torch.float32), (0, torch.float32), (70_001, torch.float32)]

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def _managed(rank, size, device, names_device, async_ops):
    inputs = [[random_values(size * count, dtype, seed) for seed in range(size)] for count, dtype in SHAPES]
    where = torch.empty(0, device=device).device if names_device else None

    def coalesced(call, outputs):
        with _coalescing_manager(device=where, async_ops=async_ops) as manager:
            for output, values in zip(outputs, inputs, strict=True):
                call(output, values[rank].to(device, copy=True))
        manager.wait()
        return zip(outputs, inputs, strict=True)

    def blanks(factor):
        return [torch.empty(factor * count, dtype=dtype, device=device) for count, dtype in SHAPES]

    for output, values in coalesced(lambda output, mine: dist.all_reduce(output.copy_(mine)), blanks(size)):
        assert_same_result(output, reduce(values))
    for output, values in coalesced(dist.all_gather_into_tensor, blanks(size * size)):
        assert_same_result(output, torch.cat(values))
    for output, values in coalesced(dist.reduce_scatter_tensor, blanks(1)):
        assert_same_result(output, reduce(values).view(size, len(output))[rank])


@pytest.mark.parametrize("names_device", [False, True])
@pytest.mark.parametrize("async_ops", [False, True])
def test_the_coalescing_manager(ranks, device, names_device, async_ops):
    ranks.run(3, _managed, device, names_device, async_ops)


def _many(rank, size, device):
    """More than one launch holds, at every alignment, and of sizes for every algorithm."""
    counts = [index**3 % 5003 for index in range(150)] + [300_001, 1_000_003]
    for dtype, name in [(torch.bfloat16, "SUM"), (torch.int16, "MAX")]:
        inputs = [random_values(sum(counts), dtype, seed) for seed in range(size)]
        whole, expected = torch.empty_like(inputs[rank], device=device), reduce(inputs, name)

        def call(whole=whole, name=name):
            dist.all_reduce_coalesced(list(whole.split(counts)), operator(name, rank))

        ways = [call] * 3
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                call()
            ways += [graph.replay] * 2
        for way in ways:
            whole.copy_(inputs[rank])
            way()
            assert_same_result(whole, expected)


@pytest.mark.parametrize("size", [2, 5])
def test_many_tensors_are_reduced_together(ranks, device, size):
    ranks.run(size, _many, device)


def _twice(rank, size, device):
    tensor = torch.ones(100_000, device=device)
    dist.all_reduce_coalesced([tensor, tensor[50_000:], tensor])
    assert tensor.unique().tolist() == [size**2, size**3]


def test_coalesced_calls_on_the_same_memory_keep_their_order(ranks, device):
    ranks.run(3, _twice, device)


def _launches(rank, size, device):
    tensors = [torch.ones(4096, device=device) for _ in range(100)]
    dist.all_reduce_coalesced(tensors)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        dist.all_reduce_coalesced(tensors)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if re.search(r"yali::.*(?<!gate)(?<!history)_kernel", event.name)]
    assert len(names) == 1 and all(tensor.eq(size**2).all() for tensor in tensors), names


@pytest.mark.gpu
def test_a_coalesced_call_is_one_launch(ranks):
    ranks.run(2, _launches, "cuda")


def _mixed(rank, size, device):
    shared, theirs = (torch.full((100_000,), float(rank), device=device) for _ in range(2))
    with _coalescing_manager(device=shared.device, async_ops=True) as manager:
        dist.isend(theirs.clone(), 1 - rank)
        dist.broadcast(shared, 1, async_op=True)
        dist.irecv(theirs, 1 - rank)
    manager.wait()
    assert shared.eq(1).all() and theirs.eq(1 - rank).all()


def test_messages_and_collectives_can_be_coalesced_together(ranks, device):
    ranks.run(2, _mixed, device)


def _joined(rank, size, device):
    tensors = [torch.full((3,), float(rank + index), device=device) for index in range(4)]
    dist.all_reduce(torch.ones(1, device=device))
    meet("set up")
    time.sleep(0.2 * rank)
    with _coalescing_manager(device=tensors[0].device, async_ops=True) as manager:
        for tensor in tensors:
            dist.broadcast(tensor, 1, async_op=True)
    (work,) = manager.works
    assert [tensor.tolist() for tensor in work.get_future().wait()] == [[1 + index] * 3 for index in range(4)]
    assert work.get_future_result().wait() == 0


def test_coalesced_calls_have_one_future(ranks, device):
    ranks.run(2, _joined, device)


def _one_deadline(rank, size, device):
    """Each part ends within the time given, and the whole does not."""
    tensor = torch.ones(1)
    if rank == 1:
        for _ in range(4):
            time.sleep(0.4)
            dist.broadcast(tensor, 0)
        return
    with _coalescing_manager(device=tensor.device, async_ops=True) as manager:
        for _ in range(4):
            dist.broadcast(tensor, 0, async_op=True)
    with pytest.raises(dist.DistBackendError, match="timed out"):
        manager.works[0].wait(timedelta(seconds=0.7))
    manager.wait()


def test_waiting_for_coalesced_calls_has_one_deadline(ranks):
    ranks.run(2, _one_deadline)


def _lists(rank, size, device):
    tensors = [torch.full(shape, rank + 1.0, device=device) for shape in [(2, 3), (5,)]]
    gathered = [[torch.empty_like(tensor) for tensor in tensors] for _ in range(size)]
    dist.all_gather_coalesced(gathered, tensors)
    assert all(tensor.eq(peer + 1).all() for peer in range(size) for tensor in gathered[peer])
    result = dist.all_reduce_coalesced(tensors, dist.ReduceOp.MAX, async_op=True).wait()
    assert [tensor.unique().tolist() for tensor in result] == [[size], [size]]


def test_the_calls_that_take_lists(ranks, device):
    ranks.run(3, _lists, device)


def sparse_of(rank, shape, sparse_dims):
    """Rank 0 has no entries, and the others have some twice."""
    generator = torch.Generator().manual_seed(rank)
    indices = torch.stack([torch.randint(extent, (4 * rank,), generator=generator) for extent in shape[:sparse_dims]])
    values = torch.randn(4 * rank, *shape[sparse_dims:], generator=generator)
    once = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True).coalesce()
    return torch.sparse_coo_tensor(
        once.indices().repeat(1, 2), torch.cat([once.values()] * 2), shape, check_invariants=True
    )


def _sparse(rank, size, device):
    for shape, sparse_dims, name in [((12, 3), 1, "SUM"), ((4, 5), 2, "AVG"), ((10**6,), 1, "SUM")]:
        inputs = [sparse_of(peer, shape, sparse_dims) for peer in range(size)]
        tensor = inputs[rank].clone().to(device)
        (result,) = dist.all_reduce(tensor, operator(name, rank), async_op=True).get_future().wait()
        assert result is tensor or result._values().data_ptr() == tensor._values().data_ptr()
        assert tensor.is_coalesced()
        assert_same_result(tensor.to_dense(), reduce([values.to_dense() for values in inputs], name), str(shape))
    dist.all_reduce(nothing := sparse_of(0, (3, 2), 1).to(device))
    assert nothing._nnz() == 0


def test_a_sparse_allreduce_has_the_bits_of_the_dense_one(ranks, device):
    ranks.run(4, _sparse, device)


def _sparse_shapes(rank, size, device):
    with pytest.raises(dist.DistBackendError, match=rf"shape \[{5 + rank}, 2\] .* rank {1 - rank} on another shape"):
        dist.all_reduce(sparse_of(1, (5 + rank, 2), 1).to(device))


def test_sparse_tensors_of_different_shapes_raise_on_every_rank(ranks, device):
    ranks.run(2, _sparse_shapes, device)
