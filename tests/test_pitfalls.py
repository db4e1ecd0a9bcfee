"""Faults that users of other libraries have met. The rest of them are among the tests of each call."""

import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, meet
from reference import assert_same_bits, assert_same_result, reduce


def _columns(rank, size, device):
    def matrix(owner):
        return torch.arange(15.0, device=device).view(5, 3) + 100 * owner

    total = sum(matrix(owner)[:, 1] for owner in range(size))
    parts = [matrix(10 + peer)[:, 2] for peer in range(size)]
    for call, column in [
        (dist.all_reduce, total),
        (lambda column: dist.broadcast(column, 2), matrix(2)[:, 1]),
        (lambda column: dist.reduce(column, 3), total if rank == 3 else matrix(rank)[:, 1]),
        (lambda column: dist.scatter(column, parts if rank == 1 else None, 1), parts[rank]),
    ]:
        actual, expected = matrix(rank), matrix(rank)
        call(actual[:, 1])
        expected[:, 1] = column
        assert torch.equal(actual, expected)


def test_a_matrix_column_is_changed_and_its_neighbours_are_not(ranks, device):
    ranks.run(4, _columns, device)


def _average(rank, size, device):
    output, whole = torch.empty(2, device=device), torch.full((8,), rank + 1.0, device=device)
    with pytest.raises(ValueError, match="float32 with bor"):
        dist.reduce_scatter_tensor(output, whole, dist.ReduceOp.BOR)
    dist.reduce_scatter_tensor(output, whole, dist.ReduceOp.AVG)
    return output.tolist()


def test_reduce_scatter_applies_its_operator_or_refuses_it(ranks, device):
    assert ranks.run(4, _average, device) == [[2.5, 2.5]] * 4


def _empty(rank, size, device):
    nothing = torch.empty(1, 0, 2, device=device)
    each, whole = [nothing.clone() for _ in range(size)], nothing.new_empty(size, 0, 2)
    dist.all_reduce(nothing)
    dist.reduce(nothing, 1)
    dist.broadcast(nothing, 2)
    dist.all_gather(each, nothing)
    dist.all_gather_into_tensor(whole, nothing)
    dist.reduce_scatter(nothing, each)
    dist.reduce_scatter_tensor(nothing, whole)
    dist.gather(nothing, each if rank == 3 else None, 3)
    dist.scatter(nothing, each if rank == 0 else None, 0)
    dist.all_to_all(each, each)
    dist.all_to_all_single(whole, whole)
    dist.all_reduce(total := torch.tensor(rank + 1.0, device=device))
    return total.item()


def test_every_collective_takes_empty_tensors(ranks, device):
    assert ranks.run(4, _empty, device) == [10] * 4


def _huge_split(rank, size, device):
    count, period = 2**31 + 5, 251 * 2**18
    pattern = torch.arange(251, dtype=torch.uint8, device=device).repeat(2**18)
    sent = pattern.repeat(count // period + 1)[:count] if rank == 0 else pattern[:0]
    received = pattern.new_empty(count * rank)
    dist.all_to_all_single(received, sent, [count * rank, 0], [0, len(sent)])
    return sum(len(part) for part in received.split(period) if torch.equal(part, pattern[: len(part)]))


def test_a_split_of_more_than_two_to_the_31_elements(ranks, device):
    assert ranks.run(2, _huge_split, device) == [0, 2**31 + 5]


def _one_row(rank, size, device):
    for dtype in (torch.float32, torch.bfloat16):
        rows = [torch.randn(12, generator=torch.Generator().manual_seed(peer)).to(dtype) for peer in range(size)]
        expected = reduce(rows)
        for count in (1, 16, 2048, 8192, 32_768, 262_144):
            batch = rows[rank].to(device).repeat(count, 1)
            dist.reduce_scatter_tensor(share := batch.new_empty(count * 12 // size), batch.view(-1))
            dist.all_gather_into_tensor(in_two_calls := batch.new_empty(count * 12), share)
            dist.reduce(at_root := batch.clone(), 0)
            dist.all_reduce(batch)
            for result in (batch, in_two_calls.view(count, 12), *([at_root] if rank == 0 else [])):
                assert_same_bits(result, expected.expand(count, 12), f"{count} rows of {dtype}")


def test_a_row_has_the_same_bits_alone_in_a_batch_and_by_any_collective(ranks, device):
    ranks.run(4, _one_row, device)


def _sentinels(rank, size, device):
    """Values that other libraries use to mark data that has not arrived."""
    bits = torch.tensor([-(2**31), -(2**31) + 1, -1, 0x7FC00000, 0, 0x7FFFFFFF], dtype=torch.int32)
    for count in (1, 20_000, 300_000):
        for values in (bits.repeat(count), bits.view(torch.float32).repeat(count)):
            dist.all_reduce(total := values.to(device, copy=True))
            assert_same_result(total, reduce([values] * size))
            dist.all_gather_into_tensor(gathered := total.new_empty(size * len(values)), values.to(device))
            assert_same_bits(gathered, values.repeat(size))


def test_no_value_is_mistaken_for_a_flag(ranks, device):
    ranks.run(4, _sentinels, device)


def _late_peer(rank, size, device):
    dist.all_reduce(first := torch.ones(1000, device=device))
    torch.cuda.synchronize()
    meet("set up")
    if rank == 1:
        time.sleep(2)
    works = [dist.all_reduce(first, async_op=True)]
    works.append(dist.all_reduce(second := torch.ones(1_000_000, dtype=torch.int16, device=device), async_op=True))
    for work in works:
        work.wait()
    assert first.eq(4).all() and second.eq(2).all()


@pytest.mark.gpu
def test_a_kernel_can_be_loaded_lazily_while_another_waits_for_a_peer(monkeypatch):
    monkeypatch.setenv("CUDA_MODULE_LOADING", "LAZY")
    with Ranks("spawn") as fresh:
        fresh.run(2, _late_peer, "cuda", timeout=5)


def _threads_on_one_group(rank, size, device):
    """Every call is the same, so the threads may reach the group in another order on each rank."""
    tensors = [torch.ones(200, 30_000, device=device) for _ in range(3)]
    dist.all_reduce(tensors[0][0].clone())
    if device == "cuda":
        torch.cuda.synchronize()

    def reduce_rows(tensor, async_op):
        with torch.cuda.stream(torch.cuda.Stream(tensor.device) if tensor.is_cuda else None):
            works = [dist.all_reduce(row, async_op=async_op) for row in tensor]
            for work in filter(None, works):
                work.wait()

    threads = [threading.Thread(target=reduce_rows, args=(tensor, index == 0)) for index, tensor in enumerate(tensors)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    dist.barrier()
    assert all(tensor.eq(size).all() for tensor in tensors)


def test_several_threads_can_call_one_group(ranks, device):
    ranks.run(2, _threads_on_one_group, device)
