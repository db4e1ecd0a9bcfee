"""Registers the backend's name and mpi:// during every `import torch`, through the torch.backends entry point.

An exception here would break that import, so this module loads nothing else of Yali's. The
package is imported, and its build checked, only when a program asks for the backend.
"""

from contextlib import suppress
from typing import Any


def _create_backend(options: Any, backend_options: Any) -> Any:
    from yali_torch._backend import create_backend

    return create_backend(options, backend_options)


def _meet_over_mpi(_url: str, **options: Any) -> Any:
    from yali_torch._mpi import rendezvous

    return rendezvous(options.get("timeout"))


def register() -> None:
    import torch.distributed as dist

    if dist.is_available() and "yali" not in dist.Backend.backend_list:
        dist.Backend.register_backend("yali", _create_backend, extended_api=True, devices=["cpu", "cuda"])
        with suppress(RuntimeError):  # another package serves mpi:// already
            dist.register_rendezvous_handler("mpi", _meet_over_mpi)
