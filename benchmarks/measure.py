"""What each rank of collectives.py measures."""

import functools
import itertools
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import peers
import torch
import torch.distributed as dist
from calls import CALLS, Call, Data, bus_factor
from rank import Bench
from timing import Action, Timer, ratio, rounded

SMALLEST_ZERO_COPY = 256 << 10
SMALLEST_FIRST_SIGHT = 64 << 20


def require_equal(result: torch.Tensor, expected: torch.Tensor, name: str) -> None:
    if not torch.equal(result, expected):
        raise RuntimeError(f"{name} gave a wrong result of {len(result)} x {result.dtype}")


def checked_timer(bench: Bench, name: str, mode: str, data: Data, call: Call) -> Timer:
    def check(one_call: Action) -> None:
        if call.result is not None:
            call.result.fill_(torch.nan)
        data.refill()
        one_call()
        if call.result is not None:
            require_equal(call.result, call.expected(), f"{name} ({call.run.__qualname__.split('.')[0]}, {mode})")

    # The further peers that use a group use NCCL's.
    run = functools.partial(call.run, bench.groups.get(name, bench.groups.get("peer")))
    maps_buffers = name == "yali" and data.input.nbytes >= SMALLEST_ZERO_COPY
    return bench.clock.timer(run, mode if call.capturable else "eager", check, data.refill, maps_buffers)


def first_sight(bench: Bench, data: Data) -> dict[str, Any]:
    """Times single allreduces, each on an allocator segment that no call has seen."""
    # The allocator keeps each stream's segments apart, so this one's buffer is never cut from an older segment.
    stream = torch.cuda.Stream()
    flag, expected = data.input.new_zeros(1), data.total()
    data.refill()

    def once(name: str) -> float:
        group = bench.groups[name]
        torch.cuda.empty_cache()
        with torch.cuda.stream(stream):
            fresh = torch.empty_like(data.input)

        def lead_in() -> None:
            fresh.copy_(data.input)  # keeps the GPU busy while the timed call is being launched
            dist.all_reduce(flag, group=group)

        seconds = bench.clock.seconds(lead_in, lambda: dist.all_reduce(fresh, group=group))
        require_equal(fresh, expected, f"{name} (all_reduce, first sight)")
        return seconds * 1e6

    before = bench.direct_calls()
    figures = bench.clock.medians({name: functools.partial(once, name) for name in bench.groups})
    return {**figures, **ratio(figures), "zero_copy": bench.direct_calls() > before}


def measure_row(
    bench: Bench, further: list[peers.Peer], call_name: str, mode: str, dtype_name: str, size: int
) -> dict[str, Any]:
    dtype = getattr(torch, dtype_name)
    data = Data(torch.empty(size // dtype.itemsize, dtype=dtype, device=bench.device))
    cases = dict.fromkeys(bench.groups, (data, CALLS[call_name](data)))
    if call_name == "all_reduce":
        for peer in further:
            cases |= peer(mode, data)
    timers = {name: checked_timer(bench, name, mode, *case) for name, case in cases.items()}
    time_yali, ran_direct = timers["yali"], []

    def time_and_watch_yali() -> float:
        before = bench.direct_calls()
        microseconds = time_yali()
        ran_direct.append(bench.direct_calls() > before)
        return microseconds

    figures = bench.clock.medians(timers | {"yali": time_and_watch_yali})
    for columns in figures.values():  # those of nccl-tests
        algbw = size / columns["us"] / 1e3
        columns |= {"algbw_gbs": rounded(algbw), "busbw_gbs": rounded(algbw * bus_factor(call_name, data.ranks))}
    row: dict[str, Any] = {"call": call_name, "mode": mode, "dtype": dtype_name, "bytes": size}
    row |= {**figures, **ratio(figures), "zero_copy": all(ran_direct)}
    wanted = "first-sight" in bench.arguments.peers and size >= SMALLEST_FIRST_SIGHT
    if wanted and (call_name, mode) == ("all_reduce", "eager"):
        row["first_sight"] = first_sight(bench, data)
    return row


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


def measure(bench: Bench) -> dict[str, Any]:
    arguments = bench.arguments
    memory = {}
    if arguments.islands > 1 and bench.device.type == "cuda" and "peer" in bench.groups:
        first_call_bytes(dist.new_group(backend="nccl"), bench.device)  # which loads NCCL's kernels
        memory["peers_first_call_bytes"] = first_call_bytes(bench.groups["peer"], bench.device)
    memory["first_call_bytes"] = first_call_bytes(bench.groups["yali"], bench.device)
    cases = list(itertools.product(arguments.calls, arguments.modes, arguments.dtypes, arguments.sizes))
    with ExitStack() as cleanup:
        further, absent = peers.set_up(bench, cleanup)
        rows = [measure_row(bench, further, *case) for case in bench.progress(cases)]
        bench.clock.wait_for_all()
    return {**memory, "absent": absent, "rows": rows}
