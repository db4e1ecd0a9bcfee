"""Finds the arithmetic for a tensor, and prepares operands for it."""

import functools
import importlib
from typing import Protocol, cast

import torch
from torch import Tensor

TYPES = (torch.bfloat16, torch.float16, torch.float32)


class Arithmetic(Protocol):
    """What cpu.py and cuda.py both offer."""

    def multiply(self, x: Tensor, weight: Tensor, parts: int, bias: Tensor | None, out: Tensor) -> None:
        """Sums `parts` equal parts of each dot product, and finishes them. All are contiguous."""

    def finish(self, sums: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """Adds up the first dimension by Yali's tree, adds the bias, and rounds."""

    def normalise(self, rows: Tensor, eps: float) -> Tensor: ...
    def silu(self, x: Tensor) -> Tensor: ...
    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor: ...


@functools.cache
def arithmetic_on(device: torch.device) -> Arithmetic:
    return cast(Arithmetic, importlib.import_module(f"{__package__}.{device.type}"))  # PyTorch for CPUs has no Triton


def needs_gradient(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(one, Tensor) and one.requires_grad for one in arguments)


def autocast(tensor: Tensor) -> Tensor:
    """As PyTorch casts the operands of a product."""
    device = tensor.device.type
    is_cast = tensor.dtype in TYPES and device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if is_cast else tensor


def check_alike(call: str, *tensors: Tensor) -> None:
    kinds = [(tensor.dtype, tensor.device) for tensor in tensors]
    if any(kind != kinds[0] for kind in kinds) or kinds[0][0] not in TYPES or kinds[0][1].type not in ("cpu", "cuda"):
        found = ", ".join(f"{dtype} on {device}" for dtype, device in kinds)
        raise TypeError(f"yali: {call} takes one of bfloat16, float16 and float32 on one CPU or GPU, and got {found}")
