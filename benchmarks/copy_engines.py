"""A call's bytes moved by the copy engines between two barriers: what Yali could do in place of its kernels."""

import ctypes
from typing import Any

import torch
import torch.distributed as dist
from calls import ROOT, Data
from timing import Action
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

# cudaMemcpyAttributes: in stream order, no hints of location, and overlapping with compute.
ATTRIBUTES = (ctypes.c_int * 6)(1, 0, 0, 0, 0, 1)


def of_all_ranks(tensor: Tensor) -> list[Tensor]:
    handles: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(handles, reduce_tensor(tensor))
    return [tensor if rank == dist.get_rank() else rebuild(*given) for rank, (rebuild, given) in enumerate(handles)]


def on_copy_engines(call_name: str, data: Data, output: Tensor, group: Any) -> Action:
    """Each rank fetches its own output."""
    inputs, rank, flag = of_all_ranks(data.input), data.rank, output.new_zeros(1)
    sources = {
        "all_gather": [data.parts(each)[0] for each in inputs],
        "all_to_all": [data.parts(each)[rank] for each in inputs],
        "broadcast": [inputs[ROOT]] * (rank != ROOT),
        "ring": [inputs[rank - 1]],
    }[call_name]
    copy = ctypes.CDLL(f"libcudart.so.{str(torch.version.cuda).split('.')[0]}").cudaMemcpyBatchAsync
    words, count, one = ctypes.c_size_t * len(sources), ctypes.c_size_t(len(sources)), ctypes.c_size_t(1)
    targets = words(*(output.data_ptr() + index * source.nbytes for index, source in enumerate(sources)))
    lists = targets, words(*(source.data_ptr() for source in sources)), words(*(source.nbytes for source in sources))

    def run() -> None:
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        dist.all_reduce(flag, group=group)
        if sources and (error := copy(*lists, count, ATTRIBUTES, (ctypes.c_size_t * 1)(0), one, stream)):
            raise RuntimeError(f"cudaMemcpyBatchAsync gave error {error}")
        dist.all_reduce(flag, group=group)

    return run
