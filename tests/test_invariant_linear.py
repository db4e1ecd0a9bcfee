"""The invariant linear, alone and as parallel styles."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
from programs import python
from ranks import on_islands
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional

import yali_torch

TYPES = [torch.bfloat16, torch.float16, torch.float32]
PATIENCE = 120  # a peer may be compiling a kernel


def operands(rows, inner, columns, dtype, device):
    generator = torch.Generator().manual_seed(inner)
    shapes = [(rows, inner), (columns, inner), (columns,)]
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


def same_bits(one, other):
    return one.shape == other.shape and torch.equal(*(each.contiguous().view(torch.uint8) for each in (one, other)))


@pytest.mark.parametrize("dtype", TYPES)
def test_the_cpu_sums_eight_parts_by_the_tree(dtype):
    x, weight, bias = operands(5, 8 * 13, 21, dtype, "cpu")
    terms = (x.double().numpy()[:, None] * weight.double().numpy()).reshape(5, 21, 8, 13)
    p = np.moveaxis(terms.cumsum(-1)[..., -1].astype(np.float32), -1, 0)
    expected = (((p[0] + p[1]) + (p[2] + p[3])) + ((p[4] + p[5]) + (p[6] + p[7]))) + bias.float().numpy()
    assert same_bits(yali_torch.invariant_linear(x, weight, bias), torch.from_numpy(expected).to(dtype))


def _alone(rank, size, device, dtype, shape):
    x, weight, bias = operands(*shape, dtype, device)
    whole = yali_torch.invariant_linear(x, weight, bias)
    exact = functional.linear(x.double(), weight.double(), bias.double())
    for rows in (slice(7, 8), slice(1, 50), slice(3, 203), slice(None)):
        part = yali_torch.invariant_linear(x[rows], weight, bias)
        assert same_bits(part, whole[rows]), rows
        errors = [float((one - exact[rows]).norm()) for one in (part, functional.linear(x[rows], weight, bias))]
        assert errors[0] <= 1.01 * errors[1], (rows, errors)  # in 16 bits, nearly all of both is the last rounding
    assert same_bits(yali_torch.invariant_linear(x[:9], weight[3:19], bias[3:19]), whole[:9, 3:19])
    shifted = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    assert same_bits(yali_torch.invariant_linear(shifted[:9], weight.T.contiguous().T, bias), whole[:9])
    assert yali_torch.invariant_linear(x[:0], weight, bias).shape == (0, shape[2])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("inner", [8 * 77, 4096, 14336])
def test_a_row_has_the_same_bits_among_any_others_and_is_as_accurate_as_usual(ranks, device, dtype, inner):
    ranks.run(1, _alone, device, dtype, (2100, inner, 14032) if device == "cuda" else (60, inner, 40))


def _row_parallel(rank, size, device, dtype, shape):
    x, weight, bias = operands(*shape, dtype, device)
    whole, group = yali_torch.invariant_linear(x, weight, bias), dist.group.WORLD
    x, weight = x.chunk(size, 1)[rank], weight.chunk(size, 1)[rank].contiguous()
    for rows in (1, 200, len(x)):  # the last is scattered and gathered, and the ranks do not divide it
        assert same_bits(yali_torch.invariant_linear(x[:rows], weight, bias, group), whole[:rows]), rows
    share = yali_torch.invariant_linear(x[:16].view(2, 8, -1), weight, bias, group, scatter_dim=1)
    assert same_bits(share, whole[:16].view(2, 8, -1).chunk(size, 1)[rank])
    assert same_bits(yali_torch.invariant_linear(x[:0], weight, bias, group), whole[:0])
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            replayed = [yali_torch.invariant_linear(x[:rows], weight, bias, group) for rows in (1, len(x))]
        for _ in range(2):
            replayed[1].zero_()
            graph.replay()
            assert same_bits(replayed[0], whole[:1]) and same_bits(replayed[1], whole)


@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.parametrize("dtype", TYPES)
def test_any_number_of_ranks_gives_the_bits_of_one(ranks, device, size, dtype):
    shape = (2101, 14336, 4200) if device == "cuda" else (1025, 24, 1024)
    ranks.run(size, _row_parallel, device, dtype, shape, timeout=PATIENCE)


def _styles(rank, size, device):
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import parallelize_module

    torch.manual_seed(0)
    usual = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 24)).to(device)
    x = torch.randn(3, 4, 32, device=device, requires_grad=True)
    grad = torch.randn(3, 4, 24, device=device)
    usual(x).backward(grad)
    linear = yali_torch.invariant_linear
    expected = linear(linear(x, *usual[0].parameters()).relu(), *usual[2].parameters())
    assert not expected._is_view()
    mesh = init_device_mesh(device, (size,))
    for layout, is_compiled in ((None, False), (Shard(1), False), (Shard(1), True), (Shard(2), False)):
        plan = {
            "0": yali_torch.InvariantColwiseParallel(),
            "2": yali_torch.InvariantRowwiseParallel(output_layouts=layout),
        }
        model = parallelize_module(copy.deepcopy(usual), mesh, plan)
        model.zero_grad()
        own, share = (
            x.detach().requires_grad_(),
            lambda whole, by=layout: whole.chunk(size, by.dim)[rank] if by else whole,
        )
        out = (torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model)(own)
        assert same_bits(out + 0, share(expected))
        out.backward(share(grad))
        torch.testing.assert_close(own.grad, x.grad)
        for split, whole in zip(model.parameters(), usual.parameters(), strict=True):
            torch.testing.assert_close(split.grad.full_tensor(), whole.grad)
    with torch.autocast(device, torch.bfloat16):
        assert same_bits(linear(x, usual[0].weight), linear(x.bfloat16(), usual[0].weight.bfloat16()))


def test_the_styles_keep_the_bits_and_the_gradients(ranks, device):
    ranks.run(2, _styles, device, timeout=PATIENCE)


@pytest.mark.parametrize(
    ("arguments", "error", "match"),
    [
        ((torch.ones(2, 12), torch.ones(3, 12)), ValueError, "12 input features"),
        ((torch.ones(2, 8), torch.ones(3, 16)), ValueError, r"\(2, 8\), \(3, 16\)"),
        ((torch.ones(2, 8), torch.ones(3, 8), torch.ones(1)), ValueError, "do not fit"),
        ((torch.ones(2, 8).double(), torch.ones(3, 8).double()), TypeError, "float64"),
        ((torch.ones(2, 8).half(), torch.ones(3, 8)), TypeError, "float16 on cpu, torch.float32"),
        ((torch.ones(2, 8), torch.ones(3, 8), None, None, -1), ValueError, "leading dimension"),
    ],
)
def test_what_cannot_keep_the_promise_is_refused(arguments, error, match):
    with pytest.raises(error, match=match):
        yali_torch.invariant_linear(*arguments)


def _refused(rank, size, device, backend, match):
    ones = torch.ones(8, 8)
    with pytest.raises(ValueError, match=match):
        yali_torch.invariant_linear(ones, ones, group=dist.new_group(backend=backend))
    dist.barrier()


@pytest.mark.parametrize(
    ("labels", "backend", "match"),
    [("aaa", "yali", "1, 2, 4 or 8 ranks, not 3"), ("aa", "gloo", 'backend "yali"'), ("ab", "yali", "span islands")],
)
def test_so_is_such_a_group(ranks, labels, backend, match):
    ranks.run(len(labels), _refused, "cpu", backend, match, environment=on_islands(labels))


def test_a_program_that_does_not_ask_loads_none_of_it():
    check = "import sys, yali_torch; print([name for name in sys.modules if 'invariant' in name or 'triton.' in name])"
    assert python("-c", check).stdout.strip() == "[]"
