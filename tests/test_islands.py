"""Groups that are several islands. On the GPU they cross by NCCL where it takes the ranks, and else by the host."""

import os
import shutil
import subprocess
import sys

import pytest
import test_allreduce
import test_async
import test_coalescing
import test_exchange
import test_graphs
import test_groups
import test_messages
import test_parts
import test_workloads
import torch
import torch.distributed as dist
from ranks import Ranks, before_rank_0, new_group, on_islands
from reference import FLOATS, OPERATORS, assert_same_result, operator, random_values, reduce, reduce_across
from test_allreduce import PERIOD, tiled
from torch.distributed.device_mesh import init_device_mesh

import yali_torch
from yali_torch import _nccl

# Even, interleaved and uneven, with a lone rank among three islands, and one rank each.
LAYOUTS = ["aabb", "ababa", "abbcc", "abc"]


def islands_of(labels):
    return [[rank for rank, own in enumerate(labels) if own == label] for label in dict.fromkeys(labels)]


def has_bridge(size):
    shares = (
        _nccl.loaded_version() >= _nccl.FIRST_TO_SHARE_A_GPU and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    )
    return torch.cuda.device_count() >= size or shares


def run_on(ranks, labels, body, device, *arguments, **variables):
    return ranks.run(len(labels), body, device, *arguments, environment=on_islands(labels, **variables), timeout=60)


def _promised_bits(rank, size, device, islands):
    for index, (dtype, names) in enumerate(OPERATORS.items()):
        inputs = [random_values(PERIOD, dtype, seed) for seed in range(size)]
        for name in names:
            expected, op = reduce_across(inputs, name, islands), operator(name, rank)
            for count in (3, 400_000 // dtype.itemsize + 1):
                dist.all_reduce(tensor := tiled(inputs[rank].to(device), count), op)
                assert_same_result(tensor, tiled(expected, count), f"{name} of {count} x {dtype}")
            whole = inputs[rank][: size * 500].to(device, copy=True)
            dist.reduce_scatter_tensor(part := whole.view(size, -1)[rank], whole, op)
            assert_same_result(part, expected[rank * 500 :][:500], f"scattered {name} of {dtype}")
        dist.reduce(tensor := inputs[rank].to(device, copy=True), root := index % size, op)
        assert_same_result(tensor, expected if rank == root else inputs[rank], f"{name} of {dtype} to {root}")
    return yali_torch.info()


@pytest.mark.parametrize("labels", LAYOUTS)
def test_every_type_and_operator_gives_the_promised_bits(ranks, device, labels):
    islands = islands_of(labels)
    infos = run_on(ranks, labels, _promised_bits, device, islands, YALI_FIXED_ORDER="1")
    for label, info in zip(labels, infos, strict=True):
        *within, across = info[device]["path"].split("+")
        assert info["islands"] == islands and "YALI_ISLAND" in info[device]["why"]
        assert across == ("nccl" if device == "cuda" and has_bridge(len(labels)) else "gloo")
        assert len(within) == (labels.count(label) > 1) and info[device]["calls"]["across_islands"] > 100


def _exact_in_any_order(rank, size, device):
    """Powers of two, for which NCCL's roundings are exact too."""
    for dtype, names in OPERATORS.items():
        inputs = [
            (torch.arange(size * 50).roll(peer) % 3 == peer % 3).add(not dtype.is_complex).to(dtype)
            for peer in range(size)
        ]
        for name in (name for name in names if name != "PREMUL_SUM"):
            expected, op = reduce(inputs, name), operator(name, rank)
            dist.all_reduce(tensor := inputs[rank].to(device, copy=True), op)
            assert_same_result(tensor, expected, f"{name} of {dtype}")
            parts = [part.to(device, copy=True) for part in inputs[rank].chunk(size)]
            dist.reduce_scatter(part := torch.empty_like(parts[0]), parts, op)
            assert_same_result(part, expected.chunk(size)[rank], f"scattered {name} of {dtype}")
    for dtype in FLOATS:
        factor = torch.tensor(0.1, device=device) if rank % 2 else float(torch.tensor(0.1))
        dist.all_reduce(tensor := torch.ones(5, dtype=dtype, device=device), dist._make_nccl_premul_sum(factor))
        assert tensor.eq(torch.tensor(0.1).to(dtype).item() * size).all(), dtype


@pytest.mark.gpu
def test_by_default_every_type_and_operator_is_right(ranks):
    run_on(ranks, "aabb", _exact_in_any_order, "cuda")


def _deterministic(rank, size, device):
    inputs = [torch.randn(100_000, generator=torch.Generator().manual_seed(peer)).bfloat16() for peer in range(size)]
    options = dist.ProcessGroupNCCL.Options()
    options.config.net_name = "no such network"
    refused = dist.new_group(pg_options=options)
    with pytest.raises(dist.DistBackendError, match="NCCL has failed"):
        dist.all_reduce(inputs[rank].to(device), group=refused)
    dist.all_reduce(inputs[rank].to(device))
    assert [yali_torch.info()["cuda"][key] for key in ("path", "workspace_bytes")] == ["nccl", 0]
    torch.use_deterministic_algorithms(True)
    try:
        dist.all_reduce(tensor := inputs[rank].to(device))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_result(tensor, reduce_across(inputs, "SUM", islands_of("aabb")))


@pytest.mark.gpu
def test_nccl_gets_its_options_and_pytorchs_deterministic_mode_the_fixed_order(ranks):
    if not has_bridge(4):
        pytest.skip("needs four GPUs, or an NCCL that lets ranks share one")
    run_on(ranks, "aabb", _deterministic, "cuda")


def _longer_than_the_scratch(rank, size, device):
    count = size * 5_000_003
    position = torch.arange(count, dtype=torch.int32, device=device)
    expected = position * (size * (size + 1) // 2)
    dist.all_reduce(tensor := position * (rank + 1))
    assert torch.equal(tensor, expected)
    dist.reduce_scatter_tensor(part := position.new_empty(count // size), position * (rank + 1))
    assert torch.equal(part, expected.view(size, -1)[rank])


def _moves(rank, size, device):
    for body in (
        test_exchange._broadcast,
        test_exchange._allgather,
        test_parts._gather_and_scatter,
        test_parts._all_to_all,
        _longer_than_the_scratch,
        test_exchange._barrier,
    ):
        body(rank, size, device)


@pytest.mark.parametrize("labels", LAYOUTS)
def test_every_collective_puts_each_element_in_its_place(ranks, device, labels):
    run_on(ranks, labels, _moves, device)


@pytest.mark.gpu
@pytest.mark.parametrize("labels", ["aabb", "abbcc"])
def test_the_fixed_order_takes_long_messages_in_pieces(ranks, labels):
    run_on(ranks, labels, _longer_than_the_scratch, "cuda", YALI_FIXED_ORDER="1")


def _lazily(rank, size, device):
    for body in (test_messages._any_source, test_exchange._allgather, test_messages._ring):
        body(rank, size, device)


def test_gloo_may_connect_each_pair_at_its_first_use(ranks):
    run_on(ranks, "aabc", _lazily, "cpu", TORCH_GLOO_LAZY_INIT="1")


def count_threads():
    return len(os.listdir("/proc/self/task"))


def _posted(rank, size, device):
    before, values = count_threads(), torch.full((1000, 1), rank)
    if rank == 0:
        works = [dist.irecv(value, 2) for value in values]
        assert count_threads() - before <= 3
    dist.barrier()
    if rank != 0:
        dist.send(values[0], 0, tag=1)
    if rank == 2:
        works = [dist.isend(value, 0) for value in values]
    if rank == 0:
        assert {dist.recv(values.new_empty(1), tag=1) for _ in range(2)} == {1, 2}
    for work in works if rank != 1 else []:
        work.wait()
    return values.unique().tolist()


def test_posted_receives_take_no_thread_each(ranks):
    assert run_on(ranks, "aab", _posted, "cpu") == [[2], [1], [2]]


def _to_a_mate(rank, size, device):
    """Across Gloo, a send would last until its receiver asks for its sender's messages."""
    with before_rank_0("sent"):
        if rank < 2:
            (dist.send if rank else dist.recv)(tensor := torch.tensor(rank), 1 - rank)
            assert tensor == 1


def test_a_message_between_mates_goes_through_shared_memory(ranks):
    run_on(ranks, "aab", _to_a_mate, "cpu")


@pytest.mark.parametrize(
    ("labels", "body"),
    [
        ("ab", test_allreduce._tensor_factor),
        ("aab", test_messages._there_and_back),
        ("aab", test_messages._long_batch),
        ("aabb", test_exchange._subgroups),
        ("ab", test_exchange._made_again),
        ("aabb", test_groups._meshes),
        ("aabb", test_workloads._fsdp_with_tensor_parallel),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_what_works_in_one_island_works_across(ranks, device, labels, body):
    run_on(ranks, labels, body, device, YALI_FIXED_ORDER=str(int(body is test_allreduce._tensor_factor)))


def test_asynchronous_calls_run_in_order_and_return_at_once_unless_gpu_data_crosses_by_the_host(ranks, device):
    run_on(ranks, "aab", test_async._in_order, device, device == "cpu" or has_bridge(3))


@pytest.mark.parametrize(
    ("labels", "body", "arguments"),
    [
        ("aab", test_messages._ring, ()),
        ("ab", test_messages._tags, (50_000,)),
        ("aabb", test_messages._any_source, ()),
        ("aab", test_groups._objects, ()),
        ("abab", test_groups._monitored, ()),
        ("aab", test_coalescing._lists, ()),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_what_works_on_the_cpu_of_one_island_works_across(ranks, labels, body, arguments):
    run_on(ranks, labels, body, "cpu", *arguments)


def _normalised(rank, size, device):
    x = torch.full((3, 1024), rank + 1.0, device=device)
    normalised, residual = yali_torch.all_reduce_rms_norm(x, torch.ones_like(x), x[0] / x[0] * 2, 0.0)
    assert residual.eq(11).all() and torch.allclose(normalised, torch.full_like(x, 2))


def test_the_fused_norm_falls_back_to_separate_steps(ranks, device):
    run_on(ranks, "aabb", _normalised, device)


def _captured(rank, size, device):
    dist.all_reduce(tensor := torch.ones(4, device=device))
    if not has_bridge(size):
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="cannot be captured"):
            dist.all_reduce(tensor.add_(1))
        return
    for name, make in test_graphs.CALLS.items():
        call = make(data := test_graphs.Data(torch.empty(size * 30_000, device=device)))
        call.run(None)  # NCCL connects at a first use
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            call.run(None)
        for _ in range(3):
            data.refill()
            graph.replay()
            assert call.result is None or torch.equal(call.result, call.expected()), name


@pytest.mark.gpu
@pytest.mark.parametrize("fixed", "01")
def test_a_call_across_nccl_can_be_captured(ranks, fixed):
    run_on(ranks, "aabb", _captured, "cuda", YALI_FIXED_ORDER=fixed)


def _pairs(rank, size, device):
    groups = [new_group(members) for members in ([0, 1], [2, 3], [0, 2], [1, 3])]
    own = [groups[rank // 2], groups[2 + rank % 2]]
    for group in own:
        dist.all_reduce(torch.ones(1, device=device), group=group)
    return [(info["islands"], info[device]["calls"]["across_islands"]) for info in map(yali_torch.info, own)]


def test_a_sub_group_inside_one_island_uses_only_yali(ranks, device):
    assert run_on(ranks, "aabb", _pairs, device) == [[([[0, 1]], 0), ([[0], [1]], 1)]] * 4


def _beside_gloo(rank, size, device):
    test_groups.start_again("gloo")
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"), backend_override={"tp": "yali"})
    assert test_groups.members_of(mesh.get_group("dp"), device) == [rank % 2, rank % 2 + 2]
    assert test_groups.members_of(mesh.get_group("tp"), device) == [rank // 2 * 2, rank // 2 * 2 + 1]
    info = yali_torch.info(mesh.get_group("tp"))
    return info["islands"], info[device]["calls"]["flash"]


def test_a_gloo_job_can_use_yali_inside_each_machine(ranks):
    assert run_on(ranks, "aabb", _beside_gloo, "cpu") == [([[0, 1]], 1)] * 4


def _sum_and_ring(rank, size, device):
    dist.all_reduce(total := torch.full((100_000,), rank + 1.0, device=device))
    assert total.eq(size * (size + 1) // 2).all()
    test_messages.exchange([(total.new_tensor([rank]), (rank + 1) % size)], [(total[:1], (rank - 1) % size)])
    assert total[0] == (rank - 1) % size
    info = yali_torch.info()
    return info["islands"], info["cuda"]["islands"]


@pytest.mark.gpu
def test_more_than_eight_gpu_ranks_form_several_islands():
    with Ranks() as many:
        results = many.run(9, _sum_and_ring, "cuda", timeout=120)
    assert results == [([[*range(9)]], [[0, 1, 2, 3, 4], [5, 6, 7, 8]])] * 9


PAIR_OF_RANKS = """
import datetime, os, sys, torch, torch.distributed as dist, yali_torch
child = os.fork()
rank = int(sys.argv[2]) + (child == 0)
dist.init_process_group("yali", f"file://{sys.argv[1]}/store", datetime.timedelta(seconds=60), 4, rank)
for group in (None, dist.new_group([1, 2, 3])):
    dist.all_reduce(total := torch.tensor(rank + 1), group=group)
    if group is None:
        info = yali_torch.info()
        os.write(1, f"{total.item()} {info['islands']} {info['cpu']['path']}\\n".encode())
dist.destroy_process_group()
assert child == 0 or os.wait()[1] == 0
"""
OWN_SHM = ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]


def run_two_pairs(folder, prefix):
    """The second pair runs under the prefix. Returns the lines of all outputs, and those of Yali among the errors."""
    if shutil.which(prefix[0]) is None or subprocess.call([*prefix, "true"], stderr=subprocess.DEVNULL) != 0:
        pytest.skip("cannot create namespaces")
    commands = [
        [*start, sys.executable, "-c", PAIR_OF_RANKS, folder, first] for start, first in (([], "0"), (prefix, "2"))
    ]
    pairs = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for command in commands
    ]
    outputs, errors = ("".join(both) for both in zip(*(pair.communicate(timeout=120) for pair in pairs), strict=True))
    assert [pair.returncode for pair in pairs] == [0, 0], errors
    results = [line for line in outputs.splitlines() if not line.startswith("[Gloo]")]
    return results, [line for line in errors.splitlines() if line.startswith("yali:")]


def test_containers_with_one_host_name_cross_by_gloo_with_one_warning(tmp_path):
    container = ["unshare", "--map-root-user", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc", *OWN_SHM]
    results, (warning,) = run_two_pairs(tmp_path, container)
    assert results == ["10 [[0, 1], [2, 3]] shared_memory+gloo"] * 4
    assert "ranks 0, 2 seem to be on one machine but cannot share memory" in warning and "--pid=host" in warning


def test_a_private_dev_shm_is_no_obstacle(tmp_path):
    assert run_two_pairs(tmp_path, ["unshare", "--mount", *OWN_SHM]) == (["10 [[0, 1, 2, 3]] shared_memory"] * 4, [])


def test_the_log_tells_islands_path_and_workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("YALI_LOG", "info")
    _, lines = run_two_pairs(tmp_path, ["env", "YALI_ISLAND=other"])
    assert "yali: info: rank 3 of 4: islands [[0, 1], [2, 3]]" in lines
    (line,) = (line for line in lines if "rank 0 of 4: CPU path shared_memory+gloo" in line)
    assert "YALI_ISLAND sets them apart" in line and int(line.split()[-2]) > 1 << 20
