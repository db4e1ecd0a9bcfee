"""init_method="mpi://": the ranks of an mpirun job learn over MPI where rank 0's TCPStore listens.

MPI is loaded at run time, so that one build serves machines with Open MPI, with MPICH or with neither.
"""

import atexit
import ctypes
import functools
import os
import socket
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_OPEN_MPI = ["libmpi.so.40"]
_MPICH = ["libmpi.so.12", "libmpich.so.12"]
_MPICH_WORLD, _MPICH_BYTE = 0x44000000, 0x4C00010D
_THREAD_MULTIPLE = 3  # what mpi4py expects, should the program import it later
_RECORD_BYTES = 280


def _load() -> ctypes.CDLL:
    # The library must be the launcher's own.
    names = _MPICH + _OPEN_MPI if "PMI_RANK" in os.environ else _OPEN_MPI + _MPICH
    for name in names:
        try:
            return ctypes.CDLL(name, ctypes.RTLD_GLOBAL)  # Open MPI's plug-ins need its symbols
        except OSError:
            continue
    raise RuntimeError(
        f'yali: init_method="mpi://" needs an MPI library, and none of {", ".join(names)} can be loaded. '
        "Install Open MPI (on Debian or Ubuntu, openmpi-bin), or put yours on LD_LIBRARY_PATH."
    )


class _Mpi:
    def __init__(self) -> None:
        self._library = _load()
        self._world: Any = _MPICH_WORLD
        self._byte: Any = _MPICH_BYTE
        if hasattr(self._library, "ompi_mpi_comm_world"):
            self._world = ctypes.byref(ctypes.c_char.in_dll(self._library, "ompi_mpi_comm_world"))
            self._byte = ctypes.byref(ctypes.c_char.in_dll(self._library, "ompi_mpi_byte"))
        if not self._ask("MPI_Initialized"):
            self._ask("MPI_Init_thread", None, None, _THREAD_MULTIPLE)
            atexit.register(self._finalize, os.getpid())

    def _call(self, function: str, *arguments: Any) -> None:
        if code := getattr(self._library, function)(*arguments):
            raise RuntimeError(f"yali: {function} failed with error code {code}")

    def _ask(self, function: str, *arguments: Any) -> int:
        answer = ctypes.c_int()
        self._call(function, *arguments, ctypes.byref(answer))
        return answer.value

    def _finalize(self, owner: int) -> None:
        # Finalising waits for all ranks. After an uncaught exception, exiting without it makes mpirun end the job.
        if os.getpid() == owner and not hasattr(sys, "last_value") and not self._ask("MPI_Finalized"):
            # Left to the C library's exit, which comes after Yali has told its peers that this rank is gone.
            ctypes.CDLL(None)["__cxa_atexit"](self._library.MPI_Finalize, None, None)

    def rank_and_size(self) -> tuple[int, int]:
        if self._ask("MPI_Finalized"):
            raise RuntimeError('yali: init_method="mpi://" cannot be used after MPI_Finalize')
        return self._ask("MPI_Comm_rank", self._world), self._ask("MPI_Comm_size", self._world)

    def allgather(self, text: str, size: int) -> list[str]:
        mine = ctypes.create_string_buffer(text.encode(), _RECORD_BYTES)
        everyone = (ctypes.c_char * _RECORD_BYTES * size)()
        self._call("MPI_Allgather", mine, _RECORD_BYTES, self._byte, everyone, _RECORD_BYTES, self._byte, self._world)
        return [record.value.decode() for record in everyone]


_mpi = functools.cache(_Mpi)


def rendezvous(timeout: timedelta | None) -> Iterator[tuple[dist.Store, int, int]]:
    """Also sets the variables that torchrun would, from RANK to LOCAL_WORLD_SIZE."""
    rank, size = _mpi().rank_and_size()
    timeout = timeout or dist.default_pg_timeout
    server = dist.TCPStore("localhost", 0, size, True, timeout, wait_for_workers=False) if rank == 0 else None
    records = [
        record.split() for record in _mpi().allgather(f"{socket.gethostname()} {server.port if server else 0}", size)
    ]
    hosts = [host for host, _ in records]
    local_rank, local_size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(local_size)
    )
    address = "localhost" if hosts[rank] == hosts[0] else hosts[0]
    yield server or dist.TCPStore(address, int(records[0][1]), size, False, timeout), rank, size
