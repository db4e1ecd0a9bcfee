"""The same bits at any tensor-parallel size and batch size. docs/invariance.md says what is promised."""

from yali_torch._invariant.linear import invariant_linear
from yali_torch._invariant.model import make_invariant
from yali_torch._invariant.styles import InvariantColwiseParallel, InvariantRowwiseParallel

__all__ = ["InvariantColwiseParallel", "InvariantRowwiseParallel", "invariant_linear", "make_invariant"]
