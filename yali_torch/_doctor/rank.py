"""A rank of the doctor's trial. Its arguments: device, rank, ranks, and the backend to compare with, if any."""

import statistics
import sys
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import yali_torch
from yali_torch._doctor.children import record, shared_folder
from yali_torch._doctor.finding import Facts

_SIZES = {"cpu": [1 << 10, 16 << 20], "cuda": [1 << 10, 64 << 20]}
_TIMEOUT = timedelta(seconds=60)
_BATCHES, _BATCH_SECONDS, _MOST_CALLS = 5, 0.02, 500


def _check(tensor: torch.Tensor, group: Any) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pattern = torch.arange(len(tensor), dtype=torch.int32, device=tensor.device) % 4099 + 1
    tensor.copy_(pattern * (rank + 1))
    dist.all_reduce(tensor, group=group)
    if wrong := int((tensor != pattern * (ranks * (ranks + 1) // 2)).sum()):
        raise RuntimeError(f"the allreduce got {wrong} of {len(tensor)} elements wrong")
    tensor.zero_()  # so that the timed sums do not overflow


def _seconds_per_call(tensor: torch.Tensor, group: Any, calls: int) -> float:
    """The slowest rank's."""

    def now() -> float:
        if tensor.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    dist.all_reduce(tensor, group=group)  # lines the ranks up
    start = now()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    seconds = torch.tensor((now() - start) / calls, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def _measure(device: str, size: int, group: Any) -> Facts:
    tensor = torch.empty(size // 4, dtype=torch.float32, device=device)
    _check(tensor, group)
    calls = max(1, min(_MOST_CALLS, int(_BATCH_SECONDS / _seconds_per_call(tensor, group, 2))))
    seconds = statistics.median(_seconds_per_call(tensor, group, calls) for _ in range(_BATCHES))
    _check(tensor, group)  # by now the buffer may run zero-copy
    return {"bytes": size, "us": round(seconds * 1e6, 2)}


def _run(device: str, rank: int, ranks: int, peer: str) -> None:
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("yali", f"file://{shared_folder()}/store", _TIMEOUT, ranks, rank)

    def publish(name: str, facts: Facts) -> None:
        dist.barrier()  # every rank's checks have passed
        if rank == 0:
            record(name, facts)
        dist.barrier()

    # Yali goes first, so that its figures stand even if the peer fails.
    publish("yali", {"times": [_measure(device, size, None) for size in _SIZES[device]], "info": yali_torch.info()})
    if peer:
        group = dist.new_group(backend=peer, timeout=_TIMEOUT)
        publish("peer", {"times": [_measure(device, size, group) for size in _SIZES[device]]})
    dist.destroy_process_group()


if __name__ == "__main__":
    try:
        _run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    except Exception as error:
        record(f"error {sys.argv[2]}", {"rank": int(sys.argv[2]), "at": time.monotonic(), "message": repr(error)})
        raise
