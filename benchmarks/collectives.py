"""Checks each call, then times Yali beside NCCL (CUDA) or Gloo (CPU) in the same processes.

    python benchmarks/collectives.py [--calls all] [--device cpu] [--ranks 2 4 8] [--out FOLDER]

Each rank gets a GPU of its own if there are enough. Otherwise the ranks share GPUs under a private
MPS, which NCCL allows from 2.30 on: pass such a library with --nccl. docs/performance.md has the method.
"""

import argparse
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from calls import CALLS
from measure import Job, measure_on_rank
from report import missed_targets, plot, table
from torch.multiprocessing.spawn import spawn

from yali_torch._mps import private_mps

SIZES = [8, 128, *(4**power for power in range(5, 16))]


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d+) ?(?:([KMG])i?)?B?", text, re.IGNORECASE)
    if match is None or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 8, 64K or 1G")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--calls", nargs="+", choices=["all", *CALLS], default=["all_reduce"])
    parser.add_argument("--modes", nargs="+", choices=["eager", "graph"], help="default: all that the device has")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument(
        "--dtypes", nargs="+", choices=["float32", "bfloat16", "float16"], default=["float32", "bfloat16"]
    )
    parser.add_argument("--sizes", type=byte_count, nargs="+", help="default: 8 B to 1 GiB, or to 256 MiB on the CPU")
    parser.add_argument("--batches", type=int, default=11, help="timed batches per figure, of which the median counts")
    parser.add_argument("--batch-ms", type=float, default=10, help="how long a batch should take")
    parser.add_argument("--nccl", type=Path, metavar="LIBNCCL_SO", help="use this library instead of PyTorch's")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="folder for the JSON and the plots")
    parser.add_argument("--check-targets", action="store_true", help="exit with status 1 if a target is missed")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and torch.cuda.device_count() == 0:
        parser.error("there is no GPU; use --device cpu")
    if arguments.nccl and not arguments.nccl.is_file():
        parser.error(f"--nccl: {arguments.nccl} is not a file")
    if min(arguments.ranks) < 2 or arguments.batches < 1:
        parser.error("it takes at least 2 ranks and 1 batch")
    if arguments.sizes and any(size % 4 for size in arguments.sizes):
        parser.error("--sizes must be multiples of 4 bytes")
    if arguments.device == "cpu" and "graph" in (arguments.modes or []):
        parser.error("--modes graph needs a GPU")
    arguments.calls = list(CALLS) if "all" in arguments.calls else arguments.calls
    arguments.modes = arguments.modes or (["eager", "graph"] if arguments.device == "cuda" else ["eager"])
    arguments.sizes = arguments.sizes or (SIZES if arguments.device == "cuda" else SIZES[:-1])
    return arguments


def peer_settings(arguments: argparse.Namespace, ranks_per_gpu: int) -> dict[str, str]:
    """The environment in which the peer does its best."""
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    settings["NCCL_GRAPH_MIXING_SUPPORT"] = "0"  # else its small graph replays are several times slower
    if ranks_per_gpu > 1:
        # As many blocks as can be resident together.
        settings |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": str(128 // ranks_per_gpu)}
    settings = {name: os.environ.get(name, value) for name, value in settings.items()}
    if arguments.nccl:
        settings["LD_PRELOAD"] = f"{arguments.nccl.resolve()} {os.environ.get('LD_PRELOAD', '')}".strip()
    return settings


def run_ranks(arguments: argparse.Namespace, ranks: int) -> dict[str, Any]:
    gpus = min(torch.cuda.device_count(), ranks) if arguments.device == "cuda" else 0
    ranks_per_gpu = -(-ranks // gpus) if gpus else 0
    with (
        tempfile.TemporaryDirectory() as folder,
        private_mps(ranks if gpus else 0) as under_mps,
        mock.patch.dict(os.environ, peer_settings(arguments, ranks_per_gpu)),
    ):
        job = Job(
            arguments.device,
            ranks,
            arguments.calls,
            arguments.modes,
            arguments.dtypes,
            arguments.sizes,
            arguments.batches,
            arguments.batch_ms / 1e3,
            Path(folder),
        )
        spawn(measure_on_rank, (job,), nprocs=ranks)
        run: dict[str, Any] = json.loads(job.results.read_text(encoding="utf-8"))
    if ranks_per_gpu > 1:
        shared = "one GPU" if gpus == 1 else f"{gpus} GPUs"
        run["label"] = f"{ranks} ranks sharing {shared}, {'under' if under_mps else 'time-sliced without'} MPS"
    else:
        run["label"] = (
            f"{ranks} ranks, one GPU each" if gpus else f"{ranks} ranks on {len(os.sched_getaffinity(0))} cores"
        )
    return run


def main() -> None:
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = arguments.out / f"{arguments.device}.json"
    runs = []
    for ranks in arguments.ranks:
        runs.append(run_ranks(arguments, ranks))
        print(table(runs[-1]), flush=True)
        results.write_text(json.dumps(runs, indent=1) + "\n", encoding="utf-8")
    for call in arguments.calls:
        plot(runs, call, arguments.out / f"{call}-{arguments.device}.png")
    missed = missed_targets(runs)
    print(*missed, f"{len(missed)} targets missed. Wrote {results}, and a plot for each call beside it", sep="\n")
    sys.exit(1 if missed and arguments.check_targets else 0)


if __name__ == "__main__":
    main()
