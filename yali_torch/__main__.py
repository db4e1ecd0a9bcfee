"""Yali's command line."""

import argparse
import math
import sys

from yali_torch import _doctor
from yali_torch._doctor.checks import examine
from yali_torch._doctor.output import print_json, print_text


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of seconds")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m yali_torch", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check the installation and this machine", description=_doctor.__doc__)
    doctor.add_argument("--json", action="store_true", help="print only JSON, for a bug report")
    doctor.add_argument("--timeout", type=_seconds, default=120, metavar="SECONDS", help="for each step (default: 120)")
    arguments = parser.parse_args()
    healthy = (print_json if arguments.json else print_text)(examine(arguments.timeout))
    return 0 if healthy else 1


if __name__ == "__main__":
    sys.exit(main())
