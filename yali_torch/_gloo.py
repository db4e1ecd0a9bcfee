"""Makes the Gloo backend that carries a group's host data between islands. csrc/torch/network.hpp calls it."""

import ipaddress
import os
import socket
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_MOST_CONNECTED_AT_ONCE = 64
_NEVER = timedelta(days=365)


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


def connects_lazily(size: int) -> bool:
    """Whether each pair connects at its first use. A job on CUDA tensors then connects next to none."""
    return size > _MOST_CONNECTED_AT_ONCE or os.environ.get("TORCH_GLOO_LAZY_INIT", "").strip() == "1"


def make_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    is_lazy = connects_lazily(size)
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0].strip()
    address = None if interface or _hostname_is_reachable() else _address_towards(store)
    try:
        options = gloo._Options()
        options._timeout = _NEVER if is_lazy else timeout  # a receive may be posted long before its pair connects
        if interface or address:
            options._devices = [gloo.create_device(address or "", interface, is_lazy)]
        else:
            options._devices = [gloo.create_default_device(is_lazy)]
        return gloo(store, rank, size, options)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        remedy = "Set GLOO_SOCKET_IFNAME to the network interface that joins the machines"
        raise RuntimeError(f"Gloo cannot connect the islands ({cause}). {remedy}") from None
