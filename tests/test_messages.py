"""Sends and receives."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, before_rank_0, meet, new_group, settle
from reference import assert_same_bits, random_bits
from torch.distributed.distributed_c10d import _coalescing_manager

# Around the limits of a flagged GPU message, of a whole host message and of the rings.
LENGTHS = [0, 1, 515, 32_768, 32_769, 300_001, 9_000_003]


def exchange(sent, received):
    """One batch, from lists of (tensor, peer)."""
    batch = [dist.P2POp(dist.isend, *message) for message in sent]
    batch += [dist.P2POp(dist.irecv, *message) for message in received]
    works = dist.batch_isend_irecv(batch)
    for work in works:
        work.wait()
    return works


def _there_and_back(rank, size, device):
    for index, count in enumerate(LENGTHS):
        dtype = [torch.float8_e4m3fn, torch.uint8][index % 2] if index < 5 else torch.bfloat16
        message = random_bits(count, dtype, index)
        expected = random_bits(2 * count + 2, dtype, 100 + rank)
        window = slice(1, 1 + count) if (index + rank) % 2 else slice(0, 2 * count, 2)
        buffer = expected.to(device, copy=True)
        if rank == 0:
            dist.send(message.to(device), 2)
        assert rank == 1 or dist.recv(buffer[window], 2 - rank) == 2 - rank
        if rank == 2:
            dist.send(buffer[window], 0)
        if rank != 1:
            expected[window] = message
        assert_same_bits(buffer, expected, f"{count} x {dtype}")


def test_a_pair_talks_without_the_others_and_keeps_every_bit(ranks, device):
    ranks.run(3, _there_and_back, device)


def _ring(rank, size, device):
    before, after = (rank - 1) % size, (rank + 1) % size
    for count in LENGTHS:
        tensor = random_bits(count, torch.uint8, rank).to(device)
        with _coalescing_manager(device=tensor.device):
            dist.isend(tensor, after)
            dist.irecv(tensor, before)
        assert_same_bits(tensor, random_bits(count, torch.uint8, before), f"{count} in place")
        # Without a batch, a long send must not hold up the receive that follows it.
        works = [dist.isend(tensor, before), dist.irecv(back := torch.empty_like(tensor), after)]
        for work in works:
            work.wait()
        assert_same_bits(back, random_bits(count, torch.uint8, rank), f"{count} back")


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_ring_passes_messages_of_any_length(ranks, device, size):
    ranks.run(size, _ring, device)


def _long_batch(rank, size, device):
    for rounds in (1, 70):
        lengths = [200_000 if index % 10 == 0 else index for index in range(rounds)]
        pairs = [(index, length, peer) for index, length in enumerate(lengths) for peer in range(size)]
        sent = [(torch.full((length,), 100 * index + rank, device=device), peer) for index, length, peer in pairs]
        received = [(torch.empty_like(tensor), peer) for tensor, peer in sent]
        exchange(sent, received)
        for (index, _, peer), (tensor, _) in zip(pairs, received, strict=True):
            assert tensor.eq(100 * index + peer).all()


def test_a_batch_of_any_length_with_every_rank_and_itself(ranks, device):
    ranks.run(3, _long_batch, device)


def _many(rank, size, device):
    """Past the period of the GPU's flags, after which the words of the first, longer message would look new."""
    tensor = torch.empty(64, dtype=torch.int64, device=device)
    wrong = torch.zeros((), dtype=torch.bool, device=device)
    for index in range(2**16 + 2):
        if index % 2**16 >= 2:
            dist.send(tensor[:1], 1) if rank == 0 else dist.recv(tensor[:1], 0)
        elif rank == 0:
            dist.send(tensor.fill_(index), 1)
        else:
            dist.recv(tensor, 0)
            wrong |= tensor.ne(index).any()
    assert not wrong.item()


@pytest.mark.gpu
def test_more_messages_than_there_are_flags(ranks):
    ranks.run(2, _many, "cuda")


def _tags(rank, size, device, count):
    tensors = {tag: torch.full((count,), float(tag * (rank == 0)), device=device) for tag in (1, 2)}
    post, tags = (dist.irecv, (2, 1)) if rank else (dist.isend, (1, 2))
    for work in [post(tensors[tag], 1 - rank, tag=tag) for tag in tags]:
        work.wait()
    return [tensor.unique().tolist() for tensor in tensors.values()]


@pytest.mark.parametrize("count", [3, 50_000])
def test_tags_match_on_the_cpu_as_with_gloo_and_are_ignored_on_the_gpu_as_with_nccl(ranks, device, count):
    assert ranks.run(2, _tags, device, count)[1] == ([[1], [2]] if device == "cpu" else [[2], [1]])


def _first_messages_in_a_cycle(rank, size, device):
    received = torch.empty(4, device=device)
    for work in [
        dist.isend(torch.full_like(received, rank), (rank + 1) % size),
        dist.irecv(received, (rank - 1) % size),
    ]:
        work.wait()
    return received.tolist()


@pytest.mark.parametrize("size", [3, 8])
def test_first_messages_may_form_a_cycle_outside_a_batch(ranks, device, size):
    assert ranks.run(size, _first_messages_in_a_cycle, device) == [[(rank - 1) % size] * 4 for rank in range(size)]


def _any_source(rank, size, device):
    for count in (2, 100_000):
        tensor = torch.full((count,), rank)
        if rank != 0:
            dist.send(tensor, 0, tag=count)
            continue
        sources = set()
        for _ in range(size - 1):
            source = dist.recv(tensor, tag=count)
            assert tensor.eq(source).all()
            sources.add(source)
        assert sources == set(range(1, size))


def test_a_cpu_receive_can_take_any_source(ranks):
    ranks.run(4, _any_source)


def _polling(rank, size, device):
    tensor = torch.full((1_000_000,), float(rank))
    with before_rank_0("posted"):
        work = dist.isend(tensor.clone(), 1) if rank == 0 else dist.irecv(tensor, 0)
        if rank == 1:
            assert not work.is_completed()
            with pytest.raises(dist.DistBackendError, match="timed out after 20 ms"):
                work.wait(timedelta(milliseconds=20))
    if rank == 0:
        del work  # and its tensor with it
    while rank == 1 and not work.is_completed():
        time.sleep(0.001)
    assert not tensor.any()
    meet("received")


def test_a_cpu_message_arrives_though_nobody_waits_for_it(ranks):
    ranks.run(2, _polling)


def _batch_works(rank, size, device):
    here = torch.ones(1, device=device)
    return [len(exchange([(tensor, 1 - rank)], [(tensor.clone(), 1 - rank)])) for tensor in (here, torch.ones(1))]


def test_a_batch_has_a_work_per_message_as_with_gloo_or_one_as_with_nccl(ranks, device):
    assert ranks.run(2, _batch_works, device) == [[2 if device == "cpu" else 1, 2]] * 2


def _refused_batch(rank, size, device):
    good = torch.full((4,), float(rank), device=device)
    if rank == 0:
        with pytest.raises(ValueError, match="expanded"):
            exchange([], [(good[:1].expand(4), 1)])
    exchange([(good.clone(), 1 - rank)], [(good, 1 - rank)])
    dist.all_reduce(total := good.clone())
    assert good.eq(1 - rank).all() and total.eq(1).all()


def test_a_refused_batch_leaves_the_group_as_it_was(ranks, device):
    ranks.run(2, _refused_batch, device)


def _wrong_length(rank, size, device):
    if rank == 0:
        dist.send(torch.ones(5, device=device), 1)
    else:
        with pytest.raises(dist.DistBackendError, match=r"expects 16 bytes .* 20"):
            dist.recv(torch.ones(4, device=device), 0)
            settle(device)
    meet("failed")


def test_a_message_longer_than_its_receive_is_an_error(ranks, device):
    ranks.run(2, _wrong_length, device)


def _beside_collectives(rank, size, device):
    other, right = new_group(timeout=5), []

    def reduce_once(tensor, index):
        dist.all_reduce(tensor.fill_(index + rank))
        return tensor.tolist() == [2 * index + 1] * 3

    def pass_once(tensor, index):
        tensor.fill_(index + rank)
        dist.send(tensor, 1 - rank, other) if index % 2 == rank else dist.recv(tensor, 1 - rank, other)
        return tensor.tolist() == [index + index % 2] * 3

    def in_rounds(one_round, tensor, stream, rounds):
        with torch.cuda.stream(stream):
            right.append(sum(one_round(tensor, index) for index in range(rounds)))

    jobs = [
        (one_round, torch.empty(3, device=device), torch.cuda.Stream() if device == "cuda" else None)
        for one_round in (reduce_once, pass_once)
    ]
    for job in jobs:  # CUDA would load a kernel only once the spinning ones have ended
        in_rounds(*job, 2)
    thread = threading.Thread(target=in_rounds, args=(*jobs[0], 10_000))
    thread.start()
    in_rounds(*jobs[1], 10_000)
    thread.join()
    assert right == [2, 2, 10_000, 10_000]


def test_one_thread_reduces_while_another_sends_and_receives(device, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32")  # streams that share a hardware queue wait for each other
    with Ranks("spawn" if device == "cuda" else "forkserver") as fresh:
        fresh.run(2, _beside_collectives, device, timeout=5)
