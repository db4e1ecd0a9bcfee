"""Yali's command line."""

import argparse
import sys

from yali_torch import _doctor, _status
from yali_torch._doctor.checks import examine
from yali_torch._doctor.output import add_options, print_findings


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m yali_torch", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    doctor = commands.add_parser("doctor", help="check the installation and this machine", description=_doctor.__doc__)
    add_options(doctor)
    _status.add_options(
        commands.add_parser("status", help="show who holds a running job up", description=_status.__doc__)
    )
    arguments = parser.parse_args()
    if arguments.command == "status":
        return _status.print_status(arguments)
    return print_findings(examine(arguments.timeout), arguments.json)


if __name__ == "__main__":
    sys.exit(main())
