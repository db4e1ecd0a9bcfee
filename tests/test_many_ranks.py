"""Groups that are too large for every rank to hear from all others. Each rank imports this, so it imports little."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, meet, new_group, on_islands

import yali_torch

SIZE = 66
LABELS = [str(rank % 18) for rank in range(SIZE)]


@pytest.fixture(scope="module")
def run():
    with Ranks() as many:
        yield lambda body: many.run(SIZE, body, environment=on_islands(LABELS), timeout=60)


def _calls(rank, size, device):
    dist.all_reduce(total := torch.tensor(rank))
    dist.all_reduce(scaled := torch.ones(3), dist._make_nccl_premul_sum(float(rank)))
    sending = dist.isend(torch.tensor(rank), (rank + 30) % size)
    dist.recv(received := torch.tensor(-1), (rank - 30) % size)
    sending.wait()
    assert (total, scaled[0], received) == (sum(range(size)), sum(range(size)), (rank - 30) % size)
    return yali_torch.info()["islands"]


def test_they_find_their_islands_and_make_calls(run):
    assert run(_calls) == [[list(range(first, SIZE, 18)) for first in range(18)]] * SIZE


def _faults_in_set_up(rank, size, device):
    os.environ["YALI_MAX_BLOCKS"] = "7" if rank == 40 else ""
    with pytest.raises(dist.DistBackendError, match=r"rank 40 runs Yali .* YALI_MAX_BLOCKS=7 "):
        new_group()
    del os.environ["YALI_MAX_BLOCKS"]
    meet("refused")
    if rank != 43:
        with pytest.raises(dist.DistBackendError, match="timed out waiting for rank 43 "):
            dist.new_group(timeout=timedelta(seconds=1))
    meet("timed out")


def test_another_setting_and_an_absent_rank_are_named_on_every_rank(run):
    run(_faults_in_set_up)
