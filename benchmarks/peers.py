"""The further peers of all_reduce, beside NCCL or Gloo on ordinary tensors."""

import ctypes
import importlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from calls import Call, Data, all_reduce
from rank import Bench
from torch import Tensor

LARGEST_REGISTERED = 16 << 20
SMALLEST_FLOOR = 256 << 20
NCCL_WIN_COLL_SYMMETRIC = 1
# PyTorch's symmetric kernels take up to 24 blocks, of at least 512 threads that each move up to 16 bytes at a time.
SYMMETRIC_BLOCKS, SYMMETRIC_THREADS, SYMMETRIC_VECTOR = 24, 512, 16

# A peer's calls for a mode and an ordinary buffer, by name and with the data of each. Empty where it does not apply.
Peer = Callable[[str, Data], dict[str, tuple[Data, Call]]]


class AbsentError(Exception):
    """Why a peer cannot be set up. All ranks raise it together."""


@contextmanager
def on_all_ranks() -> Iterator[None]:
    """A step that fails on all ranks if it fails on one, so that none is left waiting in the next."""
    failure = None
    try:
        yield
    except (RuntimeError, OSError, ImportError, AttributeError) as error:
        failure = str(error).partition("\n")[0] or type(error).__name__
    failures: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(failures, failure)
    if reason := next(filter(None, failures), None):
        raise AbsentError(reason)


def nccl_group(bench: Bench) -> Any:
    if "peer" not in bench.groups:
        raise AbsentError("it needs NCCL")
    return bench.groups["peer"]


def registered_copy(buffer: Tensor, mode: str, data: Data) -> Data | None:
    """The same data in a registered buffer, for the cases in which such peers are compared."""
    if mode != "graph" or data.input.nbytes > LARGEST_REGISTERED:
        return None
    return Data(buffer[: data.input.nbytes].view(data.input.dtype))


def window(bench: Bench, cleanup: ExitStack) -> Peer:
    """NCCL on a registered window. PyTorch's own pool for that refuses ranks that share a GPU."""
    group, nccl = nccl_group(bench), ctypes.CDLL("libnccl.so.2")
    address, handle, size = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t(LARGEST_REGISTERED)

    def call(function: str, *arguments: Any) -> None:
        if code := getattr(nccl, function)(*arguments):
            raise RuntimeError(f"{function} failed with error code {code}")

    dist.all_reduce(torch.ones(1, device=bench.device), group=group)  # the first call creates the communicator
    bench.clock.wait_for_all()
    with on_all_ranks():
        communicator = ctypes.c_void_p(group._get_backend(bench.device)._comm_ptr())
        call("ncclMemAlloc", ctypes.byref(address), size)
        layout = {"shape": (size.value,), "typestr": "|u1", "data": (address.value, False), "version": 2}
        buffer = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=layout), device=bench.device)
    with on_all_ranks():
        call("ncclCommWindowRegister", communicator, address, size, ctypes.byref(handle), NCCL_WIN_COLL_SYMMETRIC)
        if not handle:
            raise RuntimeError("NCCL has no windows on this system")
    cleanup.callback(nccl.ncclCommWindowDeregister, communicator, handle)

    def calls(mode: str, data: Data) -> dict[str, tuple[Data, Call]]:
        copy = registered_copy(buffer, mode, data)
        return {"window": (copy, all_reduce(copy))} if copy else {}

    return calls


def symmetric_blocks(size: int, slices: int) -> int:
    """No fewer than the blocks of a symmetric kernel in which each rank sums one of so many slices."""
    return min(SYMMETRIC_BLOCKS, math.ceil(size / slices / math.gcd(size, SYMMETRIC_VECTOR) / SYMMETRIC_THREADS))


def symmetric(bench: Bench, _: ExitStack) -> Peer:
    """PyTorch's one-shot and two-shot operators on its symmetric memory."""
    name = nccl_group(bench).group_name
    with on_all_ranks():
        memory = importlib.import_module("torch.distributed._symmetric_memory")
        one_shot, two_shot = torch.ops.symm_mem.one_shot_all_reduce_out, torch.ops.symm_mem.two_shot_all_reduce_
        buffer = memory.empty(LARGEST_REGISTERED, dtype=torch.uint8, device=bench.device)
    with on_all_ranks():
        memory.rendezvous(buffer, name)
    # A block can fill an SM and waits for its peers' blocks, so the kernels hang unless all are resident at once.
    most_blocks = torch.cuda.get_device_properties(bench.device).multi_processor_count // bench.ranks_per_gpu

    def calls(mode: str, data: Data) -> dict[str, tuple[Data, Call]]:
        copy = registered_copy(buffer, mode, data)
        if copy is None or data.input.dtype == torch.float16:
            return {}
        tensor, output, found = copy.input, torch.empty_like(data.input), {}
        if symmetric_blocks(tensor.nbytes, 1) <= most_blocks:
            found["one_shot"] = copy, Call(lambda _: one_shot(tensor, "sum", name, output), output, data.total)
        if symmetric_blocks(tensor.nbytes, data.ranks) <= most_blocks:
            found["two_shot"] = copy, Call(lambda _: two_shot(tensor, "sum", name), tensor, data.total)
        return found

    return calls


def floor(bench: Bench, _: ExitStack) -> Peer:
    """The least that ranks on one GPU must do: read and write each rank's message once."""

    def calls(mode: str, data: Data) -> dict[str, tuple[Data, Call]]:
        if data.input.nbytes < SMALLEST_FLOOR or bench.ranks_per_gpu < data.ranks:
            return {}
        # One rank makes all the copies, so that they cannot slow each other.
        output = torch.empty_like(data.input) if data.rank == 0 else None

        def copy(_: Any) -> None:
            if output is not None:
                for _ in range(data.ranks):
                    output.copy_(data.input)

        return {"floor": (data, Call(copy, output, lambda: data.of(0), capturable=False))}

    return calls


def mpi(bench: Bench, _: ExitStack) -> Peer:
    """Open MPI's in-place allreduce, through mpi4py."""
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        raise AbsentError("it needs Open MPI's mpirun, and mpi4py")
    with on_all_ranks():
        library = importlib.import_module("mpi4py.MPI")
        if library.COMM_WORLD.size != dist.get_world_size():
            raise RuntimeError("mpi4py uses another MPI than mpirun")

    def calls(mode: str, data: Data) -> dict[str, tuple[Data, Call]]:
        if data.input.dtype != torch.float32:  # MPI has no 16-bit floats
            return {}
        array, reduce = data.input.numpy(), library.COMM_WORLD.Allreduce
        return {"mpi": (data, Call(lambda _: reduce(library.IN_PLACE, array), data.input, data.total))}

    return calls


PEERS = {peer.__name__: peer for peer in (window, symmetric, floor, mpi)}


def set_up(bench: Bench, cleanup: ExitStack) -> tuple[list[Peer], dict[str, str]]:
    """The chosen peers that are present, and why each of the others is absent."""
    present, absent = [], {}
    for name, make in PEERS.items():
        if name in bench.arguments.peers:
            try:
                present.append(make(bench, cleanup))
            except AbsentError as reason:
                absent[name] = str(reason)
    return present, absent
