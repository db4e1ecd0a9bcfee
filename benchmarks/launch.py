"""What the benchmarks share outside the ranks: their options, starting the ranks, and the results file."""

import argparse
import importlib.util
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

import rank
import torch
from rank import Job, Measure
from report import Run, missed_targets, table
from torch.multiprocessing.spawn import start_processes

from yali_torch._mps import private_mps


def make_parser(description: str | None, ranks: list[int], batch_ms: float = 10) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--ranks", type=int, nargs="+", default=ranks)
    parser.add_argument("--batches", type=int, default=11, help="timed batches per figure, of which the median counts")
    parser.add_argument("--batch-ms", type=float, default=batch_ms, help="how long a batch should take")
    parser.add_argument("--nccl", type=Path, metavar="LIBNCCL_SO", help="use this library instead of PyTorch's")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="folder for the results")
    parser.add_argument("--check-targets", action="store_true", help="exit with status 1 if a target is missed")
    parser.set_defaults(multiplies_matrices=False, islands=1, fixed_order=False, least_ranks=2)
    return parser


def add_dtypes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtypes", nargs="+", choices=["float32", "bfloat16", "float16"], default=["float32", "bfloat16"]
    )


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    arguments = parser.parse_args()
    if arguments.device == "cuda" and torch.cuda.device_count() == 0:
        parser.error("there is no GPU; use --device cpu")
    if arguments.nccl and not arguments.nccl.is_file():
        parser.error(f"--nccl: {arguments.nccl} is not a file")
    if min(arguments.ranks) < arguments.least_ranks or arguments.batches < 1:
        parser.error(f"--ranks must be at least {arguments.least_ranks}, and --batches at least 1")
    return arguments


def peer_settings(arguments: argparse.Namespace, ranks_per_gpu: int) -> dict[str, str]:
    """The environment in which the peers do their best."""
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    settings["NCCL_GRAPH_MIXING_SUPPORT"] = "0"  # else its small graph replays are several times slower
    settings["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of workers takes longer to start than our few kernels
    if ranks_per_gpu > 1:
        settings |= {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
        settings["NCCL_MAX_CTAS"] = str(128 // ranks_per_gpu)  # as many blocks as can be resident together
    if ranks_per_gpu > 2 and arguments.multiplies_matrices:
        # With more, NCCL's waiting blocks leave a late rank's product no empty multiprocessors, and it hangs.
        settings |= {"NCCL_MAX_CTAS": str(64 // ranks_per_gpu), "NCCL_CGA_CLUSTER_SIZE": "0"}
    settings = {name: os.environ.get(name, value) for name, value in settings.items()}
    if arguments.nccl:
        settings["LD_PRELOAD"] = f"{arguments.nccl.resolve()} {os.environ.get('LD_PRELOAD', '')}".strip()
    return settings


def has_open_mpi() -> bool:
    if shutil.which("mpirun") is None or importlib.util.find_spec("mpi4py") is None:
        return False
    return "Open MPI" in subprocess.run(["mpirun", "--version"], capture_output=True, text=True, check=False).stdout


def start_by_mpirun(job: Job) -> None:
    # The ranks pin themselves. Open MPI's one core each would starve Gloo's threads, and it ignores taskset.
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", str(job.ranks)]
    command += ["--mca", "mpi_yield_when_idle", str(int(job.ranks > len(os.sched_getaffinity(0))))]
    subprocess.run([*command, sys.executable, rank.__file__, job.save()], stdin=subprocess.DEVNULL, check=True)


def start_by_fork(job: Job) -> None:
    # One server imports PyTorch for all runs. It starts with the first, and so has that run's LD_PRELOAD.
    multiprocessing.set_forkserver_preload(["torch"])
    start_processes(rank.run_forked, (job, dict(os.environ)), job.ranks, start_method="forkserver")


def run_ranks(arguments: argparse.Namespace, ranks: int, measure: Measure, with_mpi: bool) -> Run:
    gpus = min(torch.cuda.device_count(), ranks) if arguments.device == "cuda" else 0
    ranks_per_gpu = -(-ranks // gpus) if gpus else 0
    with (
        tempfile.TemporaryDirectory() as folder,
        private_mps(ranks if gpus else 0) as under_mps,
        mock.patch.dict(os.environ, peer_settings(arguments, ranks_per_gpu)),
    ):
        job = Job(measure, arguments, ranks, ranks_per_gpu, Path(folder))
        (start_by_mpirun if with_mpi and has_open_mpi() else start_by_fork)(job)
        run: Run = json.loads(job.results.read_text(encoding="utf-8"))
    if ranks_per_gpu > 1:
        shared = "one GPU" if gpus == 1 else f"{gpus} GPUs"
        run["label"] = f"{ranks} ranks sharing {shared}, {'under' if under_mps else 'time-sliced without'} MPS"
    else:
        run["label"] = (
            f"{ranks} ranks, one GPU each" if gpus else f"{ranks} ranks on {len(os.sched_getaffinity(0))} cores"
        )
    if run["islands"] > 1:
        run["label"] += f", as {run['islands']} islands" + ", in the fixed order" * run["fixed_order"]
    return run


def run_all(
    arguments: argparse.Namespace,
    measure: Measure,
    name: str,
    with_mpi: bool = False,
    tabulate: Callable[[Run], str] = table,
) -> list[Run]:
    """Measures at each number of ranks. Each run is printed and saved as it ends, in case a later one fails."""
    arguments.out.mkdir(parents=True, exist_ok=True)
    runs = []
    for ranks in arguments.ranks:
        runs.append(run_ranks(arguments, ranks, measure, with_mpi))
        (arguments.out / name).write_text(json.dumps(runs, indent=1) + "\n", encoding="utf-8")
        print(tabulate(runs[-1]), flush=True)
    return runs


def conclude(
    arguments: argparse.Namespace, runs: list[Run], find_missed: Callable[[list[Run]], Iterable[str]] = missed_targets
) -> None:
    missed = list(find_missed(runs))
    print(*missed, f"{len(missed)} targets missed. The results are in {arguments.out}", sep="\n")
    sys.exit(1 if missed and arguments.check_targets else 0)
