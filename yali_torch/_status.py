"""Shows this user's running jobs: each group, whom each rank waits for, and who holds the job up."""

import argparse
import ctypes
import json
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ._trace import timeline

CLEAR_SCREEN = "\033[H\033[2J"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line of JSON instead")
    parser.add_argument("--watch", action="store_true", help="print it again every second, until Ctrl-C")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="also write the recent calls there, for Perfetto")


def read_jobs(with_history: bool = False) -> list[dict[str, Any]]:
    libraries = sorted(Path(__file__).parent.glob("libyali_status*.so"))
    if not libraries:
        sys.exit(f"yali: {Path(__file__).parent} has no libyali_status. Install Yali again")
    read = ctypes.CDLL(str(libraries[0])).yali_status
    read.argtypes, read.restype = [ctypes.c_bool], ctypes.c_char_p
    jobs: list[dict[str, Any]] = json.loads(read(with_history))
    for job in jobs:
        job["command"] = []
        with suppress(OSError):
            command = Path(f"/proc/{job['groups'][0]['ranks'][0]['pid']}/cmdline").read_bytes()
            job["command"] = command.decode(errors="replace").split("\0")[:-1]
    return jobs


def _names(ranks: list[int | str | None]) -> str:
    others: dict[int | str | None, str] = {None: "another island", "store": "the store"}
    return ", ".join(others.get(rank, f"rank {rank}") for rank in dict.fromkeys(ranks))


def _doing(rank: dict[str, Any]) -> str:
    waits = [
        f"in {wait['call']}{' on the GPU' * (wait['device'] == 'cuda')} for {wait['seconds']:.1f} s, "
        f"waiting for {_names(wait['for'])}"
        for wait in rank["waits"]
    ]
    calls = [
        f"{name} call {rank[side]['calls']}, {rank[side]['last']}"
        for side, name in (("cpu", "CPU"), ("cuda", "GPU"))
        if rank[side]["calls"]
    ]
    idle = f"no call for {rank['idle_seconds']:.1f} s" if rank["idle_seconds"] >= 1 else "not waiting"
    state = idle if rank["state"] == "running" else rank["state"]
    return "; ".join(waits) or state + (f", after {' and '.join(calls)}" if calls else "")


def describe(job: dict[str, Any]) -> Iterator[str]:
    # A command's control characters must not reach the terminal.
    command = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in shlex.join(job["command"]))
    yield f"job of {job['groups'][0]['size']} ranks: {command}"
    for group in job["groups"]:
        elsewhere = group["size"] - len(group["ranks"])
        notes = f", and {elsewhere} on other islands" * bool(elsewhere) + ", which has failed" * group["failed"]
        yield f"  group {[rank['rank'] for rank in group['ranks']]}{notes}"
        for rank in group["ranks"]:
            late = f"; late by {rank['lateness']:.0%} of the time" * (rank["lateness"] > 0)
            awaited = f"awaited {rank['awaited_seconds']:.2f} s"
            yield f"    rank {rank['rank']:<4} pid {rank['pid']:<8} {awaited:<17} {_doing(rank)}{late}"
        if elsewhere:
            across = min(rank["seconds_for_other_islands"] for rank in group["ranks"])
            yield f"    CPU calls have waited {across:.2f} s for other islands. Waits inside NCCL are not counted"
    yield from [line for line in (job["slowness"], job["diagnosis"]) if line] or ["no rank is waiting for another"]


def _write_trace(jobs: list[dict[str, Any]], path: Path) -> None:
    try:
        path.write_text(json.dumps(timeline(jobs)), encoding="utf-8")
    except OSError as error:
        sys.exit(f"yali: cannot write the trace to {path}: {error.strerror}")


def print_status(arguments: argparse.Namespace) -> int:
    for ending in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(ending, signal.SIG_DFL)
    while True:
        jobs = read_jobs(with_history=arguments.trace is not None)
        if arguments.trace is not None and jobs:
            _write_trace(jobs, arguments.trace)
        text = "\n\n".join("\n".join(describe(job)) for job in jobs) or "no Yali job of this user is running here"
        clears = arguments.watch and sys.stdout.isatty()
        print(json.dumps(jobs) if arguments.json else CLEAR_SCREEN * clears + text, flush=True)
        if not arguments.watch:
            return 0 if jobs or arguments.trace is None else 1
        time.sleep(1)
