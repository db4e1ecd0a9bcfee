"""What else in a transformer would depend on the batch, the split or the compiler.

To torch.compile each is an operator, so that it can fuse away none of their roundings. Gradients are PyTorch's.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from yali_torch._invariant.devices import arithmetic_on, as_operands, check_alike, needs_gradient


class _WithValue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, usual: Tensor, invariant: Tensor) -> Tensor:
        return invariant.view_as(invariant)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _differentiable(invariant: Callable[..., Tensor], usual: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The first function's value, with the second one's gradient."""
    if not needs_gradient(*arguments):
        return invariant(*arguments)
    value = invariant(*(one.detach() if isinstance(one, Tensor) else one for one in arguments))
    joined: Tensor = _WithValue.apply(usual(*arguments), value)
    return joined


def _opaque(shape: Callable[..., Tensor]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Makes a function an operator for the compiler alone: dispatching one takes longer than these kernels."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        operator = torch.library.custom_op(f"yali::invariant_{function.__name__.strip('_')}", function, mutates_args=())
        operator.register_fake(shape)
        return lambda *arguments: (operator if torch.compiler.is_compiling() else function)(*arguments)

    return register


@_opaque(lambda x, eps: x.new_empty(x.shape))
def _normalise(x: Tensor, eps: float) -> Tensor:
    return arithmetic_on(x.device).normalise(x.contiguous().view(-1, x.shape[-1]), eps).view(x.shape)


@_opaque(lambda x: x.new_empty(x.shape))
def _silu(x: Tensor) -> Tensor:
    return arithmetic_on(x.device).silu(x)


@_opaque(lambda query, *_: query.new_empty(query.transpose(1, 2).shape))
def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    return arithmetic_on(query.device).attend(query, key, value, mask, scale)


@_opaque(lambda at, frequencies, scale, dtype: at.new_empty((2, *at.shape, 2 * frequencies.shape[0]), dtype=dtype))
def rotations(positions: Tensor, frequencies: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """The cosines and the sines of a rotary embedding."""
    angles = positions[..., None].float() * frequencies.float().repeat(2)
    return (torch.stack([angles.cos(), angles.sin()]) * scale).to(dtype).contiguous()


@_opaque(lambda x, factor: (x * factor).contiguous())
def _product(x: Tensor, factor: Tensor) -> Tensor:
    return (x * factor).contiguous()


def normalise(x: Tensor, eps: float) -> Tensor:
    """RMSNorm without its weight."""
    check_alike("an invariant norm", x)
    return _differentiable(_normalise, lambda x, eps: functional.rms_norm(x, x.shape[-1:], eps=eps), x, eps)


def silu(x: Tensor) -> Tensor:
    return _differentiable(_silu, functional.silu, x)


def _attend_as_usual(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    # PyTorch's fused kernels take a mask or grouped queries, but not both.
    key, value = (one.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for one in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """From [batch, head, token, width] to [batch, token, head, width]. A query that sees no key gets zeros."""
    query, key, value = as_operands("invariant attention", query, key, value)
    shape = (query.shape[0], 1, query.shape[2], key.shape[2])
    if mask.dtype != torch.bool or mask.device != query.device or mask.shape not in (shape, (1, *shape[1:])):
        raise ValueError(
            f"yali: invariant attention takes a boolean mask of shape {shape} on {query.device}, "
            f"and got {tuple(mask.shape)} of {mask.dtype} on {mask.device}"
        )
    return _differentiable(_attend, _attend_as_usual, query, key, value, mask, scale)


class Factor(Tensor):
    """A cosine or a sine under torch.compile, which would not round their products as eager code does."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function not in (torch.mul, Tensor.mul, Tensor.__mul__):
            return super().__torch_function__(function, types, arguments, keywords)
        with torch._C.DisableTorchFunctionSubclass():
            return _differentiable(_product, torch.mul, *arguments)
