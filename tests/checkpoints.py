"""Whole GPU programs in which a rank is killed, stopped or mismatched at a random moment.

A DDP script saves a checkpoint after each step, by torch.save or by async_save, and each must equal the healthy run's.
A loop that only replays a graph must never read a wrong sum. Every survivor must end, and name the right rank.

python tests/checkpoints.py --trials 45 [--seed 0] [--jobs 9]
"""

import argparse
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

LOOPS = ["torch.save", "async_save", "replay"]
FAULTS = ["killed", "stopped", "mismatched"]
STEPS = 24
LAST_FAULT = 8
TIMEOUT = timedelta(seconds=6)


@dataclass
class Trial:
    loop: str
    fault: str | None
    size: int
    victim: int = 0
    step: int = STEPS
    phase: float = 0  # within that step, as a part of the one before
    destroys: bool = False

    @staticmethod
    def draw(seed):
        """A seed below 0 is the healthy run of so many ranks."""
        if seed < 0:
            return Trial("torch.save", None, -seed)
        draws = random.Random(seed)
        size = draws.randint(2, 3)
        moment = draws.randrange(size), draws.randint(3, LAST_FAULT), draws.random()
        return Trial(LOOPS[seed % 3], FAULTS[seed // 3 % 3], size, *moment, draws.random() < 0.5)

    def is_blamed(self, output):
        pattern = {
            "killed": r"rank (\d) was killed",
            "stopped": r"waiting for rank (\d)\b.*\(stopped\)",
            "mismatched": r"rank (\d) called all_reduce\(77 x",
        }[self.fault]
        return set(re.findall(pattern, output)) == {str(self.victim)}


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.Tanh(), torch.nn.Linear(1024, 256))


def _shorten_timeout(trial):
    """Once the ranks have started up, which takes each its own time."""
    if trial.fault == "stopped":
        dist.group.WORLD._get_backend(torch.device("cuda"))._set_default_timeout(TIMEOUT)


def _training(trial, rank, folder):
    model = make_model().cuda()
    wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
    batches = torch.randn(STEPS, 16, 256, generator=torch.Generator().manual_seed(rank)).cuda()
    saving = None
    for step, batch in enumerate(batches):
        yield
        optimizer.zero_grad()
        (wrapped(batch) - batch).square().mean().backward()
        optimizer.step()
        if trial.loop == "torch.save":
            torch.save(model.state_dict(), folder / f"partial {rank}")
            os.replace(folder / f"partial {rank}", folder / f"step {step} {rank}.pt")
        else:
            import torch.distributed.checkpoint as dcp

            if saving:
                saving.result()
            saving = dcp.async_save(model.state_dict(), checkpoint_id=folder / f"step {step}")


def _replaying(trial, rank, folder):
    tensor = torch.zeros(1000, dtype=torch.int32, device="cuda")
    dist.all_reduce(tensor)
    _shorten_timeout(trial)  # a graph keeps the timeout that it was captured with
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(tensor)
    for step in range(1, 1000):
        yield
        tensor.fill_(step)
        graph.replay()
        if tensor.cpu().ne(step * trial.size).any():
            (folder / "wrong").touch()
            os._exit(1)


def _rank(trial, rank, folder):
    torch.set_num_threads(1)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("yali", f"file://{folder}/store", world_size=trial.size, rank=rank)
    try:
        before = time.monotonic()
        for step, _ in enumerate((_replaying if trial.loop == "replay" else _training)(trial, rank, folder)):
            if step == 2:
                _shorten_timeout(trial)
            if (step, rank) == (trial.step, trial.victim):
                _strike(trial, trial.phase * (time.monotonic() - before))
            before = time.monotonic()
    finally:
        if trial.destroys:
            dist.destroy_process_group()


def _strike(trial, delay):
    if trial.fault == "mismatched":
        dist.all_reduce(torch.ones(77, device="cuda"))
    else:
        threading.Timer(
            delay, os.kill, (os.getpid(), signal.SIGKILL if trial.fault == "killed" else signal.SIGSTOP)
        ).start()


def without_mps():
    return {**os.environ, "CUDA_MPS_PIPE_DIRECTORY": "/nonexistent"}


def _await_end(process):
    """Returns its output, and the seconds from its first error to its end."""
    lines, first_error = [], None
    killer = threading.Timer(150, process.kill)
    killer.start()
    for line in process.stdout:
        lines.append(line)
        if first_error is None and re.search("yali: (?!warning)", line):
            first_error = time.monotonic()
    process.wait()
    killer.cancel()
    return "".join(lines), time.monotonic() - (first_error or time.monotonic())


def _run(seed, folder):
    """Returns each survivor's exit status, output and seconds from its first error to its end."""
    trial = Trial.draw(seed)
    folder.mkdir()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": without_mps()}
    commands = [[sys.executable, __file__, "--rank", str(seed), str(rank), folder] for rank in range(trial.size)]
    ranks = [subprocess.Popen(command, **options) for command in commands]
    survivors = [p for rank, p in enumerate(ranks) if rank != trial.victim or trial.fault in (None, "mismatched")]
    with ThreadPoolExecutor() as pool:
        ends = list(pool.map(_await_end, survivors))
    for process in ranks:
        process.kill()
        process.communicate()
    return [(process.returncode, *end) for process, end in zip(survivors, ends, strict=True)]


def _saved(folder):
    """Each complete checkpoint's step and weights."""
    import torch.distributed.checkpoint as dcp

    for path in folder.glob("step *.pt"):
        yield int(path.name.split()[1]), torch.load(path, "cpu")
    for path in folder.glob("step */.metadata"):
        dcp.load(weights := make_model().state_dict(), checkpoint_id=path.parent, no_dist=True)
        yield int(path.parent.name.split()[1]), weights


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    checkpoints: int = 0
    slowest_end: float = 0


def run_trials(seeds, jobs):
    findings, seeds = Findings(), [-2, -3, *seeds]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(jobs + 2) as pool:
        folders = {seed: Path(name, str(seed)) for seed in seeds}
        results = dict(zip(seeds, pool.map(_run, seeds, folders.values()), strict=True))
        assert all(status == 0 for status, _, _ in itertools.chain(results[-2], results[-3])), results[-2] + results[-3]
        healthy = {size: dict(_saved(folders[-size])) for size in (2, 3)}
        for seed in seeds[2:]:
            trial, saved = Trial.draw(seed), list(_saved(folders[seed]))
            problems = [
                f"the checkpoint of step {step} differs"
                for step, weights in saved
                if not all(torch.equal(weights[key], right) for key, right in healthy[trial.size][step].items())
            ]
            problems += ["it saved nothing"] * (not saved and trial.loop != "replay")
            problems += ["it read a wrong sum"] * (folders[seed] / "wrong").exists()
            for status, output, seconds in results[seed]:
                problems += [f"status {status} after:\n{output}"] * (status != 1 or not trial.is_blamed(output))
                findings.slowest_end = max(findings.slowest_end, seconds)
            findings.checkpoints += len(saved)
            findings.problems += [f"seed {seed}, {trial}: {problem}" for problem in problems]
    return findings


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--trials", type=int, default=45, help="a third for each kind of loop")
    parser.add_argument("--seed", type=int, default=0, help="of the first trial; the next has the next seed")
    parser.add_argument("--jobs", type=int, default=9, help="trials at a time")
    parser.add_argument("--rank", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        seed, rank, folder = arguments.rank
        return _rank(Trial.draw(int(seed)), int(rank), Path(folder))
    findings = run_trials(range(arguments.seed, arguments.seed + arguments.trials), arguments.jobs)
    print(f"{findings.checkpoints} checkpoints compared")
    print(f"every survivor ended within {findings.slowest_end:.1f} s of its error")
    raise SystemExit("\n".join(findings.problems) or 0)


if __name__ == "__main__":
    main()
