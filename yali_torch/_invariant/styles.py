"""The invariant linear for weights that are DTensors, and the styles that make them so."""

import functools

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

from yali_torch._invariant.devices import needs_gradient
from yali_torch._invariant.linear import check_split, invariant_linear


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _sharded(local: Tensor, mesh: DeviceMesh, width: int) -> DTensor:
    """Along the last dimension, which the ranks need not divide."""
    shape, strides = torch.Size((*local.shape[:-1], width)), [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * size)
    return DTensor.from_local(local, mesh, [Shard(local.dim() - 1)], shape=shape, stride=tuple(strides))


def forward(module: nn.Linear, layout: Placement | None, x: Tensor) -> Tensor:
    """Returns a DTensor if it is given one. `layout` is the one that the output will be given, if that is known."""
    weight, bias = module.weight, _local(module.bias)
    if not isinstance(weight, DTensor):
        return invariant_linear(x, weight, bias)
    mesh, is_distributed = weight.device_mesh, isinstance(x, DTensor)
    if weight.placements == (Shard(0),):
        if is_distributed or needs_gradient(x):
            whole = x.redistribute(mesh, [Replicate()]) if isinstance(x, DTensor) else DTensor.from_local(x, mesh)
            x = whole.to_local(grad_placements=[Partial()])
        out = invariant_linear(x, weight.to_local(), bias)
        if is_distributed:
            return _sharded(out, mesh, module.out_features)
        return _sharded(out, mesh, module.out_features).full_tensor() if layout == Replicate() else out
    if weight.placements != (Shard(1),):
        raise ValueError(f"yali: an invariant linear's weight is split by rows or columns, not as {weight.placements}")

    check_split(module.in_features, mesh.size())
    if not is_distributed and x.shape[-1] == module.in_features:
        x = DTensor.from_local(x, mesh)
    if isinstance(x, DTensor):
        x = x.redistribute(mesh, [Shard(x.dim() - 1)]).to_local()
    dim = layout.dim % x.dim() if isinstance(layout, Shard) else None
    if dim is not None and (dim == x.dim() - 1 or x.shape[dim] % mesh.size() != 0):
        dim = None  # the style will take its share of the whole
    out = invariant_linear(x, weight.to_local(), bias, mesh.get_group(), dim)
    return DTensor.from_local(out, mesh, [Replicate() if dim is None else Shard(dim)]) if is_distributed else out


def make_linear_invariant(module: nn.Module, layout: Placement | None) -> None:
    if isinstance(module, nn.Linear):  # an embedding adds only zeros to a row
        module.forward = functools.partial(forward, module, layout)  # type: ignore[method-assign]


def check_linear(module: nn.Module, ranks: int) -> None:
    if isinstance(module, nn.Linear):
        if type(module).forward is not nn.Linear.forward:
            raise ValueError(f"yali: {type(module).__name__} has a forward of its own, which cannot be made invariant")
        check_split(module.in_features, ranks)


class InvariantColwiseParallel(ColwiseParallel):
    """`ColwiseParallel` with the invariant linear."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        check_linear(module, 1)
        make_linear_invariant(module, self.output_layouts[0])
        return super()._apply(module, device_mesh)


class InvariantRowwiseParallel(RowwiseParallel):
    """`RowwiseParallel` with the invariant linear. Its output is replicated or sharded."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if self.output_layouts[0].is_partial():
            raise ValueError("yali: an invariant linear cannot leave its sum to others, so its output is not Partial")
        check_linear(module, device_mesh.size())
        make_linear_invariant(module, self.output_layouts[0])
        return super()._apply(module, device_mesh)
