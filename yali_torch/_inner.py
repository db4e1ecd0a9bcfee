"""Makes the Gloo and NCCL backends that carry a group's bytes between islands. csrc/torch/network.hpp calls it."""

import ipaddress
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from yali_torch import _nccl

# Yali keeps the deadlines and raises the errors. PyTorch's watchdog would end the process instead.
_NCCL_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
}
_NCCL_TIMEOUT = timedelta(days=365)
_environment_lock = threading.Lock()


def _address_towards(store: dist.Store) -> str | None:
    """This host's address on the route to the store's, unless the store is on this host or on none."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        return None
    with suppress(OSError):
        for family, kind, _, _, destination in socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(destination)  # which sends nothing
                address = ipaddress.ip_address(probe.getsockname()[0])
                if not address.is_loopback:
                    return str(address)
    return None


def _hostname_is_reachable() -> bool:
    """Gloo listens on the first address of the host's name that it can bind, or else on the loopback device.

    Many systems map the name to that device, and a container may have the name of its machine without the address.
    """
    with suppress(OSError):
        for family, kind, _, _, address in socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.bind(address)
                return not ipaddress.ip_address(address[0]).is_loopback
    return False


def make_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    is_settled = os.environ.get("GLOO_SOCKET_IFNAME") or _hostname_is_reachable()
    address = None if is_settled else _address_towards(store)
    try:
        if address is None:
            return gloo(store, rank, size, timeout)
        options = gloo._Options()
        options._timeout, options._devices = timeout, [gloo.create_device(hostname=address)]
        return gloo(store, rank, size, options)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        remedy = "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines"
        raise RuntimeError(f"Gloo cannot connect the islands ({cause}). {remedy}") from None


def has_nccl() -> bool:
    """The other allocator refuses the memory that Yali hands to the backend, because it has not allocated it."""
    return dist.is_nccl_available() and torch.cuda.get_allocator_backend() == "native"


def nccl_shares_gpus() -> bool:
    return _nccl.loaded_version() >= _nccl.FIRST_TO_SHARE_A_GPU and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"


@contextmanager
def _environment(settings: dict[str, str]) -> Iterator[None]:
    with _environment_lock:
        before = {name: os.environ[name] for name in settings if name in os.environ}
        os.environ.update(settings)
        try:
            yield
        finally:
            for name in settings:
                del os.environ[name]
            os.environ.update(before)


def make_nccl(store: dist.Store, rank: int, size: int) -> Any:
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout, options.is_high_priority_stream = _NCCL_TIMEOUT, True
    with _environment(_NCCL_SETTINGS):
        return nccl(store, rank, size, options)
