"""CPU calls in which a rank reads its peers' inputs in one copy, and the ways back to two."""

import ctypes
import mmap
import os
import signal
import time

import mortals
import pytest
import reference
import torch
import torch.distributed as dist
from ranks import meet, new_group, store
from reference import assert_same_bits

import yali_torch

PART = 1_400_003


def _exchanges(rank, size, device, group=None):
    """Returns how many ran in one copy."""
    inputs = [reference.random_bits(PART * size, torch.uint8, seed).view(size, PART) for seed in range(size)]
    output = torch.zeros(size, PART, dtype=torch.uint8)
    dist.all_to_all_single(output, inputs[rank], group=group)
    assert_same_bits(output, torch.stack([tensor[rank] for tensor in inputs]))
    dist.all_gather(list(output), output[rank].copy_(inputs[rank][0]), group)
    assert_same_bits(output, torch.stack([tensor[0] for tensor in inputs]))
    parts = [part.repeat(2) for part in inputs[1]]
    dist.scatter(received := torch.zeros_like(parts[0]), parts if rank == 1 else None, 1, group)
    assert_same_bits(received, parts[rank])
    return yali_torch.info(group)["cpu"]["calls"]["direct"]


def _can_read_rank_0(rank, size, device):
    """By another road than the library's. The kernel makes the same check for both."""
    store().set(f"pid {rank}", str(os.getpid()))
    try:
        with open(f"/proc/{int(store().get('pid 0'))}/mem", "rb"):
            return True
    except PermissionError:
        return False
    finally:
        meet("tried")


@pytest.mark.parametrize(("size", "calls"), [(2, 3), (5, 2)])
def test_large_parts_are_read_in_one_copy_where_the_system_permits(ranks, size, calls):
    permitted = all(ranks.run(2, _can_read_rank_0))
    assert ranks.run(size, _exchanges) == [calls * permitted] * size


def _switched_off(rank, size, device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YALI_ZERO_COPY_MB", "0")
        return _exchanges(rank, size, device, new_group())


def test_it_can_be_switched_off(ranks):
    assert ranks.run(2, _switched_off) == [0, 0]


def _unpinnable(rank, size, device):
    """The kernel refuses to read secret memory on anyone's behalf, as it does a device's."""
    memfd_secret = 447
    if (file := ctypes.CDLL(None).syscall(memfd_secret, 0)) < 0:
        return None
    os.ftruncate(file, 1 << 20)
    sent = torch.frombuffer(mmap.mmap(file, 1 << 20), dtype=torch.uint8) if rank == 1 else torch.empty(1 << 20).byte()
    os.close(file)
    dist.all_to_all_single(output := torch.zeros_like(sent), sent.fill_(rank + 1))
    return output.view(size, -1).unique(dim=1).flatten().tolist(), yali_torch.info()["cpu"]["calls"]["direct"]


def test_memory_that_cannot_be_read_goes_the_usual_way(ranks):
    results = ranks.run(2, _unpinnable)
    if None in results:
        pytest.skip("needs memfd_secret")
    assert results == [([1, 2], 0)] * 2


def _stopped_reader(rank, size, device):
    """Rank 1 is stopped after its vote. Rank 0 gives up on it and reuses its buffer, and only then does rank 1 read."""
    group, sent = new_group(timeout=1 + 60 * rank), torch.ones(1 << 20)
    dist.barrier(group)
    store().set(f"pid {rank}", str(os.getpid()))
    if rank == 0:
        reader = int(store().get("pid 1"))
        time.sleep(0.3)
        os.kill(reader, signal.SIGSTOP)
    with pytest.raises(dist.DistBackendError, match="timed out"):
        dist.all_to_all_single(torch.empty_like(sent), sent, group=group)
    if rank == 0:
        sent.zero_()
        os.kill(reader, signal.SIGCONT)
    meet("failed")


def test_a_late_reader_does_not_accept_a_buffer_that_its_owner_has_given_up():
    mortals.run(2, _stopped_reader)
