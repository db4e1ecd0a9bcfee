"""Allreduce, residual add and RMSNorm: fused, and as separate steps."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

import yali_torch

EPSILON = 1e-5

Results = tuple[Tensor, Tensor]  # normalised, and the new residual
Operator = Callable[[Tensor, Tensor, Tensor], Results]  # takes x, the residual and the weight


def add_and_normalise(x: Tensor, residual: Tensor, weight: Tensor) -> Results:
    total = x + residual
    return functional.rms_norm(total, weight.shape, weight, EPSILON), total


def compiled(tokens: int, width: int, dtype: torch.dtype, device: torch.device) -> Operator:
    """One kernel for any number of tokens, tuned for the given one. Each static shape would take a second more."""
    torch.compiler.reset()  # else the shapes that came before count towards the limit on recompiling
    operator: Operator = torch.compile(add_and_normalise, dynamic=False, fullgraph=True)
    x, residual = (torch.zeros(max(tokens, 2), width, dtype=dtype, device=device) for _ in range(2))
    torch._dynamo.maybe_mark_dynamic(x, 0)
    torch._dynamo.maybe_mark_dynamic(residual, 0)
    # Without this setting, a single token is compiled apart.
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        operator(x, residual, torch.ones(width, dtype=dtype, device=device))
    return operator


def fused(group: Any) -> Operator:
    return lambda x, residual, weight: yali_torch.all_reduce_rms_norm(x, residual, weight, EPSILON, group)


def separate(group: Any, finish: Operator) -> Operator:
    def operator(x: Tensor, residual: Tensor, weight: Tensor) -> Results:
        dist.all_reduce(x, group=group)  # in place, which spares a copy
        return finish(x, residual, weight)

    return operator
