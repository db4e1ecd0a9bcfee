"""Checks and times the calls that real programs make and a tuned benchmark leaves out, beside NCCL.

    python benchmarks/everyday.py [--random 300] [--seed 0] [--ranks 2 3 4 8] [--out FOLDER]

First come some fixed cases, each with its own target. Then come random ones, of any collective, type, operator, size,
alignment, allocator and mode, none of which should be slower than on NCCL. On the CPU they are small, and have no peer.
"""

import dataclasses
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import launch
import torch
import torch.distributed as dist
from calls import CALLS, Call, Data
from rank import Bench, use_expandable_segments
from report import KIB, MIB, MODE_NAMES, Run, size_name
from timing import Action, ratio, slowest
from torch.distributed.distributed_c10d import _coalescing_manager

FLOATS = ["float32", "bfloat16", "float16", "float64"]
TYPES = [*FLOATS, "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "int32", "int64"]  # PyTorch gives NCCL no others
REDUCTIONS = ["all_reduce", "reduce", "reduce_scatter"]
EXCHANGES = ["broadcast", "all_gather", "gather", "scatter", "all_to_all"]
LARGEST = {"cuda": 256 * MIB, "cpu": 64 * KIB}
COALESCED = 100


def coalesced(data: Data) -> Call:
    tensors = data.input.chunk(COALESCED)

    def run(group: Any) -> None:
        with _coalescing_manager(group):
            for tensor in tensors:
                dist.all_reduce(tensor, group=group)

    return Call(run, data.input, data.total)


def asynchronous(data: Data) -> Call:
    return Call(lambda group: dist.all_reduce(data.input, group=group, async_op=True).wait(), data.input, data.total)


MAKERS: dict[str, Callable[[Data], Call]] = CALLS | {"coalesced": coalesced, "async": asynchronous}


@dataclass(frozen=True)
class Case:
    call: str = "all_reduce"
    bytes: int = 64 * MIB
    dtype: str = "float32"
    operator: str = "SUM"
    shifts: tuple[int, ...] = (0,)  # how many elements into its allocation each buffer starts, on each rank in turn
    expandable: bool = False
    mode: str = "eager"
    target: float = 1

    def __str__(self) -> str:
        words = [self.call, f"{size_name(self.bytes)} of {self.dtype}", self.operator * (self.call in REDUCTIONS)]
        words += [f"shifted by {'/'.join(map(str, self.shifts))}" * any(self.shifts), "expandable" * self.expandable]
        return ", ".join(filter(None, [*words, MODE_NAMES[self.mode]]))


def fixed_cases(ranks: int) -> Iterator[Case]:
    for call in ("all_reduce", "all_gather", "reduce_scatter", "reduce"):
        yield from (Case(call), Case(call, expandable=True))
    yield from (Case(operator=operator, target=2.2) for operator in ("MAX", "PREMUL_SUM"))
    yield from (Case(dtype=dtype, target=2.2) for dtype in ("float64", "int32", "uint8"))
    yield Case(dtype="bfloat16", shifts=(1,), target=2)
    for call in ("all_gather", "reduce_scatter"):
        yield Case(call, (32 * MIB // ranks | 1) * 2 * ranks, "bfloat16", target=1.8)
    yield from (Case("coalesced", COALESCED * 16 * KIB, mode=mode, target=1.5) for mode in MODE_NAMES)
    yield Case("async", KIB, target=2)


def random_case(draws: random.Random, ranks: int, largest: int) -> Case:
    call, dtype = draws.choice(2 * REDUCTIONS + EXCHANGES), draws.choice(TYPES)
    operator = draws.choice(["SUM", "AVG", "PRODUCT", "MIN", "MAX", *["PREMUL_SUM"] * (dtype in FLOATS)])
    width = getattr(torch, dtype).itemsize
    count = max(int(4 * (largest / 4) ** draws.random()) // width, 1 if call in ("all_reduce", "reduce") else ranks)
    shifts = draws.choice([(0,), (0,), (draws.randrange(16),), tuple(draws.randrange(16) for _ in range(ranks))])
    return Case(call, count * width, dtype, operator, shifts, draws.random() < 0.5, draws.choice(list(MODE_NAMES)))


def await_mapping(bench: Bench, call: Action, part: int) -> None:
    """Repeats a call for as long as it goes by Stream, or for two seconds. A long all-to-all counts as Flash too."""
    deadline = time.monotonic() + 2
    while bench.device.type == "cuda":
        before = bench.gpu_info()["calls"]
        call()
        after = bench.gpu_info()["calls"]
        is_waiting = after["direct"] == before["direct"] and (after["flash"] == before["flash"] or part > 512 * KIB)
        if not slowest(is_waiting and time.monotonic() < deadline):
            return


def measure_case(bench: Bench, case: Case) -> dict[str, Any]:
    dtype, shift = getattr(torch, case.dtype), case.shifts[dist.get_rank() % len(case.shifts)]
    buffer = torch.empty(case.bytes // dtype.itemsize + shift, dtype=dtype, device=bench.device)[shift:]
    data = Data(buffer, case.operator if case.call in REDUCTIONS else "SUM", shift)
    call = MAKERS[case.call](data)

    def check(one_call: Action) -> None:
        if call.result is not None:
            call.result.view(torch.uint8).fill_(0x7F)
        data.refill()
        one_call()
        if call.result is not None and not torch.equal(
            call.result.view(torch.uint8), call.expected().view(torch.uint8)
        ):
            raise RuntimeError(f"wrong result: {case}")

    runs = {name: functools.partial(call.run, group) for name, group in bench.groups.items()}
    check(runs["yali"])
    await_mapping(bench, runs["yali"], case.bytes // data.ranks * (case.call == "all_to_all"))
    timers = {name: bench.clock.timer(run, case.mode, check if name == "yali" else None) for name, run in runs.items()}
    figures = bench.clock.medians(timers)
    return {"name": str(case), **dataclasses.asdict(case), **figures, **ratio(figures)}


def measure(bench: Bench) -> dict[str, Any]:
    ranks, largest, draws = dist.get_world_size(), LARGEST[bench.device.type], random.Random(bench.arguments.seed)
    fixed = [case for case in fixed_cases(ranks) if case.bytes <= largest]
    cases = fixed + [random_case(draws, ranks, largest) for _ in range(bench.arguments.random)]
    if bench.device.type == "cpu":
        bench.groups.pop("peer")  # Gloo lacks many of these
        cases = [dataclasses.replace(case, expandable=False, mode="eager") for case in cases]
    rows: dict[int, dict[str, Any]] = {}
    for expandable in (False, True):
        use_expandable_segments(expandable)
        chosen = [(index, case) for index, case in enumerate(cases) if case.expandable == expandable]
        rows |= {index: measure_case(bench, case) for index, case in bench.progress(chosen)}
    ordered = [rows[index] for index in range(len(cases))]
    return {"rows": ordered[: len(fixed)], "random": ordered[len(fixed) :]}


def line(row: dict[str, Any]) -> str:
    beside = f"{row['peer']['us']:10.1f}{row['ratio']:8.2f}{row['target']:8.2f}" if "ratio" in row else ""
    return f"{row['name']:84}{row['yali']['us']:10.1f}{beside}"


def table(run: Run) -> Iterator[str]:
    yield f"\n{run['label']}: {run['hardware']}, PyTorch {run['torch']}, Yali {run['yali']}, beside {run['peer']}"
    yield f"{'Results checked. Median of the slowest rank, in us.':84}{'Yali':>10}{'peer':>10}   ratio  target"
    yield from map(line, run["rows"])
    yield f"{len(run['random'])} random calls gave exact results."
    if timed := sorted((row for row in run["random"] if "ratio" in row), key=lambda row: row["ratio"]):
        yield f"Their median ratio is {statistics.median(row['ratio'] for row in timed):.2f}, and these are the lowest:"
        yield from map(line, timed[:5])


def missed_targets(runs: list[Run]) -> Iterator[str]:
    for run in runs:
        if any("ratio" not in row for row in run["rows"]):
            yield f"{run['label']}: there is no peer"
        for row in run["rows"] + run["random"]:
            if row.get("ratio", row["target"]) < row["target"]:
                yield f"{run['label']}: {row['name']}: {row['ratio']:.2f} instead of {row['target']}"
        for usual, row in zip(run["rows"], run["rows"][1:], strict=False):
            if row["expandable"] and (slowdown := row["yali"]["us"] / usual["yali"]["us"]) > 1.1:
                yield f"{run['label']}: {row['name']}: {slowdown:.2f} times as long as with the default allocator"


def main() -> None:
    parser = launch.make_parser(__doc__, ranks=[2, 3, 4, 8], batch_ms=1)
    parser.add_argument("--random", type=int, default=300, help="how many random calls")
    parser.add_argument("--seed", type=int, default=0)
    parser.set_defaults(batches=5)
    arguments = launch.parse(parser)
    runs = launch.run_all(arguments, measure, "everyday.json", tabulate=lambda run: "\n".join(table(run)))
    launch.conclude(arguments, runs, missed_targets)


if __name__ == "__main__":
    main()
