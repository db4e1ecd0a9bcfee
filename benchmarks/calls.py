"""The calls that the benchmark times, each with its buffers and the result that it must give."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

ROOT = 0
PERIOD = 4099
FACTOR = 0.5


def reduced(patterns: Tensor, operator: str, dtype: torch.dtype) -> Tensor:
    """Only the last step rounds, or wraps."""
    wide = patterns.to(torch.promote_types(dtype, torch.float32) if dtype.itemsize > 1 else torch.float32)
    folds: dict[str, Callable[[int], Tensor]] = {"PRODUCT": wide.prod, "MIN": wide.amin, "MAX": wide.amax}
    result = folds.get(operator, wide.sum)(0)
    if operator in ("AVG", "PREMUL_SUM"):
        result = result / torch.full_like(result, len(patterns) if operator == "AVG" else 1 / FACTOR)
    if not dtype.is_floating_point:
        return result.long().to(dtype)
    return result.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)


class Data:
    """A rank's buffers for one size. The values are small integers, whose sum is exact in any order.

    As in nccl-tests, the size is that of the larger buffer, which holds a part for each rank where there are parts.
    """

    def __init__(self, buffer: Tensor, operator: str = "SUM", shift: int = 0) -> None:
        """Further buffers start `shift` elements into their allocations."""
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.input, self._shift = buffer, shift
        self.is_async = False  # for broadcast, all_gather and all_to_all, whose `run` then returns the work
        self.part = len(buffer) // self.ranks
        self.op = dist._make_nccl_premul_sum(FACTOR) if operator == "PREMUL_SUM" else getattr(dist.ReduceOp, operator)
        generator = torch.Generator().manual_seed(0)
        patterns = torch.randint(-4 * buffer.dtype.is_signed, 5, (self.ranks, PERIOD), generator=generator)
        # As bytes, because PyTorch has few operators for float8.
        rows = [*patterns.to(buffer.dtype), reduced(patterns, operator, buffer.dtype)]
        self._patterns = torch.stack([row.view(torch.uint8) for row in rows]).to(buffer.device)

    def new(self, count: int) -> Tensor:
        return self.input.new_empty(count + self._shift)[self._shift :]

    def of(self, rank: int | None, count: int | None = None, part: int = 0) -> Tensor:
        """Rank's input, or without a rank the reduction of all: whole, or `count` elements from the given part on."""
        pattern = self._patterns[-1 if rank is None else rank]
        count = len(self.input) if count is None else count
        rolled = pattern.roll(-(part * self.part % PERIOD) * self.input.itemsize)
        return rolled.repeat(count // PERIOD + 1).view(self.input.dtype)[:count]

    def total(self) -> Tensor:
        return self.of(None)

    def from_each(self, part: int) -> Tensor:
        return torch.cat([self.of(rank, self.part, part) for rank in range(self.ranks)])

    def refill(self) -> None:
        self.input.copy_(self.of(self.rank))

    def parts(self, tensor: Tensor) -> list[Tensor]:
        return list(tensor.view(self.ranks, self.part))


@dataclass
class Call:
    run: Callable[[Any], Any]  # takes the group
    result: Tensor | None  # None on a rank that gets nothing
    expected: Callable[[], Tensor]
    capturable: bool = True  # if not, it is timed eagerly in every mode


def all_reduce(data: Data) -> Call:
    return Call(lambda group: dist.all_reduce(data.input, data.op, group), data.input, data.total)


def reduce(data: Data) -> Call:
    result = data.input if data.rank == ROOT else None
    return Call(lambda group: dist.reduce(data.input, ROOT, data.op, group), result, data.total)


def broadcast(data: Data) -> Call:
    return Call(lambda group: dist.broadcast(data.input, ROOT, group, data.is_async), data.input, lambda: data.of(ROOT))


def all_gather(data: Data) -> Call:
    mine, output = data.input[: data.part], data.new(data.part * data.ranks)
    return Call(
        lambda group: dist.all_gather_into_tensor(output, mine, group, data.is_async), output, lambda: data.from_each(0)
    )


def reduce_scatter(data: Data) -> Call:
    whole, output = data.input[: data.part * data.ranks], data.new(data.part)
    return Call(
        lambda group: dist.reduce_scatter_tensor(output, whole, data.op, group),
        output,
        lambda: data.of(None, data.part, data.rank),
    )


def gather(data: Data) -> Call:
    mine = data.input[: data.part]
    output = data.new(data.part * data.ranks) if data.rank == ROOT else None
    outputs = None if output is None else data.parts(output)
    return Call(lambda group: dist.gather(mine, outputs, ROOT, group), output, lambda: data.from_each(0))


def scatter(data: Data) -> Call:
    output = data.new(data.part)
    inputs = data.parts(data.input[: data.part * data.ranks]) if data.rank == ROOT else None
    return Call(
        lambda group: dist.scatter(output, inputs, ROOT, group), output, lambda: data.of(ROOT, data.part, data.rank)
    )


def all_to_all(data: Data, splits: list[int] | None = None) -> Call:
    whole = data.input[: data.part * data.ranks]
    output = data.new(len(whole))
    return Call(
        lambda group: dist.all_to_all_single(output, whole, splits, splits, group, data.is_async),
        output,
        lambda: data.from_each(data.rank),
    )


def all_to_all_splits(data: Data) -> Call:
    return all_to_all(data, [data.part] * data.ranks)


def _next_kernel(data: Data) -> Callable[[], object]:
    """Messages run on a side stream. If a capture has nothing on the main one, each depends on all before it."""
    counter = data.input.new_zeros(1)
    return lambda: counter.is_cuda and torch.cuda.is_current_stream_capturing() and counter.neg_()


def send(data: Data) -> Call:
    """Each even rank sends to the next one."""

    go_on = _next_kernel(data)

    def run(group: Any) -> None:
        if data.rank % 2 == 1:
            dist.recv(data.input, data.rank - 1, group)
        elif data.rank + 1 < data.ranks:
            dist.send(data.input, data.rank + 1, group)
        go_on()

    return Call(run, data.input, lambda: data.of(data.rank - data.rank % 2))


def ring(data: Data) -> Call:
    """Each rank sends to the next one and receives from the one before, in one batch."""
    output = torch.empty_like(data.input)
    go_on = _next_kernel(data)
    before, after = (data.rank - 1) % data.ranks, (data.rank + 1) % data.ranks

    def run(group: Any) -> None:
        batch = [dist.P2POp(dist.isend, data.input, after, group), dist.P2POp(dist.irecv, output, before, group)]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        go_on()

    return Call(run, output, lambda: data.of(before))


_WHOLE = (all_reduce, reduce, broadcast, send, ring)
_IN_PARTS = (all_gather, reduce_scatter, gather, scatter, all_to_all, all_to_all_splits)
CALLS: dict[str, Callable[[Data], Call]] = {call.__name__: call for call in (*_WHOLE, *_IN_PARTS)}


def bus_factor(name: str, ranks: int) -> float:
    """nccl-tests' bus bandwidth over its algorithm bandwidth."""
    if name == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if CALLS[name] in _IN_PARTS else 1
