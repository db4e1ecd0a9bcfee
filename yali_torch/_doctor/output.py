"""The doctor's options, and its findings as printed for a person or for a bug report."""

import argparse
import dataclasses
import json
import math
import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from .finding import Finding


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def add_options(doctor: argparse.ArgumentParser) -> None:
    doctor.add_argument("--json", action="store_true", help="print only JSON, for a bug report")
    doctor.add_argument("--timeout", type=_seconds, default=120, metavar="SECONDS", help="for each step (default: 120)")


def _print_text(findings: Iterable[Finding]) -> bool:
    """Prints each finding as it is made. Returns whether there is no problem."""
    problems = 0
    for finding in findings:
        heading = f"{finding.status:9}{finding.check:17}"
        text = finding.summary + (f"\nRemedy: {finding.remedy}" if finding.remedy else "")
        print(heading + textwrap.indent(text, " " * len(heading)).lstrip(), flush=True)
        problems += finding.status == "problem"
    print({0: "\nNo problem found.", 1: "\n1 problem found."}.get(problems, f"\n{problems} problems found."))
    return problems == 0


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """By descriptor, since libraries and the MPS daemon write there too."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _print_json(findings: Iterable[Finding]) -> bool:
    """Returns whether there is no problem."""
    with _stdout_to_stderr():
        entries = [dataclasses.asdict(finding) for finding in findings]
    healthy = all(entry["status"] != "problem" for entry in entries)
    print(json.dumps({"healthy": healthy, "findings": entries}, indent=1))
    return healthy


def print_findings(findings: Iterable[Finding], as_json: bool) -> int:
    """Returns the exit status."""
    return 0 if (_print_json if as_json else _print_text)(findings) else 1
