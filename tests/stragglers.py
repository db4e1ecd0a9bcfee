"""Runs of 100 steps, with one slower rank or none, of which `yali status` must name just that rank.

python tests/stragglers.py [--device cuda] [--slowdown 0.05] [--step-ms 40]
"""

import argparse
import time

import torch
import torch.distributed as dist
from ranks import Ranks, new_group, store
from stalls import own_job

import yali_torch
from yali_torch._mps import private_mps
from yali_torch._status import read_jobs

STEPS = 100


def make_step(device, seconds, groups, replays):
    """Work of that length, and then a collective in each group."""
    data = torch.zeros(256, device=device)

    def step():
        time.sleep(seconds) if device == "cpu" else torch.cuda._sleep(int(seconds * 1.75e9))
        for group in groups:
            dist.all_reduce(data, group=group)

    step()
    if not replays:
        return lambda: (step(), data[0].item())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        step()
    return lambda: (graph.replay(), data[0].item())


def _steps(rank, size, device, slow, slowdown, seconds, replays):
    """Two rows and two columns. The last rank returns the step at which each was first named, and the status."""
    pairs = {ranks: new_group(list(ranks)) for ranks in [(0, 1), (2, 3), (0, 2), (1, 3)]}
    groups = [group for ranks, group in pairs.items() if rank in ranks]
    step = make_step(device, seconds * (1 + slowdown * (rank == slow)), groups, replays)
    dist.barrier()
    if rank == 4:
        named, job = {}, None
        while (done := store().add("steps", 0)) < STEPS:
            job = own_job(read_jobs())
            named = dict.fromkeys(job["stragglers"], done) | named
            time.sleep(0.1)
        store().set("seen", "")
        return named, job
    for _ in range(STEPS):
        step()
        store().add("steps", rank == 0)
    store().wait(["seen"])
    return yali_torch.info(groups[0])


def run(ranks, device, slow, slowdown, seconds, replays=False):
    """What each of four ranks knows of its row, and what a fifth has seen from outside."""
    return ranks.run(5, _steps, device, slow, slowdown, seconds, replays)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--slowdown", type=float, default=0.05)
    parser.add_argument("--step-ms", type=float, default=40)
    parser.add_argument("--slow", type=int, nargs="+", default=[0, 1, 2, 3, -1], help="each run's slow rank, or -1")
    arguments = parser.parse_args()
    with private_mps(5), Ranks() as pool:
        for replays in [False, True][: 1 + (arguments.device == "cuda")]:
            for slow in arguments.slow:
                named, _ = run(pool, arguments.device, slow, arguments.slowdown, arguments.step_ms / 1e3, replays)[4]
                print(f"{'replayed' if replays else 'eager'}, slow rank {slow}: named at steps {named}", flush=True)
                assert list(named) == [slow] * (slow >= 0)
