"""Programs that reach NCCL in different ways and know nothing of Yali.

python tests/nccl_clients.py CLIENT sum|kill RANK RANKS PORT FOLDER
"""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import numpy as np

COUNT = 1 << 20


def values_of(rank):
    return np.random.default_rng(rank).standard_normal(COUNT, np.float32)


def tree_sum(parts):
    return parts[0] if len(parts) == 1 else tree_sum(parts[: len(parts) // 2]) + tree_sum(parts[len(parts) // 2 :])


def from_rank_0(rank, path, make):
    if rank == 0:
        path.with_suffix(".draft").write_bytes(pickle.dumps(make()))
        path.with_suffix(".draft").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return pickle.loads(path.read_bytes())


# Each client returns ways to start the sum of the ranks' values, and a function that reads the latest.


def through_torch(rank, ranks, port, folder):
    import torch
    import torch.distributed as dist

    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", f"file://{folder}/store", rank=rank, world_size=ranks, device_id=device)
    own = torch.from_numpy(values_of(rank)).to(device)
    total, graph, child = own.clone(), torch.cuda.CUDAGraph(), dist.new_group()
    dist.all_reduce(total)
    with torch.cuda.graph(graph):
        dist.all_reduce(total.copy_(own))
    ways = [lambda: dist.all_reduce(total.copy_(own)), lambda: dist.all_reduce(total.copy_(own), group=child)]
    return [*ways, graph.replay], lambda: total.cpu().numpy()


def through_cupy(rank, ranks, port, folder):
    import cupy
    from cupy.cuda import nccl

    cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
    comm = nccl.NcclCommunicator(ranks, from_rank_0(rank, folder / "id", nccl.get_unique_id), rank)
    stream = cupy.cuda.Stream(non_blocking=True).use()
    own, total = cupy.asarray(values_of(rank)), cupy.zeros(COUNT, cupy.float32)

    def eager():
        comm.allReduce(own.data.ptr, total.data.ptr, COUNT, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, stream.ptr)

    def read():
        result = total.get()
        total.fill(0)
        return result

    eager()
    stream.begin_capture()
    eager()
    graph = stream.end_capture()
    return [eager, lambda: graph.launch(stream)], read


def through_jax(rank, ranks, port, folder):
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    gpu = rank % len(list(Path("/dev").glob("nvidia[0-9]*"))) if "CUDA_VISIBLE_DEVICES" not in os.environ else 0
    jax.distributed.initialize(f"127.0.0.1:{port}", ranks, rank, [gpu], coordinator_bind_address=f"127.0.0.1:{port}")
    mesh, split = jax.sharding.Mesh(np.array(jax.devices()), ("ranks",)), PartitionSpec("ranks")
    own = jax.make_array_from_process_local_data(NamedSharding(mesh, split), values_of(rank))
    psum = jax.jit(
        jax.shard_map(lambda part: jax.lax.psum(part, "ranks"), mesh=mesh, in_specs=split, out_specs=PartitionSpec())
    )

    # A data-parallel training step, whose gradient XLA sums by itself.
    rows = own.reshape(-1, 1024)
    step = jax.jit(lambda weights, rows: weights - 0.25 * jax.grad(lambda w: ((rows @ w - 1) ** 2).mean())(weights))
    weights = step(np.zeros(1024, np.float32), rows)
    expected = 0.5 * np.concatenate([values_of(peer) for peer in range(ranks)]).reshape(-1, 1024).mean(0)
    np.testing.assert_allclose(np.asarray(weights.addressable_data(0)), expected, atol=1e-4)

    latest = {}
    return [lambda: latest.update(total=psum(own))], lambda: np.asarray(latest["total"].addressable_data(0))


CLIENTS = {"torch": through_torch, "cupy": through_cupy, "jax": through_jax}


def main(client, task, rank, ranks, port, folder):
    rank, ranks = int(rank), int(ranks)
    ways, read = CLIENTS[client](rank, ranks, port, Path(folder))
    expected = tree_sum([values_of(peer) for peer in range(ranks)])
    for start in ways * 3:
        start()
        assert np.array_equal(read(), expected), "these are not the bits of Yali's tree"
    if task == "kill":
        if rank == 1:
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
        ways[0]()
        print("has read", read()[0], flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
