"""Checks each call, then times Yali beside NCCL (CUDA) or Gloo (CPU) in the same processes.

    python benchmarks/collectives.py [--calls all] [--peers ...] [--device cpu] [--ranks 2 4 8] [--out FOLDER]

Each rank gets a GPU of its own if there are enough. Otherwise the ranks share GPUs under a private
MPS, which NCCL allows from 2.30 on: pass such a library with --nccl. docs/performance.md has the method.
"""

import argparse
import re

import launch
from calls import CALLS
from measure import measure
from plot import plot

PEERS = {"cuda": ["window", "symmetric", "floor", "first-sight"], "cpu": ["mpi"]}
SIZES = [8, 128, *(4**power for power in range(5, 16))]


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])i?)?B?", text, re.IGNORECASE)
    if match is None or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 8, 64K or 1G")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def parse_arguments() -> argparse.Namespace:
    parser = launch.make_parser(__doc__, ranks=[2, 4, 8])
    launch.add_dtypes(parser)
    parser.add_argument("--calls", nargs="+", choices=["all", *CALLS], default=["all_reduce"])
    parser.add_argument("--modes", nargs="+", choices=["eager", "graph"], help="default: all that the device has")
    parser.add_argument("--sizes", type=byte_count, nargs="+", help="default: 8 B to 1 GiB, or to 256 MiB on the CPU")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*PEERS["cuda"], *PEERS["cpu"]],
        help="what else to compare all_reduce with. Default: all that the device has. Without a name: nothing",
    )
    parser.add_argument("--islands", type=int, default=1, help="cut Yali's ranks into so many")
    parser.add_argument("--fixed-order", action="store_true", help="set YALI_FIXED_ORDER=1 for those islands")
    arguments = launch.parse(parser)
    if not 1 <= arguments.islands <= min(arguments.ranks):
        parser.error("--islands must be at least 1, and at most the number of ranks")
    if arguments.sizes and any(size % 4 for size in arguments.sizes):
        parser.error("--sizes must be multiples of 4 bytes")
    if arguments.device == "cpu" and "graph" in (arguments.modes or []):
        parser.error("--modes graph needs a GPU")
    if not set(arguments.peers or []) <= set(PEERS[arguments.device]):
        parser.error(f"--peers: --device {arguments.device} has only {', '.join(PEERS[arguments.device])}")
    arguments.calls = list(CALLS) if "all" in arguments.calls else arguments.calls
    arguments.modes = arguments.modes or (["eager", "graph"] if arguments.device == "cuda" else ["eager"])
    arguments.sizes = arguments.sizes or (SIZES if arguments.device == "cuda" else SIZES[:-1])
    if arguments.peers is None:
        arguments.peers = PEERS[arguments.device] if "all_reduce" in arguments.calls else []
    return arguments


def main() -> None:
    arguments = parse_arguments()
    runs = launch.run_all(arguments, measure, f"{arguments.device}.json", with_mpi="mpi" in arguments.peers)
    for call in arguments.calls:
        plot(runs, call, arguments.out / f"{call}-{arguments.device}.png")
    launch.conclude(arguments, runs)


if __name__ == "__main__":
    main()
