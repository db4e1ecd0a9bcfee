import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from reference import (
    OPERATORS,
    SIZES,
    assert_same_bits,
    assert_same_result,
    operator,
    random_bits,
    random_values,
    reduce,
)

PERIOD = 4099  # a prime, so that the pattern lines up with no slice or chunk


def tiled(pattern, count):
    words = pattern.view(torch.uint8).repeat(count // len(pattern) + 1)
    return words.view(pattern.dtype)[:count]


def _every_type_and_operator(rank, size, device):
    for dtype, names in OPERATORS.items():
        inputs = [random_values(PERIOD, dtype, seed) for seed in range(size)]
        for name in names:
            expected = reduce(inputs, name)
            for nbytes in SIZES[device]:
                count = nbytes // dtype.itemsize + 1
                tensor = tiled(inputs[rank].to(device), count)
                dist.all_reduce(tensor, operator(name, rank))
                head = tensor[:PERIOD]
                assert_same_result(head, expected[:count], f"{name} of {count} x {dtype}")
                # The rest repeats the head bit for bit, whatever lane, chunk or rank computed it.
                rest, again = (t.nan_to_num() if t.is_floating_point() or t.is_complex() else t for t in (tensor, head))
                assert torch.equal(rest.view(torch.uint8), tiled(again, count).view(torch.uint8)), (name, count, dtype)


@pytest.mark.parametrize("size", range(1, 9))
def test_every_type_and_operator_gives_the_promised_bits(ranks, device, size):
    ranks.run(size, _every_type_and_operator, device)


def _lengths(rank, size, device):
    around_powers = [2**power + step for power in range(3, 22) for step in (-1, 0, 1)]
    for count in [*range(7), 17, *around_powers, 10_556_587]:
        position = torch.arange(count, dtype=torch.int32, device=device)
        tensor = position * (rank + 1)
        dist.all_reduce(tensor)
        assert torch.equal(tensor, position * (size * (size + 1) // 2)), count


@pytest.mark.parametrize("size", [2, 3, 5, 8])
def test_every_length_puts_each_element_in_its_place(ranks, device, size):
    ranks.run(size, _lengths, device)


def _huge(rank, size, device):
    count = 2**31 + 5
    pattern = torch.arange(PERIOD, device=device).remainder(80).to(torch.uint8)
    tensor = tiled(pattern * (rank + 1), count)
    dist.all_reduce(tensor)
    piece = PERIOD * 2**14
    expected = tiled(pattern * 3, piece)
    assert all(torch.equal(part, expected[: len(part)]) for part in tensor.split(piece))


def test_more_than_two_to_the_31_elements(ranks, device):
    ranks.run(2, _huge, device, timeout=120)


def _rounding(rank, size, device):
    for big in range(size):
        tensor = torch.full((3,), 256 if rank == big else 1, dtype=torch.bfloat16, device=device)
        dist.all_reduce(tensor)
        assert tensor.tolist() == [260] * 3
    tensor = torch.full((3,), 60_000, dtype=torch.float16, device=device)
    dist.all_reduce(tensor, dist.ReduceOp.AVG)
    assert tensor.tolist() == [60_000] * 3


def test_narrow_floats_are_rounded_once(ranks, device):
    ranks.run(4, _rounding, device)


def _alignment(rank, size, device):
    for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.float64):
        for nbytes in SIZES[device]:
            count = nbytes // dtype.itemsize + 3
            buffers = [random_values(count + 8, dtype, seed) for seed in range(size)]
            windows = [slice(peer, peer + count) for peer in range(size)]
            expected = buffers[rank].clone()
            expected[windows[rank]] = reduce([buffer[window] for buffer, window in zip(buffers, windows, strict=True)])
            buffer = buffers[rank].to(device)
            dist.all_reduce(buffer[windows[rank]])
            assert_same_result(buffer, expected, f"{count} x {dtype}")


@pytest.mark.parametrize("size", [2, 3])
def test_ranks_with_different_alignments_leave_their_neighbours_alone(ranks, device, size):
    ranks.run(size, _alignment, device)


def _strides(rank, size, device, async_op):
    shape = (2, 3, 40, 50)
    views = [
        lambda base: base[:12_000].view(shape),
        lambda base: base[:12_000].view(2, 40, 50, 3).permute(0, 3, 1, 2),
        lambda base: base.view(*shape, 3)[..., 1],
    ]
    bases = [random_values(36_000, torch.float32, seed) for seed in range(size)]
    expected = bases[rank].clone()
    views[rank](expected).copy_(reduce([view(base) for view, base in zip(views, bases, strict=True)]))
    base = bases[rank].to(device)
    work = dist.all_reduce(views[rank](base), async_op=async_op)
    if async_op:
        work.wait()
    assert_same_result(base, expected)


@pytest.mark.parametrize("async_op", [False, True])
def test_ranks_with_different_strides_agree_on_the_elements(ranks, device, async_op):
    ranks.run(3, _strides, device, async_op)


def _special_tensors(rank, size, device):
    scalar = torch.tensor(rank + 1.0, device=device)
    parameter = torch.nn.Parameter(torch.ones(4, 3, device=device).t())
    with torch.inference_mode():
        inference = torch.ones(4, 3, device=device).t()
    for tensor in (scalar, torch.empty(1, 0, 2, device=device), parameter, inference):
        dist.all_reduce(tensor, async_op=True).wait()
    assert scalar.item() == 3
    assert parameter.eq(2).all() and parameter.grad_fn is None
    assert inference.eq(2).all()


def test_scalars_empty_tensors_parameters_and_inference_tensors(ranks, device):
    ranks.run(2, _special_tensors, device)


def _tensor_factor(rank, size, device):
    for dtype in (torch.bfloat16, torch.float32):
        tensor = torch.full((5,), 8, dtype=dtype, device=device)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(torch.tensor([0.25 + rank], dtype=dtype, device=device)))
        assert tensor.tolist() == [12] * 5


def test_premul_sum_takes_its_factor_from_a_tensor(ranks, device):
    ranks.run(2, _tensor_factor, device)


def _flush_mode(rank, size, device):
    tensor = torch.full((1000,), 3, dtype=torch.int32).view(torch.float32)
    if not torch.set_flush_denormal(True):
        return
    try:
        dist.all_reduce(tensor)
        assert (tensor * 1).view(torch.int32).eq(0).all(), "the thread's own mode was not restored"
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(tensor.view(torch.int32), torch.full((1000,), 6, dtype=torch.int32))


def test_subnormals_survive_a_thread_that_flushes_them(ranks):
    ranks.run(2, _flush_mode)


def _many_ranks(rank, size, device):
    inputs = [random_values(PERIOD, torch.float32, seed) for seed in range(size)]
    expected = reduce(inputs, "AVG")
    for count in (4, 100, 700_001):
        tensor = tiled(inputs[rank], count)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        assert_same_result(tensor, tiled(expected, count))
    everyone = torch.empty(size)
    dist.all_gather_into_tensor(everyone, torch.tensor([float(rank)]))
    assert everyone.tolist() == list(range(size))


def test_up_to_64_cpu_ranks():
    with Ranks() as many:
        for size in (64, 37):
            many.run(size, _many_ranks, timeout=120)


def _float8(rank, size, device):
    """Ranks 0 and 1 have every pair of values."""
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        position, largest = torch.arange(2**16 + 3), torch.finfo(dtype).max
        codes = [position, position >> 8, *(random_bits(len(position), torch.uint8, seed) for seed in range(2, size))]
        inputs = [code.to(torch.uint8).view(dtype) for code in codes]
        for name in OPERATORS[torch.float32]:
            wide = reduce([tensor.float() for tensor in inputs], name)
            expected = torch.where(wide.isinf() & (dtype == torch.float8_e5m2), wide, wide.clamp(-largest, largest))
            for count, times in ((41, 1), (len(position), 1), (len(position), 20)):
                dist.all_reduce(tensor := tiled(inputs[rank][-count:], count * times).to(device), operator(name, rank))
                assert_same_result(tensor[-count:].float(), expected[-count:].to(dtype).float(), f"{name} of {dtype}")


@pytest.mark.parametrize("size", [2, 3, 8])
def test_float8_is_reduced_in_float32_rounded_once_and_saturates(ranks, device, size):
    ranks.run(size, _float8, device)
