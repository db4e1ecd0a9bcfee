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

CLEAR_SCREEN = "\033[H\033[2J"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one line of JSON instead")
    parser.add_argument("--watch", action="store_true", help="print it again every second, until Ctrl-C")


def read_jobs() -> list[dict[str, Any]]:
    libraries = sorted(Path(__file__).parent.glob("libyali_status*.so"))
    if not libraries:
        sys.exit(f"yali: {Path(__file__).parent} has no libyali_status. Install Yali again")
    read = ctypes.CDLL(str(libraries[0])).yali_status
    read.restype = ctypes.c_char_p
    jobs: list[dict[str, Any]] = json.loads(read())
    for job in jobs:
        job["command"] = []
        with suppress(OSError):
            command = Path(f"/proc/{job['groups'][0]['ranks'][0]['pid']}/cmdline").read_bytes()
            job["command"] = command.decode(errors="replace").split("\0")[:-1]
    return jobs


def _names(ranks: list[int | None]) -> str:
    return ", ".join("another island" if rank is None else f"rank {rank}" for rank in dict.fromkeys(ranks))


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
        yield from (f"    rank {rank['rank']:<4} pid {rank['pid']:<8} {_doing(rank)}" for rank in group["ranks"])
    yield job["diagnosis"] or "no rank is waiting for another"


def print_status(as_json: bool, watches: bool) -> int:
    for ending in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(ending, signal.SIG_DFL)
    while True:
        jobs = read_jobs()
        text = "\n\n".join("\n".join(describe(job)) for job in jobs) or "no Yali job of this user is running here"
        clears = watches and sys.stdout.isatty()
        print(json.dumps(jobs) if as_json else CLEAR_SCREEN * clears + text, flush=True)
        if not watches:
            return 0
        time.sleep(1)
