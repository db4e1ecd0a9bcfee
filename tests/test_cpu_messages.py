"""How CPU messages match, wait and are buffered, within an island and across islands alike."""

import re
import threading
import time
from datetime import timedelta
from pathlib import Path

import mortals
import pytest
import torch
import torch.distributed as dist
from ranks import meet, new_group, on_islands, store


@pytest.fixture(params=["aaa", "abc"])
def islands(request):
    return on_islands(request.param)


TAGS = [974, 53502, 0, 1, 2, 3, 2**31 - 1, -1]


def _tags_in_reverse(rank, size, device):
    tensors = [torch.tensor([tag * (rank == 0)], dtype=torch.int32) for tag in TAGS]
    post, step = (dist.irecv, -1) if rank else (dist.isend, 1)
    for work in [post(tensor, 1 - rank, tag=tag) for tensor, tag in list(zip(tensors, TAGS, strict=True))[::step]]:
        work.wait()
    return [tensor.item() for tensor in tensors]


def test_each_tag_gets_its_own_message(ranks, islands):
    assert ranks.run(2, _tags_in_reverse, environment=islands) == [TAGS, TAGS]


def _short(rank, size, device):
    for count in (0, 3, 100_000):
        for tensor in (torch.zeros(count + 5), torch.zeros(2 * count + 10)[::2]):
            dist.send(torch.ones(count), 1) if rank == 0 else dist.recv(tensor, 0)
            assert rank == 0 or tensor.tolist() == [1] * count + [0] * 5


def test_a_short_message_fills_the_start_of_its_receive(ranks, islands):
    ranks.run(2, _short, environment=islands)


def _posted_long_before(rank, size, device):
    group, tensor = new_group(), torch.full((3,), float(rank))
    dist.barrier(group)
    group._get_backend(tensor.device)._set_default_timeout(timedelta(seconds=1))
    work = dist.irecv(tensor, 1, group) if rank == 0 else None
    time.sleep(1.5)
    meet("worked")
    dist.barrier(group)
    work.wait() if work else dist.send(tensor, 0, group)
    return tensor.tolist()


def test_only_waiting_counts_towards_the_timeout(ranks, islands):
    assert ranks.run(2, _posted_long_before, environment=islands) == [[1] * 3] * 2


def _unused_receive(rank, size, device):
    unused = dist.irecv(torch.ones(1), 2) if rank == 0 else None
    dist.barrier()
    if rank == 2:
        dist.destroy_process_group()
        return
    for index in range(12):
        time.sleep(0.1)
        tensor = torch.tensor([index * rank])
        dist.send(tensor, 0) if rank == 1 else dist.recv(tensor, 1)
        assert tensor == index
    if unused:
        with pytest.raises(dist.DistBackendError, match=r"rank 2 (has destroyed|was killed, crashed or exited, or)"):
            unused.wait()


def test_a_receive_from_a_rank_that_has_left_fails_only_when_it_is_waited_for(ranks, islands):
    ranks.run(3, _unused_receive, environment=islands)


def _many_in_the_worst_order(rank, size, device, count):
    values = torch.arange(count)[:, None]
    if rank == 1:
        store().wait(["posted"])
    if rank != 0:
        works = [dist.isend(value, 0, tag=index % 7) for index, value in enumerate(values * rank)]
        store().set(f"sent {rank}", "")
    else:
        store().wait(["sent 2"])
        inbox = torch.zeros(3, count, 1, dtype=values.dtype)
        works = [dist.irecv(inbox[peer, index], peer, tag=index % 7) for peer in (1, 2) for index in range(count)]
        store().set("posted", "")
    for work in works:
        work.wait()
    assert rank != 0 or all(torch.equal(inbox[peer], values * peer) for peer in (1, 2))


@pytest.mark.parametrize(("labels", "count"), [("aaa", 20_000), ("abc", 2000)])
def test_many_messages_match_in_any_order(ranks, labels, count):
    ranks.run(3, _many_in_the_worst_order, "cpu", count, environment=on_islands(labels))


def resident_kib():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _flooded(rank, size, device):
    tensor, count = torch.zeros(8000), 2500
    dist.barrier()
    if rank == 2:
        for index in range(count):
            dist.send(tensor.fill_(index), 0)
    elif rank == 1:
        time.sleep(1)
        dist.send(tensor, 0)
    else:
        before = resident_kib()
        dist.recv(tensor, 1)
        assert resident_kib() - before < 16 << 10
        for index in range(count):
            dist.recv(tensor, 2)
            assert tensor[-1] == index


def test_a_sender_waits_once_its_receiver_has_buffered_enough(islands):
    mortals.run(3, _flooded, environment=islands)


def _from_several_threads(rank, size, device):
    right = []

    def exchange(peer, tag):
        for index in range(100):
            received = torch.empty(index * 97, dtype=torch.long)
            works = [
                dist.isend(torch.full_like(received, tag + rank), peer, tag=tag),
                dist.irecv(received, peer, tag=tag),
            ]
            right.append(all(work.wait() for work in works) and bool(received.eq(tag + peer).all()))

    threads = [threading.Thread(target=exchange, args=(peer, tag)) for peer in range(size) for tag in (10, 20)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return right.count(True)


def test_threads_exchange_messages_side_by_side(ranks, islands):
    assert ranks.run(3, _from_several_threads, environment=islands) == [600] * 3
