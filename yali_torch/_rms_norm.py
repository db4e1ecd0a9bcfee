"""The fused allreduce, residual add and RMSNorm."""

import torch
import torch.distributed as dist
from torch import Tensor

import yali_torch._extension  # noqa: F401 (it defines the operator)


def _shapes(x: Tensor, residual: Tensor, weight: Tensor, eps: float, group_name: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


torch.library.register_fake("yali::all_reduce_rms_norm", _shapes)


def all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, group: dist.ProcessGroup | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the RMSNorm over the last dimension of `all_reduce(x) + residual`, and that sum.

    No argument is changed. It is for inference, and has no gradient.
    """
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ValueError("yali: all_reduce_rms_norm needs a process group that this rank belongs to")
    normalised, new_residual = torch.ops.yali.all_reduce_rms_norm(x, residual, weight, eps, group.group_name)
    return normalised, new_residual
