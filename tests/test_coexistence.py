"""Yali beside whatever else uses the GPU: NCCL, graph captures, waiting kernels, ranks that have gone, other jobs."""

import gc
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import mortals
import pytest
import torch
import torch.distributed as dist
from programs import ROOT, torchrun
from ranks import Ranks, await_gpu, before_rank_0, meet, new_group, store
from test_islands import has_bridge
from test_zero_copy import MIB, summed, until_direct

import yali_torch

pytestmark = pytest.mark.gpu


def test_fsdp2_on_nccl_trains_with_tensor_parallelism_on_yali():
    if not has_bridge(4):
        pytest.skip("needs four GPUs, or an NCCL that lets ranks share one")
    assert torchrun(4, ROOT / "tests/beside_nccl.py").stdout.count("trained") == 4


def used_group(tensor):
    """It has mapped segments, a pair for messages and a graph that is gone."""
    group = new_group()
    until_direct(lambda: summed(tensor, group), group)
    dist.send(tensor, 1, group) if dist.get_rank() == 0 else dist.recv(tensor, 0, group)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor, group=group)
    graph.replay()
    torch.cuda.synchronize()
    return group


def _destroyed_in_a_capture(rank, size, device):
    groups = [used_group(tensor := torch.empty(4 * MIB, device=device))]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensor.fill_(3)
        dist.destroy_process_group(groups.pop())
        gc.collect()
        tensor.add_(1)
    graph.replay()
    assert tensor.eq(4).all()


def test_destroying_a_group_does_not_break_a_capture(ranks):
    ranks.run(2, _destroyed_in_a_capture, "cuda")


def _destroyed_beside_a_kernel(rank, size, device):
    """Rank 1's kernel waits for rank 0, which waits for a launch that rank 1 makes afterwards."""
    group, beside = used_group(tensor := torch.empty(4 * MIB, device=device)), torch.cuda.Stream()
    dist.all_reduce(flag := torch.ones(1, device=device))
    torch.cuda.synchronize()
    with before_rank_0("launched"):
        work = dist.all_reduce(flag, async_op=True)
        dist.destroy_process_group(group)
        with torch.cuda.stream(beside):
            tensor.fill_(1)
    work.wait()
    assert flag.item() == 4


def test_destroying_a_group_does_not_wait_for_other_kernels(ranks):
    ranks.run(2, _destroyed_beside_a_kernel, "cuda", timeout=8)


def _owner_gone(rank, size, device, how):
    """Rank 0's kernels write to rank 1's workspace after rank 1 has given it up, and others have taken memory."""
    group = used_group(tensor := torch.empty(4 * MIB, device=device))
    group._get_backend(tensor.device)._set_default_timeout(timedelta(seconds=2))
    bystanders = []
    if rank == 0:
        torch.cuda._sleep(2_000_000_000)
        dist.isend(tensor[:1000], 1, group)
        dist.all_reduce(tensor, group=group)
    meet("queued")
    if rank == 1:
        if how == "exits":
            os._exit(0)
        dist.destroy_process_group(group)
        bystanders = [torch.zeros(4 * MIB, device=device) for _ in range(16)]
        store().wait(["failed"])
    else:
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            await_gpu(group)
        dist.destroy_process_group(group)
        store().set("failed", "")
    torch.cuda.synchronize()
    assert not any(bystander.any() for bystander in bystanders) and torch.ones(1, device=device).item() == 1


@pytest.mark.parametrize("how", ["destroys", "exits"])
def test_a_workspace_outlives_its_owner(how):
    mortals.run(2, _owner_gone, "cuda", how)


def _blocks(rank, size, device):
    dist.all_reduce(torch.ones(1, device=device))
    return yali_torch.info()["cuda"]["blocks"]


def _in_pairs(rank, size, device):
    torch.ones(1, device=device)
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.FileStore(os.environ["MEETING"]), rank=rank, world_size=size)
    pair, _ = dist.new_subgroups(2, backend="yali")
    dist.barrier()
    dist.all_reduce(torch.ones(1, device=device), group=pair)
    return yali_torch.info(pair)["cuda"]["blocks"]


@pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs ranks that share one GPU")
def test_lanes_go_by_the_ranks_on_the_gpu_without_a_launchers_word(ranks, tmp_path):
    assert ranks.run(8, _in_pairs, "cuda", environment=[{"MEETING": str(tmp_path / "store")}] * 8) == ranks.run(
        8, _blocks, "cuda"
    )


def _job(rank, size, device):
    matrix = torch.ones(2048, 2048, dtype=torch.bfloat16, device=device)
    tensor, delays = (matrix @ matrix).float(), random.Random(rank)
    for _ in range(300):
        time.sleep(delays.random() / 100)
        dist.all_reduce(tensor.copy_(matrix @ matrix))
        dist.all_reduce(tensor[0], async_op=True).wait()
        assert tensor[0, 0].item() == 2048 * size * size


def test_two_jobs_under_one_mps_both_finish(ranks):
    with Ranks() as other, ThreadPoolExecutor() as threads:
        for job in [threads.submit(pool.run, 4, _job, "cuda") for pool in (ranks, other)]:
            job.result()
