"""Checks and times an allreduce across two nodes of two CPU ranks, over Yali and plain Gloo in the same processes.

    python benchmarks/nodes.py [--rate 10gbit] [--bytes 1024 1048576 67108864] [--out FOLDER]

The nodes are namespaces of this machine (see two_nodes.py), and the counters of the veth between them give the traffic.
Yali should be no slower than Gloo, and from 1 MiB on send at most 1.1 times the message in each direction.
"""

import argparse
import functools
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import launch
import torch
import torch.distributed as dist
import two_nodes
from calls import Data
from rank import TIMEOUT, hardware, pin_to_own_cores
from report import KIB, MIB, Row, Run, size_name
from timing import Action, Clock, ratio, repeated

import yali_torch

MOST_TRAFFIC = 1.1
SMALLEST_WITH_TRAFFIC_TARGET = MIB  # below, the headers weigh too much
LIBRARIES = {"yali": "Yali", "peer": "Gloo"}


def traffic(call: Action, size: int) -> dict[str, int]:
    """The bytes of one call that leave and reach this rank's node."""

    def counters() -> tuple[int, int]:
        dist.barrier()
        counts = two_nodes.link_bytes()
        dist.barrier()
        return counts

    calls = max(1, min(100, 8 * MIB // size))  # so many that the barriers' own bytes hardly count
    before = counters()
    repeated(call, calls)()
    sent, received = (round((end - start) / calls) for start, end in zip(before, counters(), strict=True))
    return {"sent_bytes": sent, "received_bytes": received}


def measure_row(clock: Clock, groups: dict[str, Any], dtype_name: str, size: int) -> Row:
    dtype = getattr(torch, dtype_name)
    data = Data(torch.empty(size // dtype.itemsize, dtype=dtype))

    def check(name: str, one_call: Action) -> None:
        data.refill()
        one_call()
        if not torch.equal(data.input, data.total()):
            raise RuntimeError(f"{LIBRARIES[name]} gave a wrong sum of {size_name(size)} of {dtype_name}")

    calls = {name: functools.partial(dist.all_reduce, data.input, group=group) for name, group in groups.items()}
    data.refill()
    timers = {
        name: clock.timer(call, check=functools.partial(check, name), refill=data.refill)
        for name, call in calls.items()
    }
    figures = {name: times | traffic(calls[name], size) for name, times in clock.medians(timers).items()}
    return {"dtype": dtype_name, "bytes": size, **figures, **ratio(figures)}


def run_rank(arguments: argparse.Namespace, results: Path) -> None:
    pin_to_own_cores(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    dist.init_process_group("yali", timeout=TIMEOUT)
    groups: dict[str, Any] = {"yali": dist.new_group(backend="yali", timeout=TIMEOUT)}
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME=two_nodes.LINK):  # Yali finds the link by itself
        groups["peer"] = dist.new_group(backend="gloo", timeout=TIMEOUT)
    clock = Clock(torch.device("cpu"), arguments.batches, arguments.batch_ms / 1e3)
    rows = [measure_row(clock, groups, *case) for case in itertools.product(arguments.dtypes, arguments.bytes)]
    if dist.get_rank() == 0:
        info = yali_torch.info(groups["yali"])
        run = {"rate": arguments.rate, "islands": info["islands"], "path": info["cpu"]["path"]}
        run |= {"hardware": hardware(clock.device), "torch": torch.__version__, "yali": yali_torch.__version__}
        results.write_text(json.dumps(run | {"rows": rows}, indent=1) + "\n", encoding="utf-8")
    dist.barrier()
    dist.destroy_process_group()


def case_name(row: Row) -> str:
    return f"{size_name(row['bytes'])} of {row['dtype']}"


def shares(row: Row, name: str) -> list[float]:
    """The traffic in each direction, in messages."""
    return [row[name][key] / row["bytes"] for key in ("sent_bytes", "received_bytes")]


def table(run: Run) -> Iterator[str]:
    link = f"a veth limited to {run['rate']}" if run["rate"] else "an unlimited veth"
    cores = len(os.sched_getaffinity(0))
    yield f"2 nodes of 2 ranks over {link}, on {cores} cores: {run['hardware']}, PyTorch {run['torch']}"
    yield f"Yali {run['yali']}, islands {run['islands']}, path {run['path']}. Results checked."
    yield "Median of the slowest rank. Sent and received are the first node's bytes, divided by the message's."
    yield f"{'':22}{'Yali':>12}{'':20}{'Gloo':>12}"
    yield f"{'':22}" + f"{'time (us)':>12}{'sent':>10}{'received':>10}" * 2 + f"{'ratio':>8}"
    for row in run["rows"]:
        cells = [
            f"{row[name]['us']:12.1f}" + "".join(f"{share:10.3f}" for share in shares(row, name)) for name in LIBRARIES
        ]
        yield f"{case_name(row):22}{''.join(cells)}{row['ratio']:8.2f}"


def missed_targets(runs: list[Run]) -> Iterator[str]:
    for row in (row for run in runs for row in run["rows"]):
        if row["ratio"] < 1:
            yield f"{case_name(row)}: {row['ratio']:.3f} times as fast as Gloo instead of 1"
        if row["bytes"] >= SMALLEST_WITH_TRAFFIC_TARGET and (most := max(shares(row, "yali"))) > MOST_TRAFFIC:
            yield f"{case_name(row)}: sends {most:.3f} times the message instead of {MOST_TRAFFIC}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    two_nodes.add_rate(parser)
    parser.add_argument("--bytes", type=int, nargs="+", default=[KIB, MIB, 64 * MIB], help="the messages' sizes")
    parser.add_argument("--dtypes", nargs="+", choices=["float32", "bfloat16", "float16"], default=["float32"])
    parser.add_argument("--batches", type=int, default=11, help="timed batches per figure, of which the median counts")
    parser.add_argument("--batch-ms", type=float, default=50, help="how long a batch should take")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="folder for the results")
    parser.add_argument("--check-targets", action="store_true", help="exit with status 1 if a target is missed")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if any(size < 4 or size % 4 for size in arguments.bytes):
        parser.error("--bytes must be positive multiples of 4")
    if arguments.batches < 1:
        parser.error("it takes at least 1 batch")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    results = arguments.out / "nodes.json"
    if arguments.as_rank:
        run_rank(arguments, results)
        return
    if reason := two_nodes.why_unavailable(arguments.rate):
        sys.exit(reason)
    arguments.out.mkdir(parents=True, exist_ok=True)
    if status := two_nodes.run([__file__, "--as-rank", *sys.argv[1:]], arguments.rate):
        sys.exit(f"a node exited with status {status}")
    run = json.loads(results.read_text(encoding="utf-8"))
    print(*table(run), sep="\n")
    launch.conclude(arguments, [run], missed_targets)


if __name__ == "__main__":
    main()
