"""The doctor's child under `yali run`. It surveys the machine, or with RANK RANKS GPU, is one rank of an allreduce."""

import ctypes
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from yali_nccl import PRELOAD

from .children import record, shared_folder
from .finding import Facts

_COUNT = 1 << 18
_INT32, _SUM = 2, 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def _call(library: ctypes.CDLL, name: str, *arguments: Any) -> None:
    if code := getattr(library, name)(*arguments):
        detail = ""
        if name.startswith("nccl"):
            library.ncclGetLastError.restype = ctypes.c_char_p
            detail = ": " + library.ncclGetLastError(None).decode(errors="replace")
        raise OSError(f"{name} fails with code {code}{detail}")


def _load_nccl() -> tuple[ctypes.CDLL, str] | None:
    """One that is loaded already, or that of NVIDIA's wheel, or the system's."""
    wheels = [str(Path(folder, "nvidia/nccl/lib/libnccl.so.2")) for folder in sys.path]
    for path, mode in [("libnccl.so.2", os.RTLD_NOLOAD), *((path, 0) for path in [*wheels, "libnccl.so.2"])]:
        with suppress(OSError):
            return ctypes.CDLL(path, mode), path
    return None


def _gpus() -> Facts:
    count, name, names = ctypes.c_int(), ctypes.create_string_buffer(256), []
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        _call(driver, "cuInit", 0)
        _call(driver, "cuDeviceGetCount", ctypes.byref(count))
        for gpu in range(count.value):
            _call(driver, "cuDeviceGetName", name, len(name), gpu)
            names.append(name.value.decode())
    except OSError as error:
        return {"names": [], "why": str(error)}
    return {"names": names, "why": "the driver lists none"}


def _survey() -> None:
    ctypes.CDLL(str(PRELOAD), os.RTLD_NOLOAD)
    ctypes.CDLL(str(PRELOAD.with_name("libyali_engine.so")))
    record("gpus", _gpus())
    code, found = ctypes.c_int(), _load_nccl()
    if found:
        _call(found[0], "ncclGetVersion", ctypes.byref(code))
    record("nccl", {"version": code.value, "path": found[1]} if found else {})


def _meet(nccl: ctypes.CDLL, rank: int) -> _UniqueId:
    """The doctor's deadline ends the wait."""
    unique, path = _UniqueId(), shared_folder() / "id"
    if rank == 0:
        _call(nccl, "ncclGetUniqueId", ctypes.byref(unique))
        path.with_suffix(".draft").write_bytes(unique)
        path.with_suffix(".draft").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return _UniqueId.from_buffer_copy(path.read_bytes())


def _allreduce(rank: int, ranks: int, gpu: int) -> None:
    found = _load_nccl()
    assert found
    nccl, driver = found[0], ctypes.CDLL("libcuda.so.1")
    context, comm, buffer = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    values = (ctypes.c_int32 * _COUNT)(*range(rank, rank + _COUNT))
    size = ctypes.c_size_t(ctypes.sizeof(values))
    _call(driver, "cuInit", 0)
    _call(driver, "cuDevicePrimaryCtxRetain", ctypes.byref(context), gpu)
    _call(driver, "cuCtxSetCurrent", context)
    _call(driver, "cuMemAlloc_v2", ctypes.byref(buffer), size)
    _call(driver, "cuMemcpyHtoD_v2", buffer, values, size)
    _call(nccl, "ncclCommInitRank", ctypes.byref(comm), ranks, _meet(nccl, rank), rank)
    _call(nccl, "ncclAllReduce", buffer, buffer, ctypes.c_size_t(_COUNT), _INT32, _SUM, comm, None)
    _call(driver, "cuMemcpyDtoH_v2", values, buffer, size)
    _call(nccl, "ncclCommDestroy", comm)
    if list(values) != [ranks * index + sum(range(ranks)) for index in range(_COUNT)]:
        sys.exit("The result is wrong.")
    output = Path("/proc/self/fd/2").read_text("utf-8", "replace")  # the doctor has made it a file
    record(f"rank {rank}", {"report": output.rpartition("in NCCL communicator ")[2].partition(": ")[2].strip()})


if __name__ == "__main__":
    if sys.argv[1:]:
        _allreduce(*map(int, sys.argv[1:]))
    else:
        _survey()
