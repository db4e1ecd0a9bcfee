"""The invariant arithmetic on a GPU: launches of kernels.py. The choice of tiles changes the speed alone."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from yali_torch._invariant import kernels
from yali_torch._invariant.launches import Launch

_for_recent_shapes = functools.lru_cache(maxsize=1024)


class Tiles(NamedTuple):
    rows: int
    columns: int
    step: int
    warps: int
    stages: int
    per_sm: int  # how many fit on one
    by_tma: bool = False


def _aligned(tensor: Tensor) -> Tensor:
    """Triton compiles another kernel for another alignment."""
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


def choose_tiles(rows: int, columns: int, parts: int, dtype: torch.dtype, gpu: Any) -> Tiles:
    if dtype == torch.float32:  # here the step is a part of the order
        return Tiles(16 if rows <= 16 else 64, 64, 16, 4, 3, 2)
    if rows <= 64:
        return Tiles(max(16, next_power_of_2(rows)), 64, 128, 4, 3, 3 if rows <= 16 else 2)
    per_sm = rows * columns / gpu.multi_processor_count
    if parts <= 2 and 2 * per_sm <= 128 * 128:
        return Tiles(64, 64, 64, 4, 5, 2, by_tma=True)
    # A larger tile asks less of the L2 cache, but leaves no registers for the tree.
    return Tiles(
        256 if parts == 1 and gpu.major == 9 and per_sm >= 4 * 128 * 128 else 128, 128, 64, 8, 5, 1, by_tma=True
    )


class Product:
    """How to multiply operands of one shape."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, rows: int, columns: int, inner: int, parts: int
    ) -> None:
        gpu, length = torch.cuda.get_device_properties(device), inner // parts
        tiles = choose_tiles(rows, columns, parts, dtype, gpu)
        count, places = -(-rows // tiles.rows) * -(-columns // tiles.columns), gpu.multi_processor_count * tiles.per_sm
        # A few tiles fill the GPU only if each subtree of theirs has a block of its own.
        subtrees, blocks = min(parts, 1 << max(0, (places // count).bit_length() - 1)), min(count, places)
        by_tma = gpu.major >= 9 and tiles.by_tma and length % tiles.step == 0 and length > tiles.step
        room = gpu.shared_memory_per_block_optin - (33 << 10)  # the rest turns a tile round
        stages = min(tiles.stages, room // ((tiles.rows + tiles.columns) * tiles.step * dtype.itemsize))
        shape = rows, columns, inner, length, parts // subtrees, tiles.rows, tiles.columns, tiles.step, by_tma
        self._launch = Launch(
            kernels.multiply, device, (blocks, subtrees), *shape, num_warps=tiles.warps, num_stages=stages
        )
        self._finish = _finishing(device, subtrees, rows, columns) if subtrees > 1 else None
        self._scratch = subtrees * rows * columns if subtrees > 1 else 0
        if parts // subtrees == 8:
            self._scratch = blocks * tiles.rows * tiles.columns
        self._tiled = [([rows, inner], tiles.rows), ([columns, inner], tiles.columns)] if by_tma else None
        self._step = tiles.step

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        operands = [_aligned(x), _aligned(weight)]
        if self._tiled:
            operands = [
                TensorDescriptor(operand, shape, [shape[1], 1], [rows, self._step])
                for operand, (shape, rows) in zip(operands, self._tiled, strict=True)
            ]
        scratch = x.new_empty(self._scratch, dtype=torch.float32) if self._scratch else out
        if self._finish is None:
            self._launch(*operands, bias, out, scratch)
        else:
            self._launch(*operands, None, scratch, scratch)
            self._finish(scratch, bias, out)


_product = _for_recent_shapes(Product)


def multiply(x: Tensor, weight: Tensor, parts: int, bias: Tensor | None, out: Tensor) -> None:
    columns, inner = weight.shape
    _product(x.device, x.dtype, x.numel() // inner, columns, inner, parts)(x, weight, bias, out)


@_for_recent_shapes
def _finishing(device: torch.device, count: int, rows: int, columns: int) -> Launch:
    return Launch(kernels.finish, device, (rows, -(-columns // 1024)), rows, columns, count, 1024)


def finish(sums: Tensor, bias: Tensor | None, out: Tensor) -> None:
    columns = out.shape[-1]
    _finishing(out.device, 1, out.numel() // columns, columns)(sums, bias, out)


@_for_recent_shapes
def _normalising(device: torch.device, rows: int, width: int, eps: float) -> Launch:
    block = next_power_of_2(width)
    return Launch(kernels.normalise, device, (rows, 1), eps, width, block, num_warps=min(16, max(1, block // 512)))


def normalise(rows: Tensor, eps: float) -> Tensor:
    out = torch.empty_like(rows)
    _normalising(rows.device, *rows.shape, eps)(_aligned(rows), out)
    return out


def silu(x: Tensor) -> Tensor:
    return torch.nn.functional.silu(x.contiguous())


@_for_recent_shapes
def _attending(device: torch.device, blocks: int, *numbers: float) -> Launch:
    return Launch(kernels.attend, device, (blocks, 1), *numbers, num_warps=4, num_stages=2)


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
    blocks = batch * key_heads * -(-queries * group // 64)
    _attending(query.device, blocks, scale * math.log2(math.e), *sizes, *shape)(*operands, mask, out)
    return out
