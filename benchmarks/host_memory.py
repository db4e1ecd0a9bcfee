"""Checks and times an allreduce through mapped host memory, beside the rate at which PCIe copies both ways at once.

    python benchmarks/host_memory.py [--ranks 2 4 8] [--out FOLDER]

It is the path of GPUs without peer access, forced with YALI_TRANSPORT=host. A rank moves 2(N-1)/N times the message
over its GPU's link in each direction. At 64 MiB the ranks of a GPU should together reach 80% of the copy rate.
"""

import argparse
import os
from collections.abc import Iterator
from typing import Any

import launch
import torch
import torch.distributed as dist
from calls import Data, all_reduce
from measure import checked_timer
from rank import Bench
from report import KIB, MIB, MODE_NAMES, Run, size_name
from timing import Action, Timer, rounded

import yali_torch

LARGEST = 64 * MIB
MODES = {KIB: "graph", 64 * KIB: "graph", MIB: "graph", 16 * MIB: "eager", LARGEST: "eager"}
# Each direction alone shows whether the two really overlap. If they did not, the target would be too easy.
COPIES = {"both_ways": ["to_gpu", "to_host"], "to_gpu": ["to_gpu"], "to_host": ["to_host"]}
TARGET = 0.8


def copier(device: torch.device, directions: list[str]) -> Action:
    """Queues a copy in each direction. They run at once, and the current stream then waits for them."""
    copies = []
    for direction in directions:
        host = torch.zeros(LARGEST, dtype=torch.uint8, pin_memory=True)
        gpu = torch.zeros(LARGEST, dtype=torch.uint8, device=device)
        target, source = (gpu, host) if direction == "to_gpu" else (host, gpu)
        copies.append((torch.cuda.Stream(), target, source))

    def call() -> None:
        current = torch.cuda.current_stream()
        for stream, target, source in copies:
            stream.wait_stream(current)
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        for stream, _, _ in copies:
            current.wait_stream(stream)

    return call


def allreduce_timer(bench: Bench, size: int) -> Timer:
    data = Data(torch.zeros(size // 4, dtype=torch.float32, device=bench.device))
    return checked_timer(bench, "yali", MODES[size], data, all_reduce(data))


def require_host_path(bench: Bench) -> None:
    bench.clock.wait_for_all()
    used = yali_torch.info(bench.groups["yali"])["cuda"]
    if used["path"] != "host" or used["calls"]["direct"]:
        raise RuntimeError(f"the calls did not all go through host memory: {used}")


def measure(bench: Bench) -> dict[str, Any]:
    timers = {size_name(size): allreduce_timer(bench, size) for size in bench.progress(list(MODES))}
    # One rank of each GPU copies, since GPUs may share a switch. The others wait on the host meanwhile.
    is_first = dist.get_rank() < torch.cuda.device_count()
    for name, directions in COPIES.items():
        timers[name] = bench.clock.timer(copier(bench.device, directions if is_first else []))
    figures = bench.clock.medians(timers)
    require_host_path(bench)

    ranks, rows = dist.get_world_size(), []
    copy_gbs = {name: rounded(LARGEST / figures[name]["us"] / 1e3) for name in COPIES}
    for size, mode in MODES.items():
        us = figures[size_name(size)]["us"]
        link_gbs = bench.ranks_per_gpu * 2 * (ranks - 1) / ranks * size / us / 1e3
        rates = {"link_gbs": rounded(link_gbs), "of_copy_rate": rounded(link_gbs / copy_gbs["both_ways"])}
        rows.append({"bytes": size, "mode": mode, "us": us, **rates})
    return {"copy_gbs": copy_gbs, "rows": rows}


def table(run: Run) -> Iterator[str]:
    yield f"\n{run['label']}: {run['hardware']}, PyTorch {run['torch']}, Yali {run['yali']}"
    yield "float32 through host memory. Results checked. Median of the slowest rank."
    yield (
        "Copies both ways at once reach {both_ways:.1f} GB/s in each direction. "
        "Alone they reach {to_gpu:.1f} to the GPU and {to_host:.1f} to the host."
    ).format(**run["copy_gbs"])
    yield f"{'':24}{'time (us)':>12}{'GB/s each way':>16}{'of the copy rate':>19}"
    for row in run["rows"]:
        case = f"{size_name(row['bytes'])}, {MODE_NAMES[row['mode']]}"
        yield f"{case:24}{row['us']:12.2f}{row['link_gbs']:16.2f}{row['of_copy_rate']:19.1%}"


def missed_targets(runs: list[Run]) -> list[str]:
    return [
        f"{run['label']}: {size_name(LARGEST)} reaches {row['of_copy_rate']:.1%} of the copy rate, not {TARGET:.0%}"
        for run in runs
        for row in run["rows"]
        if row["bytes"] == LARGEST and row["of_copy_rate"] < TARGET
    ]


def parse_arguments() -> argparse.Namespace:
    parser = launch.make_parser(__doc__, ranks=[2, 4, 8])
    arguments = launch.parse(parser)
    if arguments.device != "cuda":
        parser.error("this benchmark needs a GPU")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ["YALI_TRANSPORT"] = "host"
    runs = launch.run_all(arguments, measure, "host_memory.json", tabulate=lambda run: "\n".join(table(run)))
    launch.conclude(arguments, runs, missed_targets)


if __name__ == "__main__":
    main()
