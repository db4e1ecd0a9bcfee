"""Yali's torch.distributed backend. Programs only name it: `init_process_group("yali")`.

Importing this package checks that it was built for the running PyTorch, and registers the backend
even where TORCH_DEVICE_BACKEND_AUTOLOAD=0 keeps PyTorch from doing so.
"""

import importlib as _importlib
import sys as _sys
import typing as _typing

__all__ = [
    "InvariantColwiseParallel",
    "InvariantRowwiseParallel",
    "all_reduce_rms_norm",
    "info",
    "invariant_linear",
    "make_invariant",
]

if _typing.TYPE_CHECKING:
    from yali_torch._invariant import (
        InvariantColwiseParallel,
        InvariantRowwiseParallel,
        invariant_linear,
        make_invariant,
    )
else:

    def __getattr__(name: str) -> object:
        """Only a program that asks for invariance waits for DTensor to load."""
        if name in __all__ and "invariant" in name.lower():
            return getattr(_importlib.import_module("yali_torch._invariant"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _is_starting_the_doctor() -> bool:
    """`python -m` imports a module's package first, and until then sys.argv has "-m" in the module's place."""
    if _sys.argv[:1] != ["-m"] or len(_sys.argv) > len(_sys.orig_argv):
        return False
    return _sys.orig_argv[-len(_sys.argv)].removeprefix("-m") in ("yali_torch", "yali_torch._doctor.survey")


# The doctor has to outlive a PyTorch or an extension that raises, or crashes, as it loads.
if not _is_starting_the_doctor():
    from _yali_torch_autoload import register as _register
    from yali_torch._extension import extension as _loaded
    from yali_torch._info import info
    from yali_torch._rms_norm import all_reduce_rms_norm

    __version__: str = _loaded.version

    _register()
