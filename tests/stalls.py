"""Seeded stalls among overlapping groups, whose cause `yali status` must name.

python tests/stalls.py [--trials 100]
"""

import argparse
import itertools
import json
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import mortals
import torch
import torch.distributed as dist
from programs import python
from ranks import new_group, store

WORKERS = 4  # one more rank looks on
KINDS = ["stuck", "stopped", "deadlock"]


def own_job(jobs):
    (job,) = [job for job in jobs if any(rank["pid"] == os.getpid() for rank in job["groups"][0]["ranks"])]
    return job


def await_diagnosis(is_right):
    deadline = time.monotonic() + 15
    while not is_right(job := own_job(json.loads(python("-m", "yali_torch", "status", "--json").stdout))):
        assert time.monotonic() < deadline, job
    return job


def plan(seed):
    """The kind, the ranks at fault, and for each waiting rank its call and the others in that call's group."""
    chance, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    order = chance.sample(range(WORKERS), WORKERS)
    guilty = order[: chance.randint(3, 4) if kind == "deadlock" else 1]
    others = {rank: [guilty[index - 1]] for index, rank in enumerate(guilty) if kind == "deadlock"}
    for index in range(len(guilty), WORKERS):
        others[order[index]] = chance.sample(order[:index], chance.randint(1, min(2, index)))
    calls = ["all_reduce", "barrier", "recv", "send"]
    return kind, guilty, {rank: (chance.choice(calls), awaited) for rank, awaited in others.items()}


def take_part(groups, device, waiter, call, awaited):
    group, rank = groups[tuple(sorted([waiter, *awaited]))], dist.get_rank()
    data = torch.ones(1 << 22 if call == "send" else 4, device=device)  # a short send would not wait
    if call == "all_reduce":
        dist.all_reduce(data, group=group)
    elif call == "barrier":
        dist.barrier(group)
    elif rank in (waiter, awaited[0]):
        move = dist.send if (call == "send") == (rank == waiter) else dist.recv
        move(data, awaited[0] if rank == waiter else waiter, group)
    data[0].item()


def look_on(kind, guilty, pids):
    """How long it took to name the cause."""
    start, waiters = time.monotonic(), sorted(set(range(WORKERS)) - set(guilty))
    if kind == "deadlock":
        job = await_diagnosis(lambda job: sorted(job["deadlock"]) == sorted(guilty) and not job["causes"])
        assert all(f"rank {rank} (pid {pids[rank]}) waits for rank" in job["diagnosis"] for rank in guilty), job
        return time.monotonic() - start
    how = "is stopped" if kind == "stopped" else "has made no call for"
    opening = f"rank {guilty[0]} (pid {pids[guilty[0]]}) {how}"
    ending = "; ranks {}, {} and {} wait for it".format(*waiters)
    try:
        if kind == "stopped":
            os.kill(pids[guilty[0]], signal.SIGSTOP)
        job = await_diagnosis(lambda job: job["diagnosis"].startswith(opening) and job["diagnosis"].endswith(ending))
    finally:
        os.kill(pids[guilty[0]], signal.SIGCONT)
    assert job["causes"] == guilty and not job["deadlock"], job
    return time.monotonic() - start


def _trials(rank, size, device, seeds):
    members = [ranks for count in (2, 3) for ranks in itertools.combinations(range(WORKERS), count)]
    groups, pids, seconds = {ranks: new_group(list(ranks), 60) for ranks in members}, [None] * size, []
    dist.all_gather_object(pids, os.getpid())
    with ThreadPoolExecutor() as threads:
        for seed in seeds:
            kind, guilty, waits = plan(seed)
            dist.barrier()
            own = threads.submit(take_part, groups, device, rank, *waits[rank]) if rank in waits else None
            if rank == WORKERS:
                try:
                    seconds.append(look_on(kind, guilty, pids))
                finally:
                    store().set(f"named {seed}", "")
            store().wait([f"named {seed}"])
            for waiter, (call, awaited) in waits.items():
                if rank in awaited:
                    take_part(groups, device, waiter, call, awaited)
            if own:
                own.result()
    return seconds


def run(device, seeds):
    return mortals.run(WORKERS + 1, _trials, device, list(seeds))[WORKERS]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--trials", type=int, default=100)
    arguments = parser.parse_args()
    seeds = range(arguments.trials)
    times = [seconds for first in seeds[::25] for seconds in run(arguments.device, seeds[first : first + 25])]
    print(f"{len(times)} causes named, the slowest {max(times):.2f} s after the stall began")
