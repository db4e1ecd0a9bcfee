"""What every benchmark's rank does around its measurements. mpirun runs this file, with the path of a saved job."""

import argparse
import ctypes
import gc
import json
import os
import pickle
import platform
import re
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from timing import Clock, slowest
from tqdm import tqdm

import yali_torch

FIRST_NCCL_TO_SHARE_A_GPU = 23000
TIMEOUT = timedelta(minutes=2)

Case = TypeVar("Case")


@dataclass
class Bench:
    """What a rank measures with."""

    arguments: argparse.Namespace
    device: torch.device
    ranks_per_gpu: int
    groups: dict[str, Any]  # "yali" and, if there is one, "peer"
    clock: Clock

    def progress(self, cases: Sequence[Case]) -> Iterable[Case]:
        quiet = True if dist.get_rank() else None
        bar: Iterable[Case] = tqdm(cases, f"{dist.get_world_size()} ranks", leave=False, disable=quiet)
        return bar

    def gpu_info(self) -> dict[str, Any]:
        """Empty on the CPU."""
        if self.device.type != "cuda":
            return {}
        torch.cuda.synchronize()
        return dict(yali_torch.info(self.groups["yali"])["cuda"])

    def direct_calls(self) -> int:
        return int(self.gpu_info().get("calls", {}).get("direct", 0))


# Runs on every rank, and returns the run's "rows" and whatever else it should record.
Measure = Callable[[Bench], dict[str, Any]]


@dataclass
class Job:
    measure: Measure
    arguments: argparse.Namespace
    ranks: int
    ranks_per_gpu: int
    folder: Path

    @property
    def results(self) -> Path:
        return self.folder / "results.json"

    def save(self) -> Path:
        path = self.folder / "job.pickle"
        path.write_bytes(pickle.dumps(self))
        return path


def nccl_version() -> int:
    """Of the library that is loaded, which need not be the one PyTorch was built with."""
    version = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    return version.value


def make_peer(job: Job) -> tuple[Any, str]:
    """The peer's group, or None, and its name or why there is none."""
    if job.arguments.device == "cpu":
        return dist.new_group(backend="gloo", timeout=TIMEOUT), "Gloo"
    version = nccl_version()
    name = f"NCCL {version // 10000}.{version // 100 % 100}.{version % 100}"
    if job.ranks_per_gpu > 1 and version < FIRST_NCCL_TO_SHARE_A_GPU:
        return None, f"no peer ({name} refuses ranks that share a GPU: pass 2.30 or later with --nccl)"
    return dist.new_group(backend="nccl", timeout=TIMEOUT), name


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))
    return model[1] if model else platform.machine()


def pin_to_own_cores(rank: int, ranks: int) -> None:
    """Two ranks on one core's threads would slow each other, and a rank that moves loses its cache."""
    cores = sorted(os.sched_getaffinity(0))
    share = len(cores) // ranks
    if share >= 2:
        os.sched_setaffinity(0, cores[rank * share : (rank + 1) * share])


def await_first_mapping(device: torch.device) -> None:
    """It takes a process far longer than later ones, because it makes the context that they all use."""
    tensor, deadline = torch.zeros(4 << 20, device=device), time.monotonic() + 3
    while True:
        dist.all_reduce(tensor)
        if not slowest(yali_torch.info()["cuda"]["calls"]["direct"] == 0 and time.monotonic() < deadline):
            return


def use_expandable_segments(wanted: bool) -> None:
    """For the tensors that are made from now on."""
    gc.collect()
    torch.cuda.empty_cache()
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{wanted}")


def run(rank: int, job: Job) -> None:
    arguments, device = job.arguments, torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    pin_to_own_cores(rank, job.ranks)
    # The benchmark's own bookkeeping runs on a group that is not timed.
    dist.init_process_group("yali", f"file://{job.folder}/store", TIMEOUT, job.ranks, rank)
    if device.type == "cuda" and job.ranks > 1:
        await_first_mapping(device)
    peer, peer_name = make_peer(job)
    if arguments.islands > 1:
        os.environ["YALI_ISLAND"] = str(rank * arguments.islands // job.ranks)
        os.environ["YALI_FIXED_ORDER"] = str(int(arguments.fixed_order))
    groups = {"yali": dist.new_group(backend="yali", timeout=TIMEOUT), **({"peer": peer} if peer else {})}
    clock = Clock(device, arguments.batches, arguments.batch_ms / 1e3)
    bench = Bench(arguments, device, job.ranks_per_gpu, groups, clock)

    measured = job.measure(bench)

    if rank == 0:
        about = {"device": device.type, "ranks": job.ranks, "hardware": hardware(device), "peer": peer_name}
        about |= {"torch": torch.__version__, "yali": yali_torch.__version__, "blocks": bench.gpu_info().get("blocks")}
        about["islands"] = len(yali_torch.info(groups["yali"])["islands"])
        about["fixed_order"] = arguments.fixed_order
        job.results.write_text(json.dumps(about | measured), encoding="utf-8")
    gc.collect()  # NCCL cannot be destroyed while a graph of its calls lives
    clock.wait_for_all()
    dist.destroy_process_group()


def run_forked(rank: int, job: Job, environment: dict[str, str]) -> None:
    """The fork server's own environment is that of the first run."""
    os.environ.clear()
    os.environ.update(environment)
    run(rank, job)


if __name__ == "__main__":
    run(int(os.environ["OMPI_COMM_WORLD_RANK"]), pickle.loads(Path(sys.argv[1]).read_bytes()))
