"""CUDA graph capture and replay."""

import pytest
import torch
import torch.distributed as dist
from calls import CALLS, Data
from ranks import Ranks, before_rank_0, new_group

pytestmark = pytest.mark.gpu


def _replays(rank, size, device):
    source = torch.zeros(3_000_000, device=device)
    before_capture = torch.empty(100, device=device)
    # The group's first call, and so its set-up, happens inside this capture.
    with torch.cuda.graph(three := torch.cuda.CUDAGraph()):
        dist.all_reduce(before_capture.copy_(source[:100]))
        during_capture = source + 1
        work = dist.all_reduce(during_capture, async_op=True)
        strided = source[:80_000].clone()[::2]
        dist.all_reduce(strided)
        work.wait()
    with torch.cuda.graph(other := torch.cuda.CUDAGraph()):
        gathered = torch.empty(size, 5000, device=device)
        dist.all_gather_into_tensor(gathered.view(-1), source[:5000])
        from_last = source.clone()
        dist.broadcast(from_last, size - 1)

    wrong = torch.zeros((), dtype=torch.long, device=device)
    for step in range(1000):
        total = size * step + size * (size - 1) // 2
        source.fill_(step + rank)
        three.replay()
        wrong += before_capture.ne(total).sum() + during_capture.ne(total + size).sum() + strided.ne(total).sum()
        if step % 3 == 0:
            eager = source[: step * 1000].clone()
            dist.all_reduce(eager, async_op=True).wait()
            wrong += eager.ne(total).sum()
        if step % 7 == 0:
            other.replay()
            wrong += gathered.sum(0).ne(total).sum() + from_last.ne(step + size - 1).sum()
    assert wrong.item() == 0


def test_replays_interleave_with_eager_calls_and_other_graphs(ranks):
    ranks.run(4, _replays, "cuda")


def _every_call(rank, size, device):
    for count in (size * 5, size * 300_000):
        for name, make in CALLS.items():
            call = make(data := Data(torch.empty(count, device=device)))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                call.run(None)
            for _ in range(3):
                if call.result is not None:
                    call.result.fill_(torch.nan)
                data.refill()
                graph.replay()
                assert call.result is None or torch.equal(call.result, call.expected()), (name, count)


def test_every_collective_and_message_can_be_captured_even_as_the_first_call(ranks):
    ranks.run(3, _every_call, "cuda")


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_replays_with_other_allocators(setting, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", setting)
    with Ranks("spawn") as pool:
        pool.run(2, _replays_with, "cuda", setting)


def _replays_with(rank, size, device, setting):
    _replays(rank, size, device)
    if setting.startswith("backend"):
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    else:
        assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def _live_factor(rank, size, device):
    tensor, factor = torch.empty(10, device=device), torch.empty(1, device=device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor.fill_(2), dist._make_nccl_premul_sum(factor))
    for value in (1, 5):
        factor.fill_(value)
        graph.replay()
        assert tensor.eq(2 * value * size).all()


def test_a_replay_reads_the_factor_tensor_anew(ranks):
    ranks.run(2, _live_factor, "cuda")


def _replay_after_the_group(rank, size, device):
    group = new_group()
    tensor = torch.empty(1_000_000, device=device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor.fill_(1), group=group)
    dist.destroy_process_group(group)
    bystanders = [torch.zeros(4_000_000, device=device) for _ in range(8)]
    graph.replay()
    assert tensor.eq(size).all() and not any(bystander.any() for bystander in bystanders)


def test_a_graph_keeps_its_workspace_when_its_group_is_destroyed(ranks):
    ranks.run(2, _replay_after_the_group, "cuda")


def _unordered_messages(rank, size, device):
    tensor = torch.ones(10, device=device)
    dist.send(tensor, 1) if rank == 0 else dist.recv(tensor, 0)
    with before_rank_0("failed"):
        if rank == 1:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.recv(tensor, 0)
            work = dist.irecv(tensor, 0)
            graph.replay()
            torch.cuda.synchronize()
            assert tensor.isnan().all()
            with pytest.raises(dist.DistBackendError, match="two messages between rank 1 and rank 0 ran at once"):
                work.wait()


def test_a_replayed_message_that_overtakes_another_fails(ranks, released):
    ranks.run(2, _unordered_messages, "cuda")


def _unordered_replays(rank, size, device):
    tensors = [torch.ones(10, device=device) for _ in range(2)]
    graphs = [torch.cuda.CUDAGraph() for _ in tensors]
    for graph, tensor in zip(graphs, tensors, strict=True):
        with torch.cuda.graph(graph):
            dist.all_reduce(tensor)
    with before_rank_0("failed"):
        if rank == 1:
            for graph in graphs:
                with torch.cuda.stream(torch.cuda.Stream()):
                    graph.replay()
            torch.cuda.synchronize()
            assert all(tensor.isnan().all() for tensor in tensors)
            with pytest.raises(dist.DistBackendError, match="two calls of the group ran at once on rank 1"):
                dist.all_reduce(tensors[0])


def test_replays_that_run_at_once_fail(ranks, released):
    ranks.run(2, _unordered_replays, "cuda")
