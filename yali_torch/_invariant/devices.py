"""Finds the arithmetic for a tensor, and prepares operands for it."""

import functools
import importlib
from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

TYPES = (torch.bfloat16, torch.float16, torch.float32)


class Arithmetic(Protocol):
    """What cpu.py and cuda.py both offer."""

    def multiply(self, x: Tensor, weight: Tensor, parts: int, bias: Tensor | None, out: Tensor) -> None:
        """Sums `parts` equal parts of each dot product, and finishes them. All are contiguous."""

    def finish(self, sums: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """Adds the bias to float32 sums, and rounds."""

    def normalise(self, rows: Tensor, eps: float) -> Tensor: ...
    def silu(self, x: Tensor) -> Tensor: ...
    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor: ...


@functools.cache
def arithmetic_on(device: torch.device) -> Arithmetic:
    return cast(Arithmetic, importlib.import_module(f"{__package__}.{device.type}"))  # PyTorch for CPUs has no Triton


def needs_gradient(*arguments: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(one, Tensor) and one.requires_grad for one in arguments)


def as_operands(call: str, *tensors: Tensor) -> Sequence[Tensor]:
    """Checks that they are alike, once autocast has treated them as it does the operands of a product."""
    kind = "cuda" if tensors[0].is_cuda else "cpu"
    if torch.is_autocast_enabled(kind):
        tensors = tuple(one.to(torch.get_autocast_dtype(kind)) if one.dtype in TYPES else one for one in tensors)
    check_alike(call, *tensors)
    return tensors


def check_alike(call: str, first: Tensor, *others: Tensor) -> None:
    dtype, device = first.dtype, first.device
    are_fit = dtype in TYPES and (first.is_cuda or first.is_cpu)
    for other in others:
        are_fit = are_fit and other.dtype == dtype and other.device == device
    if not are_fit:
        found = ", ".join(f"{one.dtype} on {one.device}" for one in (first, *others))
        raise TypeError(f"yali: {call} takes one of bfloat16, float16 and float32 on one CPU or GPU, and got {found}")
