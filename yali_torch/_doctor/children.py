"""Whatever might crash or hang, the doctor runs in child processes under a deadline."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .finding import Facts

_FOLDER = "_YALI_DOCTOR_FOLDER"
_GRACE_SECONDS = 5
_LINES_QUOTED = 8


@dataclass
class Outcome:
    records: dict[str, Facts]
    failure: str  # empty, or the rest of a sentence about the child that failed first
    culprit: int


def shared_folder() -> Path:
    """In a child: the folder that it shares with those started together with it."""
    return Path(os.environ[_FOLDER])


def record(name: str, facts: Facts) -> None:
    """In a child: hands facts to the doctor, which gets them even if the child then crashes."""
    draft = shared_folder() / f"{name}.draft"
    draft.write_text(json.dumps(facts), encoding="utf-8")
    draft.rename(draft.with_suffix(".json"))


def _first_to_fail(children: list[subprocess.Popen[bytes]], seconds: float) -> tuple[int, str]:
    deadline = time.monotonic() + seconds
    while True:
        statuses = [child.poll() for child in children]
        # A rank that is killed takes the others with it, so it is the one to name.
        for index, status in sorted(enumerate(statuses), key=lambda pair: pair[1] or 0):
            if status and status < 0:
                return index, f"was ended by signal {-status} ({signal.strsignal(-status)})."
            if status:
                return index, f"exited with status {status}."
        if None not in statuses:
            return 0, ""
        if time.monotonic() > deadline:
            return statuses.index(None), f"did not finish within {seconds:g} s (--timeout allows more)."
        time.sleep(0.02)


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.kill()
    for child in children:
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot even be killed
            child.wait(_GRACE_SECONDS)


def run_modules(commands: list[list[str]], seconds: float, variables: Mapping[str, str] | None = None) -> Outcome:
    """Runs `python -m` with each command at once, until all have ended well or one has not."""
    with tempfile.TemporaryDirectory(prefix="yali-doctor-") as folder:
        environment = {**os.environ, **(variables or {}), _FOLDER: folder}
        logs = [Path(folder, f"{index}.log") for index in range(len(commands))]
        children = []
        try:
            for command, log in zip(commands, logs, strict=True):
                with log.open("wb") as output:
                    python = [sys.executable, "-m", *command]
                    children.append(
                        subprocess.Popen(
                            python, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
                        )
                    )
            culprit, failure = _first_to_fail(children, seconds)
        finally:
            _end(children)
        if failure and (lines := logs[culprit].read_text("utf-8", "replace").strip().splitlines()):
            failure = "\n    ".join([f"{failure} Its last output:", *lines[-_LINES_QUOTED:]])
        records = {path.stem: json.loads(path.read_text("utf-8")) for path in Path(folder).glob("*.json")}
    return Outcome(records, failure, culprit)


def output_of(*command: str) -> str:
    """Empty if the program is absent, fails or hangs."""
    # An NCCL that is preloaded for Python may need a newer C++ library than the system's programs get.
    environment = {**os.environ, "LD_PRELOAD": ""}
    try:
        output = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=environment, timeout=20, check=True
        ).stdout
        return output.decode(errors="replace").strip()
    except (OSError, subprocess.SubprocessError):
        return ""
