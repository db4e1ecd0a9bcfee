"""The doctor's child that loads PyTorch, the driver, MPI and the extension. Its arguments name the stages to run."""

import ctypes
import itertools
import sys
from collections.abc import Callable
from datetime import timedelta

from yali_torch import _nccl
from yali_torch._doctor.children import record
from yali_torch._doctor.finding import Facts

_NATIVE_ATOMIC_SUPPORTED = 3  # of CUdevice_P2PAttribute


def _torch() -> Facts:
    import torch
    import torch.distributed as dist

    if not dist.is_available():
        raise RuntimeError(f"PyTorch {torch.__version__} was built without torch.distributed")
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "nccl": (_nccl.loaded_version() or list(torch.cuda.nccl.version()[:3])) if dist.is_nccl_available() else None,
        "gloo": dist.is_gloo_available(),
        "finds_yali": "yali" in dist.Backend.backend_list,
    }


def _has_native_atomics(source: int, target: int) -> bool:
    value = ctypes.c_int()
    driver = ctypes.CDLL("libcuda.so.1")
    error = driver.cuDeviceGetP2PAttribute(ctypes.byref(value), _NATIVE_ATOMIC_SUPPORTED, source, target)
    return not error and value.value == 1


def _gpus() -> Facts:
    import torch

    devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    pairs = list(itertools.permutations(range(len(devices)), 2))
    return {
        "devices": [
            {"name": gpu.name, "architecture": f"sm_{gpu.major}{gpu.minor}", "memory_bytes": gpu.total_memory}
            for gpu in devices
        ],
        "without_peer_access": [pair for pair in pairs if not torch.cuda.can_device_access_peer(*pair)],
        "without_native_atomics": [pair for pair in pairs if not _has_native_atomics(*pair)],
    }


def _mpi() -> Facts:
    from yali_torch._mpi import _load

    try:
        return {"library": _load()._name}
    except RuntimeError:
        return {"library": None}


def _build() -> Facts:
    from yali_torch._extension import CUDA_REFUSAL, extension

    return {"version": extension.version, "file": extension.__file__, "cuda_refusal": CUDA_REFUSAL}


def _group() -> Facts:
    """Making a group has the extension itself judge the variables."""
    import torch.distributed as dist

    from _yali_torch_autoload import register

    register()
    dist.init_process_group("yali", timeout=timedelta(seconds=30), world_size=1, rank=0, store=dist.HashStore())
    dist.destroy_process_group()
    return {}


_STAGES: dict[str, Callable[[], Facts]] = {
    "torch": _torch,
    "gpus": _gpus,
    "mpi": _mpi,
    "build": _build,
    "group": _group,
}

if __name__ == "__main__":
    for stage in sys.argv[1:]:
        try:
            record(stage, _STAGES[stage]())
        except Exception as error:
            record(stage, {"error": str(error) or repr(error)})
