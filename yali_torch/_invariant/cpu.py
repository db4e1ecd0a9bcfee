"""The invariant arithmetic on the CPU. Every sum is one of ops/invariant/dot_products.hpp's."""

import torch
from torch import Tensor

from yali_torch._extension import extension


def multiply(x: Tensor, weight: Tensor, parts: int, bias: Tensor | None, out: Tensor) -> None:
    left, right = (rows.view(-1, parts, x.shape[-1] // parts).transpose(0, 1) for rows in (x.float(), weight))
    sums = extension.dot_products(left, right)
    while len(sums) > 1:
        sums = sums[0::2] + sums[1::2]
    finish(sums, bias, out)


def finish(sums: Tensor, bias: Tensor | None, out: Tensor) -> None:
    out.copy_((sums if bias is None else sums + bias).view_as(out))


def normalise(rows: Tensor, eps: float) -> Tensor:
    wide = rows.float()
    squares = extension.dot_products(wide[:, None], wide[:, None])[:, 0]
    return (wide / (squares / rows.shape[1] + eps).sqrt()).to(rows.dtype)


def silu(x: Tensor) -> Tensor:
    """PyTorch's own takes another exp for a tensor's last few elements."""
    wide = x.float().contiguous()
    return (wide / (1 + (-wide).exp())).to(x.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """A hidden key adds an exact zero to each sum."""
    batch, heads, queries, width = query.shape
    key, value = key.flatten(0, 1), value.flatten(0, 1)
    scores = extension.dot_products(query.float().reshape(len(key), -1, width).contiguous(), key.contiguous())
    scores = (scores.view(batch, heads, queries, -1) * scale).masked_fill(~mask, -torch.inf)
    weights = (scores - scores.amax(-1, keepdim=True)).exp().masked_fill(~mask, 0)
    columns = torch.cat([value.mT, torch.ones_like(value.mT[:, :1])], dim=1).contiguous()  # the last sums the weights
    sums = extension.dot_products(weights.view(len(key), -1, key.shape[1]), columns).view(batch, heads, queries, -1)
    return (sums[..., :-1] / sums[..., -1:].clamp(min=1)).transpose(1, 2).to(query.dtype).contiguous()
