"""What each rank of the benchmark does."""

import ctypes
import itertools
import json
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from calls import CALLS, Call, Data, bus_factor
from tqdm import tqdm

import yali_torch

MOST_CALLS_PER_BATCH = {"eager": 1000, "graph": 200}
FIRST_NCCL_TO_SHARE_A_GPU = 23000
TIMEOUT = timedelta(minutes=2)


@dataclass
class Job:
    device: str
    ranks: int
    calls: list[str]
    modes: list[str]
    dtypes: list[str]
    sizes: list[int]
    batches: int
    batch_seconds: float
    folder: Path

    @property
    def results(self) -> Path:
        return self.folder / "results.json"


def slowest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


class Case:
    """One library making one call."""

    def __init__(self, group: Any, data: Data, call: Call, batch_seconds: float) -> None:
        self.group = group
        self.data = data
        self.call = call
        self.batch_seconds = batch_seconds

    def eager(self, calls: int) -> Callable[[], None]:
        def run() -> None:
            for _ in range(calls):
                self.call.run(self.group)

        return run

    def graph(self, calls: int) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also empty the allocator's cache for each capture.
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            self.eager(calls)()
            graph.capture_end()
        return graph.replay

    def check(self, one_call: Callable[[], None], name: str) -> None:
        result = self.call.result
        if result is not None:
            result.fill_(torch.nan)
        self.data.refill()
        one_call()
        if result is not None and not torch.equal(result, self.call.expected()):
            raise RuntimeError(f"{name} gave a wrong result for {len(self.data.input)} x {result.dtype}")

    def seconds(self, one_call: Callable[[], None], batch: Callable[[], None]) -> float:
        """The slowest rank's time for the batch. An untimed call before it lines the ranks up."""
        if not self.data.input.is_cuda:
            self.data.refill()  # sums that overflow could slow a CPU
            one_call()
            start = time.perf_counter()
            batch()
            return slowest(time.perf_counter() - start)
        torch.cuda.synchronize()
        dist.barrier()
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        one_call()
        before.record()
        batch()
        after.record()
        after.synchronize()
        return slowest(before.elapsed_time(after) / 1e3)

    def prepare(self, mode: str, name: str) -> Callable[[], float]:
        """Checks the result, and returns a function that times one batch in microseconds per call."""
        make = self.graph if mode == "graph" else self.eager
        self.eager(1)()  # NCCL connects a pair when it first talks, which it cannot do in a capture
        one_call = make(1)
        self.check(one_call, f"{name} ({mode})")
        calls, batch = 1, one_call
        for _ in range(2):  # one call alone seems slower than it is
            wanted = int(calls * self.batch_seconds / self.seconds(one_call, batch))
            calls = max(1, min(MOST_CALLS_PER_BATCH[mode], wanted))
            batch = make(calls)
        # A whole replay in front keeps the GPU busy while the timed one is being launched.
        lead_in = batch if mode == "graph" else one_call
        return lambda: self.seconds(lead_in, batch) / calls * 1e6


def nccl_version() -> int:
    """Of the library that is loaded, which need not be the one PyTorch was built with."""
    version = ctypes.c_int()
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    return version.value


def make_peer(job: Job) -> tuple[Any, str]:
    """The peer's group, or None, and its name or why there is none."""
    if job.device == "cpu":
        return dist.new_group(backend="gloo", timeout=TIMEOUT), "Gloo"
    version = nccl_version()
    name = f"NCCL {version // 10000}.{version // 100 % 100}.{version % 100}"
    if job.ranks > torch.cuda.device_count() and version < FIRST_NCCL_TO_SHARE_A_GPU:
        return None, f"no peer ({name} refuses ranks that share a GPU: pass 2.30 or later with --nccl)"
    return dist.new_group(backend="nccl", timeout=TIMEOUT), name


def first_call_bytes(group: Any, device: torch.device) -> int:
    """The memory that this rank's first call takes."""
    tensor = torch.ones(1, device=device)

    def in_use() -> int:
        if device.type == "cpu":
            spans = re.findall(r"^(\w+)-(\w+) .*memfd:yali", Path("/proc/self/maps").read_text("utf-8"), re.MULTILINE)
            return sum(int(end, 16) - int(start, 16) for start, end in spans) // dist.get_world_size()
        torch.cuda.synchronize()
        dist.barrier()
        free, _ = torch.cuda.mem_get_info()
        dist.barrier()
        return -free // len(range(device.index, dist.get_world_size(), torch.cuda.device_count()))

    before = in_use()
    dist.all_reduce(tensor, group=group)
    return in_use() - before


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text("utf-8"))
    return model[1] if model else platform.machine()


def figures(microseconds: list[float], size: int, bus: float) -> dict[str, float]:
    """The columns of nccl-tests."""
    median = statistics.median(microseconds)
    algbw = size / median / 1e3
    values = {"us": median, "algbw_gbs": algbw, "busbw_gbs": algbw * bus}
    return {name: float(f"{value:.4g}") for name, value in values.items()}


def pin_to_own_cores(rank: int, ranks: int) -> None:
    """Small eager calls are bound by the host, and two ranks on one core's threads would slow each other."""
    cores = sorted(os.sched_getaffinity(0))
    share = len(cores) // ranks
    if share >= 2:
        os.sched_setaffinity(0, cores[rank * share : (rank + 1) * share])


def measure_row(
    job: Job, groups: dict[str, Any], device: torch.device, call_name: str, mode: str, dtype_name: str, size: int
) -> dict[str, Any]:
    dtype = getattr(torch, dtype_name)
    data = Data(size // dtype.itemsize, dtype, device)
    call = CALLS[call_name](data)
    timers = {
        name: Case(group, data, call, job.batch_seconds).prepare(mode, f"{name}'s {call_name}")
        for name, group in groups.items()
    }
    # The libraries take turns, so that a slow spell of the machine hits both.
    batches = [{name: timer() for name, timer in timers.items()} for _ in range(job.batches)]
    row: dict[str, Any] = {"call": call_name, "mode": mode, "dtype": dtype_name, "bytes": size}
    bus = bus_factor(call_name, job.ranks)
    row |= {name: figures([batch[name] for batch in batches], size, bus) for name in groups}
    return row | ({"ratio": round(row["peer"]["us"] / row["yali"]["us"], 3)} if "peer" in groups else {})


def measure_on_rank(rank: int, job: Job) -> None:
    device = torch.device("cuda", rank % torch.cuda.device_count()) if job.device == "cuda" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        pin_to_own_cores(rank, job.ranks)
    # The benchmark's own bookkeeping runs on a group that is not timed.
    dist.init_process_group("yali", f"file://{job.folder}/store", TIMEOUT, job.ranks, rank)
    peer, peer_name = make_peer(job)
    groups = {"yali": dist.new_group(backend="yali", timeout=TIMEOUT), **({"peer": peer} if peer else {})}
    workspace = first_call_bytes(groups["yali"], device)

    cases = list(itertools.product(job.calls, job.modes, job.dtypes, job.sizes))
    progress = tqdm(cases, f"{job.ranks} ranks", leave=False, disable=True if rank else None)
    rows = [measure_row(job, groups, device, *case) for case in progress]

    if rank == 0:
        run = {"device": job.device, "ranks": job.ranks, "hardware": hardware(device), "peer": peer_name}
        run |= {"torch": torch.__version__, "yali": yali_torch.__version__, "first_call_bytes": workspace, "rows": rows}
        job.results.write_text(json.dumps(run), encoding="utf-8")
    dist.destroy_process_group()
