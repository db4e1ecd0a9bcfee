"""Runs a program as two torchrun nodes of two ranks each, on one machine.

    python benchmarks/two_nodes.py [--rate 10gbit] examples/train_ddp.py --device cpu

Each node has its own network, IPC, PID and mount namespaces and its own /dev/shm, and a veth pair joins them.
They keep the machine's host name, as containers may. All lies inside a new user namespace, so it needs no root,
cannot change the machine's own network, and is gone when the nodes end.
"""

import argparse
import importlib.util
import os
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

LINK = "yali0"  # the name of the veth's end in each node
ADDRESSES = ["198.18.0.1", "198.18.0.2"]  # from the range that is reserved for benchmarks
RANKS_PER_NODE = 2
SET_UP_SECONDS = 30

NAMESPACES = ["--net", "--ipc", "--pid", "--mount", "--mount-proc", "--fork", "--kill-child"]
# Its standard input is a socket, over which a node says that its namespaces exist and hears that its link does.
GATE = 'mount -t tmpfs tmpfs /dev/shm && echo >&0 && read -r _ && exec "$@" </dev/null'

Node = subprocess.Popen[bytes]


class SetUpError(RuntimeError):
    pass


def entering(node: Node) -> list[str]:
    return ["nsenter", f"--target={node.pid}", "--user", "--preserve-credentials"]


def configure(node: Node, *command: str) -> None:
    # An ordinary user's PATH may lack ip and tc.
    environment = {**os.environ, "PATH": os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])}
    inside = [*entering(node), "--net", *command]
    result = subprocess.run(inside, env=environment, capture_output=True, text=True, timeout=SET_UP_SECONDS)
    if result.returncode != 0:
        raise SetUpError(f"`{' '.join(command)}` failed: {result.stderr.strip()}")


def join(nodes: list[Node], rate: str | None) -> None:
    first, second = nodes
    configure(first, "ip", "link", "add", "name", LINK, "type", "veth", "peer", "name", LINK, "netns", str(second.pid))
    for node, address in zip(nodes, ADDRESSES, strict=True):
        configure(node, "ip", "address", "add", f"{address}/30", "dev", LINK)
        configure(node, "ip", "link", "set", "dev", LINK, "up")
        configure(node, "ip", "link", "set", "dev", "lo", "up")
        if rate:
            # The queue is long enough that nothing is dropped and sent again.
            bucket = ["tbf", "rate", rate, "burst", "256kb", "limit", "64mb"]
            configure(node, "tc", "qdisc", "add", "dev", LINK, "root", *bucket)


def node_environment() -> dict[str, str]:
    """It leads to the caller's yali_torch, and names no interface that only the machine itself has."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    package = importlib.util.find_spec("yali_torch")
    if package and package.origin and (folder := str(Path(package.origin).parents[1])) not in site.getsitepackages():
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, environment.get("PYTHONPATH")]))
    return {"OMP_NUM_THREADS": "1", **environment}


@contextmanager
def started(
    commands: Sequence[Sequence[str]], rate: str | None, stdout: IO[str] | None, stderr: IO[str] | None
) -> Iterator[list[Node]]:
    """Runs each of the two commands in a node. Leaving ends all that they have started."""
    nodes: list[Node] = []
    gates = []
    with ExitStack() as cleanup:
        for command in commands:
            unshare = [*entering(nodes[0]), "unshare"] if nodes else ["unshare", "--user", "--map-root-user"]
            gated = [*unshare, *NAMESPACES, "sh", "-c", GATE, "sh", *command]
            ours, theirs = (cleanup.enter_context(end) for end in socket.socketpair())
            try:
                node = subprocess.Popen(
                    gated, stdin=theirs.fileno(), stdout=stdout, stderr=stderr, env=node_environment()
                )
            except OSError as error:
                raise SetUpError(f"cannot run {gated[0]}: {error.strerror}") from error
            cleanup.callback(node.wait)
            cleanup.callback(node.kill)  # with the first process of a PID namespace, all its others die
            theirs.close()
            ours.settimeout(SET_UP_SECONDS)
            if not ours.recv(1):
                raise SetUpError("cannot create the namespaces")
            nodes.append(node)
            gates.append(ours)
        join(nodes, rate)
        for gate in gates:
            gate.sendall(b"\n")
        yield nodes


def why_unavailable(rate: str | None = None) -> str:
    """Empty if this machine can make the nodes."""
    with tempfile.TemporaryFile("w+") as errors:
        try:
            with started([["true"]] * 2, rate, errors, errors):
                return ""
        except SetUpError as error:
            errors.seek(0)
            needs = "Two nodes need user namespaces, util-linux and iproute2."
            return f"{needs} Here: {error}\n{errors.read()}".strip()


def run(
    program: Sequence[object],
    rate: str | None = None,
    seconds: float | None = None,
    stdout: IO[str] | None = None,
    stderr: IO[str] | None = None,
) -> int:
    """`program` is what follows torchrun's own options. Returns the status of the first node to fail, or 0."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={RANKS_PER_NODE}"]
    commands = [
        [*torchrun, f"--master-addr={ADDRESSES[0]}", f"--node-rank={index}", *map(str, program)] for index in range(2)
    ]
    start = time.monotonic()
    with started(commands, rate, stdout, stderr) as nodes:
        while True:
            statuses = [node.poll() for node in nodes]
            if any(statuses) or None not in statuses:
                return next((status for status in statuses if status), 0)
            if seconds is not None and time.monotonic() - start > seconds:
                raise subprocess.TimeoutExpired(commands[0], seconds)
            time.sleep(0.05)


def link_bytes() -> tuple[int, int]:
    """In a node: how many bytes it has sent over the link and received, headers included."""
    for line in Path("/proc/self/net/dev").read_text("utf-8").splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == LINK:
            return int(counters.split()[8]), int(counters.split()[0])
    raise RuntimeError("this process is not in one of the two nodes")


def add_rate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rate", help="limit each direction of the link, in tc's units such as 10gbit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_rate(parser)
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    sys.exit(why_unavailable(arguments.rate) or run([arguments.program, *arguments.arguments], arguments.rate))


if __name__ == "__main__":
    main()
