"""Runs random calls with every result checked: until a random fault is injected, or as a soak without one.

python tests/chaos.py --faults 1000 [--device cuda] [--seed 0] [--jobs 2]
python tests/chaos.py --soak-seconds 600 [--device cuda]
"""

import argparse
import collections
import itertools
import os
import random
import re
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import mortals
import torch
import torch.distributed as dist
from ranks import Ranks, await_gpu, meet, new_group, settle, store

from yali_torch._mps import private_mps

DEATHS = ["kill", "kill at any moment", "crash", "exit"]
MISMATCHES = ["count", "zero", "dtype", "operator", "collective"]
SILENCES = ["absent", "stopped"]
FAULTS = [*DEATHS, *MISMATCHES, *SILENCES, "abort", "destroy", "interrupt", "no memory"]
SHORT_TIMEOUT = timedelta(seconds=1.5)


class WrongResult(AssertionError):
    pass


class Calls:
    """The same random calls on every rank. Each rank's input is a window of one pattern, plus its rank."""

    def __init__(self, seed, rank, size, device):
        self.script, self.delays, self.device = random.Random(seed), random.Random(seed * 100 + rank), device
        self.pattern = torch.arange(1_300_000, device=device).remainder(4099).float()
        self.repeated = torch.empty(200_001, device=device)
        self.subset = sorted(self.script.sample(range(size), self.script.randint(2, size)))
        self.groups = [(dist.group.WORLD, list(range(size))), (new_group(self.subset, 600), self.subset)]
        self.members = self.groups[0][1]  # of the group in use
        self.kinds = [self._reduce, self._reduce_again, self._gather, self._all_to_all, self._broadcast, self._ring]

    def load_kernels(self):
        """CUDA loads a kernel only once the running ones have ended, which a failed call's never does."""
        for call, root, count in itertools.product(self.kinds, (0, 1), (1, 1000)):
            call(
                dist.group.WORLD,
                dist.get_rank(),
                self.pattern[root:][: dist.get_world_size() * count].view(-1, count),
                root,
            )
        settle(self.device)

    def next(self):
        group, members = self.script.choice(self.groups)
        call = self.script.choice(self.kinds)
        count, start = int(250_000 ** self.script.random() ** 2) - 1, self.script.randrange(1000)
        root = self.script.randrange(len(members))
        if dist.get_rank() not in members:
            return
        if self.delays.random() < 0.1:
            time.sleep(self.delays.random() / 500)
        self.members = members
        parts = self.pattern[start:][: len(members) * count].view(len(members), count)
        actual, expected = call(group, members.index(dist.get_rank()), parts, root)
        if self.device == "cuda":
            await_gpu(group)
        if not torch.equal(actual, expected):
            raise WrongResult(f"{call.__name__} of {count} on {members}")

    @staticmethod
    def _ranks(parts):
        return torch.arange(len(parts), device=parts.device)[:, None]

    def _reduce(self, group, me, parts, root):
        total = parts * len(parts) + self._ranks(parts).sum()
        if root % 2:
            dist.reduce_scatter_tensor(mine := torch.empty_like(parts[0]), (parts + me).flatten(), group=group)
            return mine, total[me]
        dist.all_reduce(whole := parts + me, group=group, async_op=True).wait()
        return whole, total

    def _reduce_again(self, group, me, parts, root):
        """On a GPU, it soon runs Direct."""
        pattern = self.pattern[root:][: len(self.repeated)]
        dist.all_reduce(torch.add(pattern, me, out=self.repeated), group=group)
        return self.repeated, pattern * len(parts) + self._ranks(parts).sum()

    def _gather(self, group, me, parts, root):
        dist.all_gather_into_tensor((whole := torch.empty_like(parts)).view(-1), parts[0] + me, group)
        return whole, parts[0] + self._ranks(parts)

    def _all_to_all(self, group, me, parts, root):
        splits = [1] * len(parts) if root % 2 else None
        dist.all_to_all_single(whole := torch.empty_like(parts), parts + me, splits, splits, group)
        return whole, parts[me] + self._ranks(parts)

    def _broadcast(self, group, me, parts, root):
        dist.broadcast(whole := parts + me, group=group, group_src=root)
        return whole, parts + root

    def _ring(self, group, me, parts, root):
        before, after, received = (me - 1) % len(parts), (me + 1) % len(parts), torch.empty_like(parts[0])
        batch = [
            dist.P2POp(dist.isend, parts[0] + me, group=group, group_peer=after),
            dist.P2POp(dist.irecv, received, group=group, group_peer=before),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        return received, parts[0] + before


@dataclass
class Trial:
    seed: int
    fault: str
    size: int
    victim: int
    calls_before: int

    @staticmethod
    def draw(seed):
        draws = random.Random(-seed - 1)
        size = draws.randint(2, 4)
        return Trial(seed, FAULTS[seed % len(FAULTS)], size, draws.randrange(size), int(30 ** draws.random()) - 1)


def _strike(trial, device):
    """On the victim, in place of an allreduce of 77 floats."""
    store().set("struck", str(time.monotonic()))
    ones = torch.ones(77, device=device)
    {
        "kill": lambda: signal.raise_signal(signal.SIGKILL),
        "kill at any moment": lambda: signal.raise_signal(signal.SIGKILL),
        "crash": lambda: (resource.setrlimit(resource.RLIMIT_CORE, (0, 0)), signal.raise_signal(signal.SIGABRT)),
        "exit": lambda: os._exit(0),
        "count": lambda: dist.all_reduce(ones.new_ones(1_000_003)),
        "zero": lambda: dist.all_reduce(ones[:0]),
        "dtype": lambda: dist.all_reduce(ones.int()),
        "operator": lambda: dist.all_reduce(ones, dist.ReduceOp.MIN),
        "collective": lambda: dist.broadcast(ones, trial.victim),
        "absent": lambda: time.sleep(mortals.SECONDS),
        "stopped": lambda: signal.raise_signal(signal.SIGSTOP),
        "abort": dist.group.WORLD.abort,
        "destroy": dist.destroy_process_group,
    }[trial.fault]()


def _interrupted(trial, rank, device):
    """The victim is interrupted while it waits for the others, who call only afterwards."""
    if rank != trial.victim:
        store().wait(["interrupted"])
        return
    tensor = torch.ones(77, device=device)
    tensor.tolist()  # on a crowded GPU this can outlast the timer, which must strike in the wait
    store().set("struck", str(time.monotonic() + 0.1))
    threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        dist.all_reduce(tensor)
        tensor.tolist()
        time.sleep(mortals.SECONDS)
    except KeyboardInterrupt:
        store().set("interrupted", "")


def _survive(rank, size, device, trial):
    """Returns the error, the seconds since the fault, and the members of the group that raised."""
    shared, is_victim, calls = store(), rank == trial.victim, Calls(trial.seed, rank, size, device)
    if trial.fault == "kill at any moment" and device == "cuda":
        calls.load_kernels()
    meet("ready")
    try:
        if trial.fault == "no memory":
            if is_victim:
                shared.set("struck", str(time.monotonic()))
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
            dist.all_reduce(torch.ones(77))
        if trial.fault == "kill at any moment" and is_victim:
            threading.Timer(trial.calls_before / 300, _strike, (trial, device)).start()
        for _ in itertools.count() if trial.fault == "kill at any moment" else range(trial.calls_before):
            calls.next()
        calls.members = list(range(size))
        meet("before the fault")
        if trial.fault in SILENCES:
            dist.group.WORLD.set_timeout(SHORT_TIMEOUT)
        if trial.fault == "interrupt":
            _interrupted(trial, rank, device)
        elif is_victim:
            _strike(trial, device)
        if is_victim and trial.fault not in MISMATCHES:
            return None
        if not is_victim:
            dist.all_reduce(torch.ones(77, device=device))
        settle(device)
    except dist.DistBackendError as error:
        return str(error), time.monotonic() - float(shared.get("struck")), calls.members, calls.subset
    raise AssertionError("the fault went unnoticed")


def is_blamed(trial, message, members, subset):
    victim = trial.victim
    if trial.fault in DEATHS:
        dead = re.findall(r"rank (\d) was killed|cannot share memory with rank (\d)", message)
        # An error that is quoted from another group has that group's numbers.
        groups = [list(range(trial.size)), subset] if "It had reported" in message else [members]
        numbers = {str(group.index(victim)) for group in groups if victim in group}
        return bool(dead) and all("".join(number) in numbers for number in dead)
    if trial.fault in MISMATCHES:
        calls = dict(re.findall(r"rank (\d) called (\w+\([^)]*\))", message))
        usual = "all_reduce(77 x float32, sum)"
        return len(calls) == 2 and all((call != usual) == (int(rank) == victim) for rank, call in calls.items())
    pattern = {
        "absent": rf"timed out.* waiting for rank {victim} .*The last collectives",
        "stopped": rf"timed out.* waiting for rank {victim} .*rank {victim} \(stopped\)",
        "abort": rf"rank {victim} aborted",
        "interrupt": rf"rank {victim} aborted",
        "destroy": rf"rank {victim} has destroyed",
        "no memory": rf"on rank {victim}: cannot allocate \d+ bytes",
    }[trial.fault]
    return re.search(pattern, message) is not None


def run_trial(seed, device):
    """Returns the fault, and the seconds until the last rank had raised. A silence is timed from its timeout."""
    trial = Trial.draw(seed)
    try:
        ignored = [trial.victim] if trial.fault in SILENCES else []
        # Stuck behind a held stream, an interrupted rank would be ended before it could tell the others to go on.
        variables = [{"YALI_ON_FAILURE": "release" if trial.fault == "interrupt" else "hold"}] * trial.size
        results = mortals.run(trial.size, _survive, device, trial, not_awaited=ignored, environment=variables)
        reports = [result for result in results if isinstance(result, tuple)]
        assert len(reports) == trial.size - (trial.fault not in [*MISMATCHES, "no memory"]), results
        for message, _, members, subset in reports:
            assert is_blamed(trial, message, members, subset), message
    except AssertionError as error:
        raise AssertionError(f"{trial}: {error}") from None
    slowest = max(seconds for _, seconds, _, _ in reports)
    return trial.fault, slowest - (SHORT_TIMEOUT.total_seconds() if trial.fault in SILENCES else 0)


def _soak(rank, size, device, seconds):
    """Returns the number of calls, and at each tenth of the time, this rank's host memory and the GPU's in MiB."""
    calls, start, count, memory = Calls(0, rank, size, device), time.monotonic(), 0, []
    while len(memory) < 10:
        for _ in range(200):
            calls.next()
        count += 200
        dist.all_reduce(elapsed := torch.tensor(time.monotonic() - start), dist.ReduceOp.MAX)
        if elapsed >= (len(memory) + 1) * seconds / 10:
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            free, total = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
            memory.append((resident >> 20, (total - free) >> 20))
    return count, memory


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--faults", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0, help="of the first trial; the next has the next seed")
    parser.add_argument("--jobs", type=int, default=2, help="trials at a time")
    parser.add_argument("--soak-seconds", type=float, default=0)
    arguments = parser.parse_args()
    if arguments.soak_seconds:
        with private_mps(3 if arguments.device == "cuda" else 0), Ranks(seconds=arguments.soak_seconds + 120) as pool:
            for rank, (count, memory) in enumerate(pool.run(3, _soak, arguments.device, arguments.soak_seconds)):
                print(f"rank {rank}: {count} calls; host and GPU memory in MiB:", *memory)
    delays, failures = collections.defaultdict(list), 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        seeds = range(arguments.seed, arguments.seed + arguments.faults)
        for future in [pool.submit(run_trial, seed, arguments.device) for seed in seeds]:
            if error := future.exception():
                failures += 1
                print(error, flush=True)
            else:
                delays[future.result()[0]].append(future.result()[1])
    for fault, seconds in delays.items():
        print(f"{fault}: {len(seconds)} trials, raised everywhere within {max(seconds):.2f} s")
    raise SystemExit(f"{failures} trials failed" if failures else 0)


if __name__ == "__main__":
    main()
