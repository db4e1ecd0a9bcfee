"""Broadcast, allgather, barrier and sub-groups."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import before_rank_0, new_group, on_islands, store
from reference import SIZES, assert_same_bits, random_bits

DTYPES = [torch.float32, torch.bfloat16, torch.complex64, torch.float8_e4m3fn, torch.bool]


def _broadcast(rank, size, device):
    for seed, nbytes in enumerate([0, *SIZES[device]]):
        for root in range(size):
            dtype = DTYPES[(seed + root) % len(DTYPES)]
            count = nbytes // dtype.itemsize + root % 2
            message = random_bits(count, dtype, seed)
            expected = random_bits(count + 4, dtype, 100 + rank)
            window = slice(rank % 3, rank % 3 + count)
            buffer = expected.to(device, copy=True)
            if rank == root:
                buffer[window] = message
            dist.broadcast(buffer[window], root)
            expected[window] = message
            assert_same_bits(buffer, expected, f"{count} x {dtype} from {root}")


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_broadcast_keeps_every_bit_from_every_root(ranks, device, size):
    ranks.run(size, _broadcast, device)


def _allgather(rank, size, device):
    for dtype, nbytes in zip(DTYPES, [0, *SIZES[device]], strict=False):
        count = nbytes // dtype.itemsize
        parts = [random_bits(count, dtype, seed) for seed in range(size)]
        whole = torch.empty(size * count, dtype=dtype, device=device)
        dist.all_gather_into_tensor(whole, parts[rank].to(device))
        assert_same_bits(whole, torch.cat(parts), f"{count} x {dtype}")

        whole = random_bits(size * count, dtype, 100).to(device)
        mine = whole[rank * count : (rank + 1) * count].copy_(parts[rank])
        dist.all_gather_into_tensor(whole, mine)
        assert_same_bits(whole, torch.cat(parts), f"{count} x {dtype} in place")

        uneven = [part[: count * peer // size] for peer, part in enumerate(parts)]
        outputs = [torch.empty_like(part, device=device) for part in uneven]
        dist.all_gather(outputs, uneven[rank].to(device))
        assert_same_bits(torch.cat(outputs), torch.cat(uneven), f"up to {count} x {dtype}")


@pytest.mark.parametrize("size", [1, 2, 3, 5, 8])
def test_allgather_keeps_every_bit(ranks, device, size):
    ranks.run(size, _allgather, device)


def _strided(rank, size, device):
    matrix = torch.arange(12.0, device=device).view(4, 3) + 100 * rank
    expected = matrix.clone()
    expected[:, 1] = torch.tensor([101, 104, 107, 110])
    dist.broadcast(matrix[:, 1], 1)
    assert torch.equal(matrix, expected)

    columns = torch.zeros(4, size, device=device)
    dist.all_gather(list(columns.unbind(1)), torch.tensor(rank + 1.0, device=device).expand(4))
    assert columns.tolist() == [[1, 2, 3]] * 4


def test_strided_tensors_are_moved_by_element(ranks, device):
    ranks.run(3, _strided, device)


def _input_among_the_outputs(rank, size, device):
    for count in (100, 100_000):
        whole = torch.arange(2.0 * count, device=device) + rank
        dist.all_gather(list(whole.chunk(2)), whole[count // 2 :][:count])
        expected = torch.cat([torch.arange(count, device=device) + count // 2 + peer for peer in range(size)])
        assert torch.equal(whole, expected.float())


def test_an_allgather_input_may_overlap_any_output(ranks, device):
    ranks.run(2, _input_among_the_outputs, device)


def _asynchronous_barrier(rank, size, device):
    dist.all_reduce(tensor := torch.ones(1, device=device))
    work = dist.barrier(async_op=True)
    if rank == 1:
        work.wait()
    dist.all_reduce(tensor)
    work.wait()
    assert tensor.item() == 4


def test_an_asynchronous_barrier_does_not_wait_for_later_calls(ranks, device):
    ranks.run(2, _asynchronous_barrier, device)


def _objects(rank, size, device):
    gathered = [None] * size
    dist.all_gather_object(gathered, {"rank": "x" * rank})
    return gathered


def test_objects_can_be_gathered(ranks):
    assert ranks.run(3, _objects) == [[{"rank": ""}, {"rank": "x"}, {"rank": "xx"}]] * 3


def _barrier(rank, size, device):
    dist.barrier()
    if rank == 1:
        time.sleep(0.2)
    store().add("arrived", 1)
    if device == "cuda":
        torch.cuda._sleep(200_000_000)
    dist.barrier(device_ids=[torch.cuda.current_device()] if device == "cuda" and rank == 0 else None)
    assert store().add("arrived", 0) == size
    assert device == "cpu" or torch.cuda.current_stream().query()


def test_barrier_waits_for_every_rank_and_for_the_current_stream(ranks, device):
    ranks.run(3, _barrier, device)


def _subgroups(rank, size, device):
    memberships = [[0, 1], [1, 2, 3], [0, 3], [2]]
    groups = [new_group(members) for members in memberships]
    for count in (3, 1_000_000):
        for members, group in zip(memberships, groups, strict=True):
            if rank in members:
                tensor = torch.full((count,), 2.0**rank, device=device)
                dist.all_reduce(tensor, group=group)
                assert tensor.eq(sum(2**member for member in members)).all()
                dist.broadcast(tensor.fill_(rank), members[-1], group)
                assert tensor.eq(members[-1]).all()


def test_overlapping_subgroups(ranks, device):
    ranks.run(4, _subgroups, device)


def _made_again(rank, size, device):
    shared = dist.PrefixStore("again", store())
    for round_ in range(3):
        dist.destroy_process_group()
        dist.init_process_group("yali", store=shared, rank=rank, world_size=size, timeout=timedelta(seconds=20))
        time.sleep(0.05 * rank)  # so that rank 0 would find the last round's handles
        tensor = torch.tensor([float(round_ + rank)], device=device)
        dist.all_reduce(tensor)
        assert tensor.item() == 2 * round_ + 1
        new_group([0] if round_ == 0 else [0, 1])  # the same name, with other members


def test_a_group_can_be_made_again_on_the_same_store(ranks, device):
    ranks.run(2, _made_again, device)


def _opposite_orders(rank, size, device):
    groups = [new_group(), new_group()]
    tensors = [torch.empty(4_000_000, device=device) for _ in groups]
    for group, tensor in zip(groups, tensors, strict=True):
        dist.all_reduce(tensor.fill_(1), group=group)
    with before_rank_0("posted"):
        order = [0, 1] if rank % 2 else [1, 0]
        works = [dist.all_reduce(tensors[index], group=groups[index], async_op=True) for index in order]
    for work in works:
        work.wait()
    assert all(tensor.eq(size * size).all() for tensor in tensors)


@pytest.mark.parametrize("size", [2, 8])
def test_two_groups_run_at_once_in_whatever_order_they_were_called(ranks, device, size):
    ranks.run(size, _opposite_orders, device)


def _other_types(rank, size, device):
    for count in (4, 400_000):
        sent = torch.arange(count, dtype=torch.float32, device=device)
        mine = (sent * (rank == 0)).view([torch.float32, torch.int32, torch.uint8][rank])
        dist.broadcast(mine, 0)
        dist.all_gather_into_tensor(gathered := mine.new_empty(size * len(mine)), mine)
        assert torch.equal(gathered.view(torch.float32), sent.repeat(size))


@pytest.mark.parametrize("labels", ["aaa", "aab"])
def test_ranks_that_only_move_bytes_may_differ_in_their_types(ranks, device, labels):
    ranks.run(3, _other_types, device, environment=on_islands(labels))


def _splits_on_some_ranks(rank, size, device):
    for count in (2, 200_000):
        # Rank 0 spells out even splits, rank 1 has none, and the last two have uneven ones for each other.
        splits = [count + 3 * ({rank, peer} == {2, 3}) for peer in range(size)]
        sent = torch.cat([torch.full((split,), 10 * rank + peer, device=device) for peer, split in enumerate(splits)])
        given = None if rank == 1 else splits
        dist.all_to_all_single(received := torch.empty_like(sent), sent, given, given)
        assert [part.unique().tolist() for part in received.split(splits)] == [
            [10 * peer + rank] for peer in range(size)
        ]


def test_each_rank_may_spell_out_its_splits_or_not(ranks, device):
    ranks.run(4, _splits_on_some_ranks, device)
