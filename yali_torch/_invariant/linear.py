"""The invariant linear: eight parts of the inner dimension, and Yali's tree over them, on one rank or on several."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from yali_torch._backend import backend_of
from yali_torch._invariant.devices import arithmetic_on, as_operands, needs_gradient

PARTS = 8
# From here on, gathering rounded values saves more than a second call costs.
LEAST_BYTES_TO_SCATTER = 4 << 20

_in_order: WeakKeyDictionary[dist.ProcessGroup, torch.device] = WeakKeyDictionary()


def check_split(inner: int, ranks: int) -> None:
    if PARTS % ranks != 0:
        raise ValueError(f"yali: an invariant linear shares {PARTS} parts among 1, 2, 4 or 8 ranks, not {ranks}")
    if inner % PARTS != 0 or inner == 0:
        raise ValueError(f"yali: an invariant linear sums {PARTS} equal parts, and {inner} input features make none")


def _check_order(group: dist.ProcessGroup, device: torch.device) -> None:
    if _in_order.get(group) == device:
        return
    backend = backend_of(group, device)
    if backend is None:
        raise ValueError(f'yali: a row-parallel invariant linear needs the backend "yali" for {device.type} tensors')
    if not backend._is_one_island_on(device):
        raise ValueError("yali: a row-parallel invariant linear needs ranks that share memory, and these span islands")
    _in_order[group] = device


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, ranks: int, group_name: str, scatters: bool) -> Tensor:
    """To be scattered, the first dimension of `x` is the ranks. As in PyTorch's own, the result is no view: changing
    one in place would lose FSDP2's hook on it."""
    arithmetic, x, weight = arithmetic_on(x.device), x.contiguous(), weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    out = _shape(x, weight, bias, ranks, group_name, scatters)
    if out.numel() == 0:
        return out
    if ranks == 1:
        arithmetic.multiply(x, weight, PARTS, bias, out)
        return out

    group = _resolve_process_group(group_name)  # type: ignore[arg-type, unused-ignore]
    _check_order(group, x.device)
    if not scatters and out.numel() * 4 < LEAST_BYTES_TO_SCATTER:
        sums = torch.empty_like(out, dtype=torch.float32)
        arithmetic.multiply(x, weight, PARTS // ranks, None, sums)
        dist.all_reduce(sums, group=group)
        arithmetic.finish(sums, bias, out)
        return out
    rows, columns = math.prod(x.shape[:-1]), weight.shape[0]
    share = -(-rows // ranks)  # rows beyond the last are never returned
    sums, own = x.new_empty((share * ranks, columns), dtype=torch.float32), group.rank() * share
    arithmetic.multiply(x, weight, PARTS // ranks, None, sums[:rows])
    own_sums = sums[own : own + share]
    dist.reduce_scatter_tensor(own_sums, sums, group=group)
    if scatters:
        arithmetic.finish(own_sums, bias, out)
        return out
    shape, own_out = out.shape, out.resize_(sums.shape)[own : own + share]
    arithmetic.finish(own_sums, bias, own_out)
    dist.all_gather_into_tensor(out, own_out, group)
    return out.resize_(shape)


def _shape(x: Tensor, weight: Tensor, bias: Tensor | None, ranks: int, group_name: str, scatters: bool) -> Tensor:
    return x.new_empty((*x.shape[1 if scatters else 0 : -1], weight.shape[0]))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, ctx.ranks, ctx.group_name, ctx.scatters = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    if ctx.scatters:
        functional = torch.ops._c10d_functional
        own = grad[None].contiguous()
        grad = functional.wait_tensor(functional.all_gather_into_tensor(own, ctx.ranks, ctx.group_name))
    rows = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
    of_x, of_weight = (
        None if weight is None else grad @ weight,
        None if x is None else rows.T @ x.reshape(-1, x.shape[-1]),
    )
    return of_x, of_weight, rows.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


_operator = torch.library.custom_op("yali::invariant_linear", _linear, mutates_args=())
_operator.register_fake(_shape)
_operator.register_autograd(_gradients, setup_context=_remember)


def invariant_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    scatter_dim: int | None = None,
) -> Tensor:
    """`torch.nn.functional.linear`, in which an output's bits depend only on its rows of `x` and `weight`.

    Without a group it is local, or column-parallel. With one it is row-parallel: each rank gives its share of the input
    features and the whole bias, and gets the whole result, or its share along `scatter_dim`.
    """
    if bias is None:
        x, weight = as_operands("an invariant linear", x, weight)
    else:
        x, weight, bias = as_operands("an invariant linear", x, weight, bias)
    inner, shape = x.shape[-1] if x.dim() > 0 else -1, weight.shape
    if len(shape) != 2 or shape[1] != inner or (bias is not None and bias.shape != shape[:1]):
        shapes = [None if one is None else tuple(one.shape) for one in (x, weight, bias)]
        raise ValueError(f"yali: an invariant linear's input, weight and bias do not fit together: {shapes}")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise ValueError("yali: an invariant linear needs a process group that this rank belongs to")
    ranks, name = (1, "") if group is None else (group.size(), group.group_name)
    check_split(inner * ranks, ranks)
    if scatter_dim is not None:
        if (
            not -x.dim() <= scatter_dim < x.dim()
            or scatter_dim % x.dim() == x.dim() - 1
            or x.shape[scatter_dim] % ranks
        ):
            raise ValueError(
                f"yali: an invariant linear scatters a leading dimension that its {ranks} ranks divide, "
                f"which dimension {scatter_dim} of {tuple(x.shape)} is not"
            )
        if ranks > 1:
            scatter_dim %= x.dim()
            x = x.unflatten(scatter_dim, (ranks, x.shape[scatter_dim] // ranks)).movedim(scatter_dim, 0)
    # Dispatching the operator takes longer than a small product.
    run = _operator if torch.compiler.is_compiling() or needs_gradient(x, weight, bias) else _linear
    out: Tensor = run(x, weight, bias, ranks, name, scatter_dim is not None and ranks > 1)
    return out
