"""Yali's torch.distributed backend. Programs only name it: `init_process_group("yali")`.

Importing this package checks that it was built for the running PyTorch, and registers the backend
even where TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps PyTorch from doing so.
"""

from _yali_torch_autoload import register as _register
from yali_torch._extension import extension as _loaded
from yali_torch._info import info
from yali_torch._rms_norm import all_reduce_rms_norm

__all__ = ["all_reduce_rms_norm", "info"]
__version__: str = _loaded.version

_register()
