"""The ways to make a group, and what a group offers besides moving tensors."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import TIMEOUT, meet, new_group, store
from torch.distributed.device_mesh import init_device_mesh

PATIENCE = timedelta(seconds=TIMEOUT)


def start_again(backend, **options):
    rank, size, shared = dist.get_rank(), dist.get_world_size(), dist.PrefixStore("again", store())
    dist.destroy_process_group()
    dist.init_process_group(backend, store=shared, rank=rank, world_size=size, timeout=PATIENCE, **options)


def members_of(group, device):
    """As the group's own allgather finds them."""
    found = torch.empty(group.size(), dtype=torch.long, device=device)
    dist.all_gather_into_tensor(found, found.new_tensor([dist.get_rank()]), group)
    return found.tolist()


def bind_to(device):
    if device == "cuda":
        start_again("yali", device_id=torch.device("cuda", torch.cuda.current_device()))


def _meshes(rank, size, device):
    bind_to(device)
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("rows", "columns"))
    assert members_of(mesh.get_group("rows"), device) == [rank % 2, rank % 2 + 2]
    assert members_of(mesh.get_group("columns"), device) == [rank // 2 * 2, rank // 2 * 2 + 1]
    group = new_group([1, 3])
    assert rank % 2 == 0 or members_of(group, device) == [1, 3]


def test_a_device_mesh_and_a_new_group_with_a_bound_device(ranks, device):
    ranks.run(4, _meshes, device)


def _splits(rank, size, device):
    bind_to(device)
    for _ in range(2):
        group = dist.split_group(split_ranks=[[0, 3], [1]], timeout=timedelta(seconds=7))
        if rank == 2:
            assert group in (None, dist.GroupMember.NON_GROUP_MEMBER)
            continue
        for where in {device, "cpu"}:
            assert members_of(group, where) == ([1] if rank == 1 else [0, 3])
        dist.destroy_process_group(group)
    assert members_of(dist.group.WORLD, device) == [0, 1, 2, 3]


def test_split_group(ranks, device):
    if device == "cpu" and torch.__version__ < (2, 16):
        pytest.skip("this PyTorch splits only groups that are bound to a GPU")
    ranks.run(4, _splits, device)


def _pairing(rank, size, device, backend):
    start_again(backend)
    names = dict(pair.split(":") for pair in backend.split(","))
    for where in {"cpu", device} & names.keys():
        assert dist.group.WORLD._get_backend(torch.device(where)).name() == names[where]
        # PyTorch's NCCL refuses ranks that share a GPU.
        group = new_group([0]) if names[where] == "nccl" and torch.cuda.device_count() < size else dist.group.WORLD
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            assert members_of(group, where) == list(range(group.size()))
    gathered = [None] * size
    dist.all_gather_object(gathered, rank)
    assert gathered == [0, 1]


@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "cpu:yali"),
        ("cpu", "cpu:gloo,cuda:yali"),
        *(
            pytest.param("cuda", backend, marks=pytest.mark.gpu)
            for backend in ("cpu:gloo,cuda:yali", "cpu:yali,cuda:nccl", "cpu:yali,cuda:yali", "cuda:yali")
        ),
    ],
)
def test_a_backend_for_each_type_of_device(ranks, device, backend):
    ranks.run(2, _pairing, device, backend)


def _both_devices(rank, size, device):
    tensors = [torch.full((100_000,), rank + 1.0, device=where) for where in ("cpu", "cuda")]
    for tensor in tensors:
        dist.all_reduce(tensor)
    works = [dist.all_reduce(tensor, async_op=True) for tensor in (tensors if rank else tensors[::-1])]
    for work in works:
        work.wait()
    assert all(tensor.eq(6).all() for tensor in tensors)


@pytest.mark.gpu
def test_cpu_and_cuda_calls_of_one_group_are_ordered_separately(ranks):
    ranks.run(2, _both_devices, "cuda")


def _objects(rank, size, device):
    gathered, scattered, shared = [None] * size, [None], [{"from": rank}]
    dist.gather_object("x" * rank, gathered if rank == 1 else None, 1)
    dist.scatter_object_list(scattered, gathered[::-1] if rank == 1 else None, 1)
    dist.broadcast_object_list(shared, 2)
    if rank == 0:
        dist.send_object_list([("a", 1)], 1)
    if rank == 1:
        dist.recv_object_list(letter := [None], 0)
        assert letter == [("a", 1)]
    assert scattered == ["x" * (size - 1 - rank)] and shared == [{"from": 2}]


def test_objects_can_be_moved_by_every_call(ranks):
    ranks.run(3, _objects)


def _monitored(rank, size, device):
    # Before 2.14, dist.monitored_barrier insists on the name "gloo".
    barrier = dist.group.WORLD.monitored_barrier
    time.sleep(0.05 * rank)
    store().add("arrived", 1)
    barrier(PATIENCE)
    assert store().add("arrived", 0) == size
    if rank < 2:
        with pytest.raises(dist.DistBackendError, match="Ranks 2, 3 failed to pass"):
            barrier(timedelta(seconds=1), wait_all_ranks=True)
    meet("failed")


def test_a_monitored_barrier_names_the_missing_ranks_to_the_others(ranks):
    ranks.run(4, _monitored)


def _profiled(rank, size, device):
    def ones(count):
        return torch.ones(count, device=device)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        dist.all_reduce(ones(3))
        dist.broadcast(ones(4), 0, async_op=True).wait()
        dist.reduce(ones(5), 0)
        dist.all_gather_into_tensor(ones(12), ones(6))
        dist.reduce_scatter_tensor(ones(7), ones(14), async_op=True).wait()
        dist.all_to_all_single(ones(8), ones(8))
        dist.gather(ones(9), None if rank else [ones(9), ones(9)], 0)
        dist.scatter(ones(10), None if rank else [ones(10), ones(10)], 0)
        dist.recv(ones(11), 0) if rank else dist.send(ones(11), 1)
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [(event.name[5:], event.input_shapes) for event in events if event.name.startswith("yali:")]


def test_the_profiler_shows_names_and_sizes(ranks, device):
    first, second = ranks.run(2, _profiled, device)
    names = ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all", "gather"]
    common = [(name, [[count]]) for name, count in zip(names, [3, 4, 5, 6, 14, 8, 9], strict=True)]
    assert first == [*common, ("scatter", [[10], [10]]), ("send", [[11]])]
    assert second == [*common, ("scatter", []), ("recv", [[11]])]


def _profiled_futures(rank, size, device):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(300):
            dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
            with torch.profiler.record_function("awaited"):
                pass
        dist.barrier()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    calls, marks = ([e.time_range for e in events if e.name == name] for name in ("yali:all_reduce", "awaited"))
    assert len(calls) == 300 and all(call.end <= mark.start for call, mark in zip(calls, marks, strict=True))


def test_a_call_has_left_the_profiler_when_its_future_completes(ranks):
    """DDP waits only for the future. A call that ended after the profiler would write to freed memory."""
    ranks.run(2, _profiled_futures)
