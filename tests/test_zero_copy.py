"""Calls on buffers that the peers have mapped, and memory that is freed while they have."""

import functools
import json
import os
import random
import resource
import tempfile
import time
from pathlib import Path

import pytest
import reference
import torch
import torch.distributed as dist
from ranks import Ranks, meet, new_group, settle, store
from reference import assert_same_bits, assert_same_result

import yali_torch

pytestmark = pytest.mark.gpu

MIB, GIB = 1 << 20, 1 << 30


def usage(name, group=None):
    torch.cuda.synchronize()
    cuda = yali_torch.info(group)["cuda"]
    return cuda["calls"]["direct"] if name == "direct_calls" else cuda[name]


def until_direct(call, group=None):
    """Repeats a call that checks itself until some rank has counted two as Direct, which host memory never does."""
    before = usage("direct_calls", group)
    for done in range(1000):
        call()
        if done == 3 and yali_torch.info(group)["cuda"]["path"] == "host":
            assert usage("direct_calls", group) == usage("mapped_bytes", group) == 0
            return
        dist.all_reduce(count := torch.tensor(usage("direct_calls", group) - before), dist.ReduceOp.MAX)
        if count >= 2:
            return
        time.sleep(0.005)
    pytest.fail("it never ran Direct")


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def summed(tensor, group=None):
    """A checked allreduce."""
    size = dist.get_world_size()
    dist.all_reduce(tensor.fill_(dist.get_rank() + 1), group=group)
    assert tensor.min() == tensor.max() == size * (size + 1) // 2


class Framed:
    """A buffer at another offset of its segment on each rank, between elements that must stay as they are."""

    def __init__(self, count, dtype, shift=0):
        self.start = 16 * (1 + 3 * dist.get_rank()) + shift
        self.frame = torch.full((self.start + count + 64,), 7, dtype=dtype, device="cuda")
        self.tensor = self.frame[self.start : self.start + count]

    def check(self, expected, context):
        assert_same_result(self.tensor, expected, context)
        assert self.frame[: self.start].eq(7).all() and self.frame[-64:].eq(7).all(), context


def _reductions(rank, size, device):
    cases = [(torch.float32, "SUM"), (torch.bfloat16, "AVG"), (torch.float16, "PREMUL_SUM"), (torch.int8, "MAX")]
    for dtype, name in cases:
        part = 800_016 // dtype.itemsize // 16 * 16
        inputs = [reference.random_values(part * size + 3, dtype, seed) for seed in range(size)]
        mine, expected, op = inputs[rank].cuda(), reference.reduce(inputs, name), reference.operator(name, rank)
        whole, output = Framed(len(mine), dtype), Framed(part, dtype)

        def all_reduce(whole=whole, mine=mine, op=op, expected=expected):
            dist.all_reduce(whole.tensor.copy_(mine), op)
            whole.check(expected, "all_reduce")

        def reduce(whole=whole, mine=mine, op=op, expected=expected):
            dist.reduce(whole.tensor.copy_(mine), size - 1, op)
            whole.check(expected if rank == size - 1 else mine, "reduce")

        def reduce_scatter(whole=whole, output=output, mine=mine, op=op, expected=expected, part=part):
            dist.reduce_scatter_tensor(output.tensor.zero_(), whole.tensor.copy_(mine)[:-3], op)
            output.check(expected[rank * part :][:part], "reduce_scatter")

        for call in (all_reduce, reduce, reduce_scatter):
            until_direct(call)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_direct_reductions_give_the_same_bits_as_staged_ones(ranks, size):
    ranks.run(size, _reductions, "cuda")


def _exchanges(rank, size, device):
    part, root = 700_016, size - 1
    inputs = [reference.random_bits(part * size + 5, torch.uint8, seed) for seed in range(size)]
    source, target = Framed(part * size + 5, torch.uint8), Framed(part * size, torch.uint8)
    source.tensor.copy_(inputs[rank])
    sent, parts = source.tensor[:-5], list(target.tensor.view(size, part))
    firsts = torch.cat([tensor[:part] for tensor in inputs])

    def broadcast():
        dist.broadcast(source.tensor.copy_(inputs[rank]), root)
        source.check(inputs[root], "broadcast")
        source.tensor.copy_(inputs[rank])

    def all_gather():
        dist.all_gather_into_tensor(target.tensor.zero_(), sent[:part])
        target.check(firsts, "all_gather")

    def all_gather_in_place():
        target.tensor.zero_()
        dist.all_gather(parts, parts[rank].copy_(sent[:part]))
        target.check(firsts, "all_gather in place")

    def gather():
        target.tensor.zero_()
        dist.gather(sent[:part], parts if rank == root else None, root)
        target.check(firsts * (rank == root), "gather")

    def scatter():
        dist.scatter(parts[0].zero_(), list(sent.view(size, part)) if rank == root else None, root)
        assert_same_bits(parts[0], inputs[root][rank * part :][:part], "scatter")

    def all_to_all():
        dist.all_to_all_single(target.tensor.zero_(), sent)
        target.check(torch.cat([tensor[rank * part :][:part] for tensor in inputs]), "all_to_all")

    def all_to_all_splits():
        counts = [[0 if (a, b) == (0, 1) else part - 1001 * a - 7 * b for b in range(size)] for a in range(size)]
        received = [row[rank] for row in counts]
        output = target.tensor.zero_()[: sum(received)]
        dist.all_to_all_single(output, sent[: sum(counts[rank])], received, counts[rank])
        pieces = [tensor[sum(row[:rank]) :][: row[rank]] for tensor, row in zip(inputs, counts, strict=True)]
        target.check(torch.cat([*pieces, torch.zeros(part * size - len(output), dtype=torch.uint8)]), "splits")

    for call in (broadcast, all_gather, all_gather_in_place, gather, scatter, all_to_all, all_to_all_splits):
        until_direct(call)


@pytest.mark.parametrize("size", [2, 3, 8])
def test_direct_exchanges_keep_every_bit(ranks, size):
    ranks.run(size, _exchanges, "cuda")


def _ring(rank, size, device):
    count = 9 * MIB + 3
    inputs = [reference.random_bits(count, torch.uint8, seed) for seed in (rank, (rank - 1) % size)]
    mine, target = inputs[0].cuda(), Framed(count, torch.uint8, shift=rank % 2)

    def pass_on():
        send = dist.P2POp(dist.isend, mine, (rank + 1) % size)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, target.tensor.zero_(), (rank - 1) % size)]):
            work.wait()
        target.check(inputs[1], "ring")

    until_direct(pass_on)


@pytest.mark.parametrize("size", [2, 5])
def test_a_large_message_is_written_straight_to_its_receiver(ranks, size):
    ranks.run(size, _ring, "cuda")


def _shifted(rank, size, device, shift):
    """Each rank's buffers start `shift` elements further than the one before's, and the parts are of odd length."""
    for dtype, name in [(torch.bfloat16, "SUM"), (torch.float32, "AVG"), (torch.uint8, "SUM"), (torch.float64, "MIN")]:
        part = 800_000 // dtype.itemsize + 1
        inputs = [reference.random_values(part * size, dtype, seed) for seed in range(size)]
        mine, expected, op = inputs[rank].cuda(), reference.reduce(inputs, name), reference.operator(name, rank)
        whole, one = Framed(part * size, dtype, 1 + shift * rank), Framed(part, dtype, 3 * shift * rank)
        gathered = torch.cat([tensor[:part] for tensor in inputs])

        def calls(whole=whole, one=one, mine=mine, op=op, expected=expected, gathered=gathered, first=inputs[0]):
            before, part = usage("direct_calls"), len(one.tensor)
            dist.all_reduce(whole.tensor.copy_(mine), op)
            whole.check(expected, "all_reduce")
            dist.reduce_scatter_tensor(one.tensor.zero_(), whole.tensor.copy_(mine), op)
            one.check(expected[rank * part :][:part], "reduce_scatter")
            dist.broadcast(whole.tensor, 0)
            whole.check(first, "broadcast")
            dist.all_gather_into_tensor(whole.tensor.zero_(), one.tensor.copy_(mine[:part]))
            whole.check(gathered, "all_gather")
            return usage("direct_calls") - before

        until_direct(calls)
        assert calls() == 4 or yali_torch.info()["cuda"]["path"] != "ipc" or torch.cuda.device_count() > 1


@pytest.mark.parametrize(("size", "shift"), [(2, 0), (2, 1), (3, 5), (8, 3)])
def test_buffers_of_any_alignment_run_direct(ranks, size, shift):
    ranks.run(size, _shifted, "cuda", shift)


def _every_reduction(rank, size, device):
    frame = torch.empty(MIB, device=device)
    until_direct(lambda: summed(frame))
    for dtype, names in reference.OPERATORS.items():
        inputs = [reference.random_values(600_000 // dtype.itemsize + 1, dtype, seed) for seed in range(size)]
        tensor = frame.view(dtype)[: len(inputs[0])]
        for name in names:
            dist.all_reduce(tensor.copy_(inputs[rank]), reference.operator(name, rank))
            assert_same_result(tensor, reference.reduce(inputs, name), f"{dtype} {name}")


@pytest.mark.parametrize("size", [3, 4, 5, 6, 7])
def test_every_type_and_operator_on_a_mapped_buffer(ranks, size):
    ranks.run(size, _every_reduction, "cuda")


def _scattered_list(rank, size, device, count):
    *outputs, mine = reversed([torch.empty(count, device=device) for _ in range(size + 1)])

    def call():
        dist.all_gather(outputs, mine.fill_(rank))
        assert all(output.eq(peer).all() for peer, output in enumerate(outputs))

    until_direct(call)


@pytest.mark.parametrize("count", [MIB // 2, 3 * MIB], ids=["one segment", "one each"])
def test_a_list_of_separate_tensors_runs_direct(ranks, count):
    ranks.run(3, _scattered_list, "cuda", count)


def _replayed(rank, size, device):
    value = torch.zeros((), device=device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(activation := value.expand(MIB) + rank)

    def replay():
        value.add_(1)
        graph.replay()
        assert activation.eq(size * value + size * (size - 1) // 2).all()

    until_direct(replay)


def test_a_graphs_activation_is_mapped_though_the_host_saw_it_once(ranks):
    ranks.run(4, _replayed, "cuda")


def free_memory(name):
    meet(f"before {name}")
    free, _ = torch.cuda.mem_get_info()
    meet(f"after {name}")
    return free


def _churn(rank, size, device, rounds):
    """Which buffer a call uses is agreed. What each rank frees in between, and when, is its own affair."""
    agreed, own = random.Random(0), random.Random(rank)
    lengths = [300_001, MIB, 3 * MIB + 1, 6 * MIB]
    buffers = {}
    for index in range(rounds):
        length = agreed.choice(lengths)
        if length not in buffers:
            buffers[length] = torch.empty(length + 64, device=device)[4 * own.randrange(16) :][:length]
        tensor = buffers[length].fill_(index + rank)
        if agreed.random() < 0.5:
            dist.all_reduce(tensor, async_op=True).wait()
            assert tensor.eq(size * index + size * (size - 1) // 2).all()
        else:
            dist.broadcast(tensor, index % size)
            assert tensor.eq(index + index % size).all()
        del tensor
        if own.random() < 0.15:
            buffers.pop(own.choice(lengths), None)
        if own.random() < 0.15:
            torch.cuda.empty_cache()
    return usage("direct_calls")


def test_buffers_are_freed_and_made_anew_between_checked_calls(ranks, ipc):
    rounds = 3000
    assert all(rounds / 20 < direct < rounds for direct in ranks.run(4, _churn, "cuda", rounds))


def _from_a_pool(rank, size, device):
    assert _churn(rank, size, device, 200) == 0
    tensor = torch.empty(MIB, device=device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor.fill_(1))
    for _ in range(10):
        graph.replay()
        assert tensor.eq(size).all()


def test_memory_that_cannot_be_shared_is_safe(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    with Ranks("spawn") as fresh:
        fresh.run(2, _from_a_pool, "cuda")


def _expanding(rank, size, device):
    """The buffer has more pieces than the process may have open files."""
    until_direct(functools.partial(summed, torch.empty(MIB, device=device)))
    torch.cuda.empty_cache()
    before, limits = free_memory("at first"), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 40, limits[1]))
    until_direct(functools.partial(summed, torch.empty(GIB // 2, device=device)))
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    torch.cuda.empty_cache()
    assert usage("mapped_bytes") == 0 and free_memory("at last") > before - 64 * MIB


def _remapped_under_a_graph(rank, size, device):
    address = (tensor := torch.empty(16 * MIB, device=device)).data_ptr()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    kept = [tensor]
    del tensor

    def replay():
        kept[0].fill_(rank + 1)
        graph.replay()
        assert kept[0].eq(size * (size + 1) // 2).all()

    until_direct(replay)
    if rank == 0:
        kept.clear()
        torch.cuda.empty_cache()
        kept.append(torch.empty(16 * MIB, device=device))
        assert kept[0].data_ptr() == address
    replay()


def test_expandable_segments_run_direct_as_they_grow_and_shrink(monkeypatch, ipc):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    with Ranks("spawn") as fresh:
        for body in (_remapped_under_a_graph, _expanding, _replayed, _exchanges):
            fresh.run(3, body, "cuda")
        assert all(direct > 50 for direct in fresh.run(3, _churn, "cuda", 1000))


def _given_back(rank, size, device):
    until_direct(functools.partial(summed, torch.empty(MIB, device=device)))  # which makes the context for mappings
    torch.cuda.empty_cache()
    before = free_memory("at first")
    kept = [torch.empty(GIB // 4, device=device)]
    summed(kept[0])
    time.sleep(0.2)
    assert usage("mapped_bytes") == 0
    until_direct(lambda: summed(kept[0]))
    assert usage("mapped_bytes") == GIB
    kept.clear()
    torch.cuda.empty_cache()
    assert usage("mapped_bytes") == 0 and free_memory("at last") > before - 64 * MIB

    kept.append(torch.empty(GIB // 4, device=device))
    until_direct(lambda: summed(kept[0]))
    kept.clear()
    meet("cached")
    if rank == 0:  # it fits only after the allocator has freed its cache
        torch.empty(torch.cuda.mem_get_info()[0] + GIB // 2, dtype=torch.uint8, device=device)
        torch.cuda.empty_cache()
    meet("retried")


def test_only_a_repeated_buffer_is_mapped_and_freeing_it_returns_the_memory(ipc):
    with Ranks() as fresh:
        fresh.run(2, _given_back, "cuda")


def _nearly_full(rank, size, device):
    kept, flag = [torch.empty(GIB // 4, device=device)], torch.ones(1, device=device)
    until_direct(lambda: summed(kept[0]))
    if rank == 1:
        store().wait(["full"])
        dist.all_reduce(flag)
        store().set("spinning", "")
    else:
        ballast = torch.empty(torch.cuda.mem_get_info()[0] - GIB // 2, dtype=torch.uint8, device=device)
        eventually(lambda: usage("mapped_bytes") == 0)
        store().set("full", "")
        store().wait(["spinning"])
        kept.clear()
        kept.append(torch.empty(GIB + GIB // 4, dtype=torch.uint8, device=device))
        del ballast
        dist.all_reduce(flag)
    assert flag.item() == size


def test_a_nearly_full_gpu_gets_its_memory_back_while_a_peer_is_spinning(ipc):
    with Ranks() as fresh:
        fresh.run(2, _nearly_full, "cuda")


def _needs_the_lent_memory(rank, size, device):
    """Rank 0's allocation needs all that is free and the lent segment, while rank 1's kernel waits for rank 0."""
    kept, flag = [torch.empty(GIB // 4, device=device)], torch.ones(1, device=device)
    until_direct(lambda: summed(kept[0]))
    eventually(lambda: usage("mapped_bytes") == GIB)
    meet("lent")
    if rank == 1:
        dist.all_reduce(flag)
        store().set("spinning", "")
        kept.clear()
        torch.cuda.empty_cache()  # which is stuck in cudaFree meanwhile
    else:
        store().wait(["spinning"])
        time.sleep(0.3)
        kept.clear()
        kept.append(torch.empty(torch.cuda.mem_get_info()[0] + GIB // 2, dtype=torch.uint8, device=device))
        dist.all_reduce(flag)
    assert flag.item() == size


def test_an_allocation_gets_a_lent_segment_back_from_a_peer_that_waits_for_it(ipc):
    with Ranks() as fresh:
        fresh.run(2, _needs_the_lent_memory, "cuda")


def _freed_beside_a_receive(rank, size, device, replays):
    """Rank 1's receive ends only after its send, which an unmapping that waited for kernels would hold up for ever."""
    kept, there, back = [torch.empty(8 * MIB, device=device)], *torch.ones(2, 4, device=device)
    until_direct(lambda: summed(kept[0]))
    for sender, tensor in enumerate((there, back)):
        dist.send(tensor, 1 - rank) if rank == sender else dist.recv(tensor, sender)
    beside = torch.cuda.Stream()
    if rank == 1 and replays:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            dist.recv(there, 0)
    settle(device)
    torch.cuda.synchronize()
    if rank == 1:
        with torch.cuda.stream(beside):
            graph.replay() if replays else dist.recv(there, 0)
        store().set("spinning", "")
        store().wait(["freed"])
        dist.send(back, 0)
    else:
        store().wait(["spinning"])
        kept.clear()
        torch.cuda.empty_cache()
        assert usage("mapped_bytes") == 0
        store().set("freed", "")
        dist.recv(back, 1)
        dist.send(there, 1)
    meet("unmapped")
    settle(device)


@pytest.mark.parametrize("replays", [False, True])
def test_a_rank_unmaps_while_its_kernel_waits(ranks, ipc, replays):
    ranks.run(2, _freed_beside_a_receive, "cuda", replays)


def _always_ahead(rank, size, device):
    """Some of each rank's calls are queued at all times."""
    kept, flag, events = [torch.empty(8 * MIB, device=device)], torch.zeros(1, device=device), []
    until_direct(lambda: summed(kept[0]))
    for index in range(5000):
        torch.cuda._sleep(2_000_000)
        dist.all_reduce(flag)
        events.append(torch.cuda.current_stream().record_event())
        if index == 50 and rank == 0:
            kept.append(torch.empty(torch.cuda.mem_get_info()[0] - GIB, dtype=torch.uint8, device=device))
        events[max(0, index - 20)].synchronize()
        dist.all_reduce(mapped := torch.tensor(yali_torch.info()["cuda"]["mapped_bytes"]))
        if mapped == 0:
            return index > 50
    return False


def test_ranks_whose_hosts_keep_ahead_still_unmap(ipc):
    with Ranks() as fresh:
        assert fresh.run(2, _always_ahead, "cuda") == [True, True]


def _mismatch(rank, size, device):
    tensor = torch.empty(MIB, device=device)
    until_direct(lambda: summed(tensor))
    meet("mapped")
    with pytest.raises(dist.DistBackendError, match=r"rank 1 called all_reduce\(40000 x"):
        dist.all_reduce(part := tensor[: 40_000 if rank == 1 else MIB])
        assert part.isnan().all()
        settle(device)


def test_a_vote_for_another_call_starts_nothing(ranks, released):
    ranks.run(3, _mismatch, "cuda")


def _late_receiver(rank, size, device):
    group, tensor = new_group(), torch.ones(4 * MIB, device=device)

    def pass_on():
        dist.send(tensor, 1, group) if rank == 0 else dist.recv(tensor, 0, group)

    until_direct(pass_on, group)
    if rank == 1:
        torch.cuda._sleep(1 << 30)
    pass_on()
    meet("queued")
    if rank == 0:
        group.abort()
    assert tensor.eq(1).all() if rank == 0 else tensor.isnan().all()
    with pytest.raises(dist.DistBackendError, match="rank 0 aborted"):
        pass_on()


def test_a_late_receiver_fails_if_its_sender_has_given_up(ranks, released):
    ranks.run(2, _late_receiver, "cuda")


def _late_peer(rank, size, device):
    group, tensor = new_group(), torch.empty(4 * MIB, device=device)
    until_direct(lambda: summed(tensor, group), group)
    if rank == 1:
        torch.cuda._sleep(1 << 30)
    dist.all_reduce(tensor, group=group)
    meet("queued")
    if rank == 0:
        group.abort()
        assert tensor.isnan().all()
        tensor.fill_(5)
    torch.cuda.synchronize()
    meet("ended")
    assert tensor.eq(5).all() if rank == 0 else tensor.isnan().all()
    with pytest.raises(dist.DistBackendError, match="rank 0 aborted"):
        dist.all_reduce(tensor, group=group)


def test_a_late_peer_does_not_write_to_a_rank_that_has_given_up(ranks, released):
    ranks.run(3, _late_peer, "cuda")


def _limits(rank, size, device):
    def group_with(name, value):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(name, value)
            return new_group()

    tensors = [torch.empty(4 * MIB, device=device) for _ in range(3)]
    for megabytes, mapped in ((0, 0), (40, 32 * MIB)):
        group = group_with("YALI_ZERO_COPY_MB", str(megabytes))
        if mapped:
            until_direct(functools.partial(summed, tensors[0], group), group)
        for _ in range(10):
            for tensor in tensors:
                summed(tensor, group)
            time.sleep(0.02)
        assert usage("mapped_bytes", group) == mapped and (usage("direct_calls", group) > 0) == (mapped > 0)
        dist.destroy_process_group(group)

    group = group_with("YALI_MAX_BLOCKS", "3")
    until_direct(lambda: summed(tensors[0], group), group)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        summed(tensors[0], group)
    return usage("blocks", group), grids(profile)


def grids(profile):
    with tempfile.NamedTemporaryFile() as file:
        profile.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == "kernel" and "copy_history" not in event["name"]]
    return [event["args"]["grid"] for event in kernels if "yali" in event["name"]]


def test_the_cache_and_the_blocks_can_be_capped(ipc):
    with Ranks() as fresh:
        assert fresh.run(2, _limits, "cuda") == [(3, [[3, 1, 1]])] * 2
