"""Launches Triton's kernels. Left to itself, Triton takes longer to find the compiled one than a small product runs."""

import functools
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor


class Launch:
    """A kernel with its grid, its options and its last arguments, which are numbers. Calls give the others.

    After those numbers, the kernel is told whether it may start early, and must then wait for the one before it.
    """

    def __init__(
        self, kernel: Any, device: torch.device, grid: tuple[int, int], *numbers: float, **options: object
    ) -> None:
        early = torch.cuda.get_device_properties(device).major >= 9
        self._compile = functools.partial(kernel.warmup, grid=grid, enable_fp_fusion=False, launch_pdl=early, **options)
        self._gpu, self._grid, self._numbers = device.index, (*grid, 1), (*numbers, early)
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, *operands: Tensor | TensorDescriptor | None) -> None:
        if torch.cuda.current_device() != self._gpu:
            with torch.cuda.device(self._gpu):
                return self(*operands)
        addresses: list[object] = []
        kinds: list[object] = []  # what Triton compiles another kernel for
        for operand in operands:
            if isinstance(operand, Tensor):
                addresses.append(address := operand.data_ptr())
                kinds.append((operand.dtype, address % 16 == 0))
            else:
                addresses.append(operand)
                kinds.append(operand and operand.base.dtype)
        if (run := self._compiled.get(key := tuple(kinds))) is None:
            run = self._compiled[key] = self._compile(*operands, *self._numbers)[self._grid]
        run(*addresses, *self._numbers)
        return None
