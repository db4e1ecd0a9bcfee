"""The NCCL that is loaded, which need not be the one that PyTorch was built with."""

import ctypes
import os
from contextlib import suppress

FIRST_TO_SHARE_A_GPU = [2, 30]


def loaded_version() -> list[int]:
    """Empty if it cannot be asked, as when it is linked into PyTorch."""
    code = ctypes.c_int(0)
    for name in ("libnccl.so.2", None):
        with suppress(OSError, AttributeError):
            ctypes.CDLL(name, mode=os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code))
    return [code.value // 10000, code.value // 100 % 100, code.value % 100] if code.value else []
