"""Runs programs that call NCCL on Yali, unchanged."""

import argparse
import json
import os
import shlex
import signal
import sys
from importlib.metadata import version

from yali_nccl import doctor, environment, status
from yali_nccl.doctor.checks import examine
from yali_nccl.doctor.output import add_options, print_findings


def _run(command: list[str]) -> int:
    """The program takes this process's place, and so gets its signals and gives its exit status."""
    variables = os.environ | environment()
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        print(f"yali: cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126  # as a shell does


def _print_environment(as_json: bool) -> int:
    variables = environment()
    lines = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
    print(json.dumps(variables) if as_json else "\n".join(lines))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="yali", description=__doc__)
    parser.add_argument("--version", action="version", version=f"yali {version('yali-nccl')}")
    commands = parser.add_subparsers(dest="action", required=True)
    run = commands.add_parser("run", help="run a program, and all that it starts, under Yali")
    run.add_argument("command", nargs=argparse.REMAINDER, help="the program and its arguments")
    env = commands.add_parser("env", help="print the variables that `yali run` sets, as commands for a shell")
    env.add_argument("--json", action="store_true", help="print them as a JSON object instead")
    add_options(
        commands.add_parser("doctor", help="check the installation and this machine", description=doctor.__doc__)
    )
    status.add_options(
        commands.add_parser("status", help="show who holds a running job up", description=status.__doc__)
    )
    arguments = parser.parse_args()
    if arguments.action == "status":
        return status.print_status(arguments)
    if arguments.action == "doctor":
        return print_findings(examine(arguments.timeout), arguments.json)
    try:
        if arguments.action == "env":
            return _print_environment(arguments.json)
        command = sys.argv[3:] if sys.argv[2:3] == ["--"] else sys.argv[2:]
        if not command or not command[0]:
            run.error("name the program to run, as in: yali run python train.py")
        return _run(command)
    except OSError as error:
        print(f"yali: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
