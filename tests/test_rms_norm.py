"""The fused allreduce, residual add and RMSNorm."""

import pytest
import reference
import torch
import torch.distributed as dist
from ranks import meet, new_group, settle, uses_ipc
from reference import assert_same_bits

import yali_torch
from yali_torch import all_reduce_rms_norm

EPS = 1e-5
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


class Case:
    """The sum and the residual are exact by the library's promise. The norm is computed in float64."""

    def __init__(self, rows, width, dtype, device):
        generator = torch.Generator().manual_seed(width)
        scales = torch.logspace(-3, 1, rows)[:, None]
        *xs, residual = (torch.randn(dist.get_world_size() + 1, rows, width, generator=generator) * scales).to(dtype)
        weight = torch.randn(width, generator=generator).to(dtype)
        self.arguments = [tensor.to(device) for tensor in (xs[dist.get_rank()], residual, weight)]
        self.total = reference.reduce(xs) + residual
        wide = self.total.double()
        self.normalised = wide / (wide.square().mean(-1, keepdim=True) + EPS).sqrt() * weight.double()

    def check(self, results):
        normalised, total = results
        assert_same_bits(total, self.total)
        info = torch.finfo(normalised.dtype)
        torch.testing.assert_close(
            normalised.cpu().double(), self.normalised, rtol=info.eps / 2 + 1e-6, atol=info.tiny * info.eps
        )
        assert normalised.dtype == total.dtype


def _any_batch(rank, size, device):
    most = 150 if device == "cuda" else 5
    for width, dtype in zip([4096, 768, 8192, 7168, 100], DTYPES * 2, strict=False):
        case = Case(most, width, dtype, device)
        x, residual, weight = case.arguments
        kept = [tensor.clone() for tensor in case.arguments]
        whole = all_reduce_rms_norm(x, residual, weight, EPS)
        case.check(whole)
        for rows in (0, 1, 2, 3, 7, 16, 33, 64, most, most, most):
            batch = all_reduce_rms_norm(x[most - min(rows, most) :], residual[most - min(rows, most) :], weight, EPS)
            for ours, all_rows in zip(batch, whole, strict=True):
                assert_same_bits(ours, all_rows[most - min(rows, most) :], f"{rows} x {width} x {dtype}")
        assert all(torch.equal(*pair) for pair in zip(kept, case.arguments, strict=True))


@pytest.mark.parametrize("size", [1, 2, 3, 8])
def test_a_row_is_right_and_has_the_same_bits_in_any_batch(ranks, device, size):
    ranks.run(size, _any_batch, device)


def _layouts(rank, size, device):
    case = Case(6, 1024, torch.bfloat16, device)
    x, residual, weight = case.arguments
    plain = all_reduce_rms_norm(x, residual, weight, EPS)

    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + rank)[rank:].view_as(tensor).copy_(tensor)

    for arguments in (map(shifted, case.arguments), (x.T.contiguous().T, residual.T.contiguous().T, weight)):
        for ours, expected in zip(all_reduce_rms_norm(*arguments, EPS), plain, strict=True):
            assert_same_bits(ours, expected)
    cubes = all_reduce_rms_norm(x.view(2, 3, -1), residual.view(2, 3, -1), weight, EPS)
    assert_same_bits(cubes[0], plain[0].view(2, 3, -1))
    case.check(all_reduce_rms_norm(x, residual, weight.float(), EPS))
    if device == "cpu":
        exact = Case(6, 1024, torch.float64, device)
        exact.check(all_reduce_rms_norm(*exact.arguments, EPS, dist.new_group(backend="gloo")))


def test_any_strides_alignment_weight_type_or_backend(ranks, device):
    ranks.run(2, _layouts, device)


def _compiled(rank, size, device):
    group, case = new_group(), Case(4, 2048, torch.float32, device)
    for given in (None, group):

        def layer(x, residual, weight, given=given):
            return all_reduce_rms_norm(x * 1, residual, weight, EPS, given)

        backend = "inductor" if device == "cuda" else "aot_eager"
        case.check(torch.compile(layer, fullgraph=True, backend=backend)(*case.arguments))
    torch.library.opcheck(torch.ops.yali.all_reduce_rms_norm.default, (*case.arguments, EPS, group.group_name))
    torch.compiler.reset()


def test_it_is_an_operator_that_compiles(ranks, device):
    ranks.run(2, _compiled, device)


def _replayed(rank, size, device):
    cases = [Case(rows, 4096, torch.bfloat16, device) for rows in (1, 5, 40, 301)]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [all_reduce_rms_norm(*case.arguments, EPS) for case in cases]
    graph.replay()
    first = [[tensor.clone() for tensor in pair] for pair in results]
    for _ in range(500):
        torch._foreach_zero_([tensor for pair in results for tensor in pair])
        graph.replay()
        assert all(torch.equal(a, b) for pair in zip(first, results, strict=True) for a, b in zip(*pair, strict=True))
    for case, pair in zip(cases, results, strict=True):
        case.check(pair)
    assert (yali_torch.info()["cuda"]["calls"]["direct"] > 0) == uses_ipc()


@pytest.mark.gpu
def test_replays_keep_their_bits_when_the_buffers_become_mapped(ranks):
    ranks.run(4, _replayed, "cuda")


def _refused(rank, size, device):
    x, residual, weight = Case(2, 512, torch.float32, device).arguments
    for error, message, arguments in [
        (ValueError, "residual of shape", (x, residual[:1], weight, EPS)),
        (ValueError, "as long as the last dimension", (x, residual, weight[1:], EPS)),
        (TypeError, "residual of Half", (x, residual.half(), weight, EPS)),
        (TypeError, "takes floats", (x.int(), residual.int(), weight, EPS)),
        (ValueError, "eps of at least 0", (x, residual, weight, float("nan"))),
        (ValueError, "this rank belongs to", (x, residual, weight, EPS, dist.GroupMember.NON_GROUP_MEMBER)),
    ]:
        with pytest.raises(error, match=message):
            all_reduce_rms_norm(*arguments)
    with pytest.raises(RuntimeError, match=r"derivative .* is not implemented"):
        all_reduce_rms_norm(x, residual, weight.requires_grad_(), EPS)[0].sum().backward()


def test_bad_arguments_are_refused_and_there_is_no_gradient(ranks, device):
    ranks.run(2, _refused, device)


def _other_width(rank, size, device):
    x = torch.ones(4096, device=device).view(-1, 1024 << rank)
    meet("ready")
    with pytest.raises(dist.DistBackendError, match="with other counts"):
        results = all_reduce_rms_norm(x, x, x[0], EPS)
        assert all(tensor.isnan().all() for tensor in results)
        settle(device)


@pytest.mark.gpu
def test_ranks_that_disagree_on_the_width_get_nans_and_an_error(ranks, released):
    ranks.run(2, _other_width, "cuda")
