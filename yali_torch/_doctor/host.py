"""The doctor's findings on shared memory and MPI."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from .children import output_of
from .finding import Facts, Finding

_PROBE_BYTES = 32 << 20
_WRITE_A_MARK = "import mmap, os, sys; mmap.mmap(os.open(sys.argv[1], os.O_RDWR), 0)[:4] = b'yali'"


def _memfd() -> int:
    """Pythons built for an old C library, such as conda's, have no os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"yali-doctor", 0)
    if descriptor < 0:
        raise OSError(f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def _share_with_a_child(seconds: float) -> None:
    """As ranks do: through a memfd, which the peer opens under /proc."""
    with open(_memfd(), "rb", buffering=0) as memory:
        os.posix_fallocate(memory.fileno(), 0, _PROBE_BYTES)
        path = f"/proc/{os.readlink('/proc/self')}/fd/{memory.fileno()}"
        command = [sys.executable, "-S", "-c", _WRITE_A_MARK, path]
        child = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False)
        if memory.read(4) != b"yali":
            raise OSError(child.stderr.strip().rpartition("\n")[2] or "its write did not arrive")


def shared_memory(seconds: float) -> Finding:
    yama = Path("/proc/sys/kernel/yama/ptrace_scope")
    facts = {
        "cores": len(os.sched_getaffinity(0)),
        "ptrace_scope": yama.read_text("utf-8").strip() if os.access(yama, os.R_OK) else None,
    }
    try:
        _share_with_a_child(seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        remedy = (
            "Mount /proc, allow memfd_create in the container's profile, and raise any limit on memory or file size."
        )
        return Finding("shared memory", "problem", f"Two processes cannot share memory: {error}", remedy, facts)
    return Finding("shared memory", "ok", "Two processes can share memory.", facts=facts)


def mpi(survey: Facts) -> Finding:
    facts = survey | {"mpirun": output_of("mpirun", "--version").partition("\n")[0] or None}
    remedy = "Install Open MPI (on Debian or Ubuntu, openmpi-bin), or put yours on PATH and LD_LIBRARY_PATH."
    if "error" in facts:
        return Finding("MPI", "problem", f"Loading its library fails. {facts['error']}", remedy, facts)
    if facts["library"] and facts["mpirun"]:
        return Finding("MPI", "ok", f"{facts['mpirun']}, {facts['library']}", facts=facts)
    missing = "working mpirun" if facts["library"] else "MPI library"
    return Finding("MPI", "note", f'There is no {missing}. Only init_method="mpi://" needs one.', remedy, facts)
