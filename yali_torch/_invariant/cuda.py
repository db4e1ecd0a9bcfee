"""The invariant arithmetic on a GPU: launches of kernels.py. The choice of tiles changes the speed alone."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from yali_torch._invariant import kernels


class Tiles(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    per_sm: int  # how many fit on one
    by_tma: bool = False


def _launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: object, **options: object) -> None:
    with torch.cuda.device(device):
        kernel[grid](*arguments, **options, enable_fp_fusion=False)


@functools.cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def _aligned(tensor: Tensor) -> Tensor:
    """Triton compiles another kernel for another alignment."""
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def choose_tiles(rows: int, dtype: torch.dtype) -> Tiles:
    if dtype == torch.float32:  # here the step is a part of the order
        return Tiles(16 if rows <= 16 else 64, 64, 16, 4, 3, 2)
    if rows <= 64:
        return Tiles(max(16, next_power_of_2(rows)), 64, 128, 4, 3, 3 if rows <= 16 else 2)
    return Tiles(128, 128, 64, 8, 5, 1, by_tma=True)


def multiply(x: Tensor, weight: Tensor, parts: int, bias: Tensor | None, out: Tensor) -> None:
    (rows, inner), columns, gpu = x.shape, len(weight), _properties(x.device)
    tiles, length = choose_tiles(rows, x.dtype), inner // parts
    count, places = -(-rows // tiles.rows) * -(-columns // tiles.columns), gpu.multi_processor_count * tiles.per_sm
    # A few tiles fill the GPU only if each subtree of theirs has a block of its own.
    subtrees = min(parts, 1 << max(0, (places // count).bit_length() - 1))
    sums = out if subtrees == 1 else x.new_empty((subtrees, rows, columns), dtype=torch.float32)
    operands: list[Any] = [_aligned(x), _aligned(weight)]
    if by_tma := gpu.major >= 9 and tiles.by_tma and length % tiles.step == 0 and length > tiles.step:
        operands = [
            TensorDescriptor.from_tensor(operand, [size, tiles.step])
            for operand, size in zip(operands, (tiles.rows, tiles.columns), strict=True)
        ]
    room = gpu.shared_memory_per_block_optin - (33 << 10)  # the rest turns a tile round
    stages = min(tiles.stages, room // ((tiles.rows + tiles.columns) * tiles.step * x.itemsize))
    blocks = min(count, places)
    waiting = x.new_empty((blocks if parts // subtrees == 8 else 0, tiles.rows, tiles.columns), dtype=torch.float32)
    operands += [bias if subtrees == 1 else None, sums, waiting, rows, columns, inner]
    shape = length, parts // subtrees, tiles.rows, tiles.columns, tiles.step, by_tma
    grid = blocks, subtrees
    _launch(kernels.multiply, grid, x.device, *operands, *shape, num_warps=tiles.warps, num_stages=stages)
    if subtrees > 1:
        finish(sums, bias, out)


def finish(sums: Tensor, bias: Tensor | None, out: Tensor) -> None:
    count, rows, columns = sums.shape
    _launch(kernels.finish, (rows, -(-columns // 1024)), out.device, sums, bias, out, rows, columns, count, 1024)


def normalise(rows: Tensor, eps: float) -> Tensor:
    out, block = torch.empty_like(rows), next_power_of_2(rows.shape[1])
    warps = min(16, max(1, block // 512))
    _launch(
        kernels.normalise, (len(rows),), rows.device, _aligned(rows), out, eps, rows.shape[1], block, num_warps=warps
    )
    return out


def silu(x: Tensor) -> Tensor:
    return torch.nn.functional.silu(x.contiguous())


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    (batch, heads, queries, width), (_, key_heads, keys, _) = query.shape, key.shape
    operands = [
        _aligned(one if one.stride(3) == 1 and math.gcd(width, *one.stride()[:3]) == width else one.contiguous())
        for one in (query, key, value)
    ]
    mask = (mask if mask.stride(3) == 1 else mask.contiguous()).expand(batch, 1, queries, keys)
    out, group = query.new_empty((batch, queries, heads, width)), heads // key_heads
    strides = [stride // width for one in operands for stride in one.stride()[:3]]
    sizes = queries, keys, key_heads, *strides, mask.stride(0), mask.stride(2)
    shape = group, width, max(16, next_power_of_2(width)), 64 if width * query.itemsize <= 256 else 32
    grid, scale = (batch * key_heads * -(-queries * group // 64),), scale * math.log2(math.e)
    _launch(kernels.attend, grid, query.device, *operands, mask, out, scale, *sizes, *shape, num_warps=4, num_stages=2)
    return out
