"""Inputs for the tests, and the results that Yali promises, computed with PyTorch's and NumPy's operators."""

import numpy as np
import torch
import torch.distributed as dist

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
INTEGERS = [getattr(torch, f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("", "u")]
OPERATORS = {
    **{dtype: ["SUM", "AVG", "PREMUL_SUM", "PRODUCT", "MIN", "MAX"] for dtype in FLOATS},
    **{dtype: ["SUM", "AVG", "PREMUL_SUM"] for dtype in COMPLEX},
    **{dtype: ["SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"] for dtype in INTEGERS},
    torch.bool: ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"],
}

# In bytes, one for each algorithm at every group size: Flash and Stream, in one hop and in two.
SIZES = {"cpu": [48, 900, 1_700_000], "cuda": [2_000, 160_000, 1_000_000, 9_000_000]}


def factor_of(rank):
    return 0.3 + rank


def operator(name, rank):
    return dist._make_nccl_premul_sum(factor_of(rank)) if name == "PREMUL_SUM" else getattr(dist.ReduceOp, name)


def random_bits(count, dtype, seed):
    """Every bit pattern of the type, NaNs and subnormals among them."""
    data = torch.from_numpy(np.random.default_rng(seed).integers(0, 256, count * dtype.itemsize + 1, np.uint8))
    return data[:-1] < 160 if dtype == torch.bool else data[:-1].view(dtype)


def random_values(count, dtype, seed):
    """Floats mix values whose sum depends on the order with zeros, infinities, subnormals and NaNs."""
    if dtype.is_complex:
        return random_values(2 * count, dtype.to_real(), seed).view(dtype)
    values = random_bits(count, dtype, seed)
    if dtype.is_floating_point:
        generator = torch.Generator().manual_seed(seed)
        noise = torch.randn(count, generator=generator, dtype=torch.float64)
        values[::2] = noise[::2].to(dtype)
        values[1::8] = (noise[1::8] * torch.finfo(dtype).tiny / 4).to(dtype)
        special = torch.tensor([0.0, -0.0, 0.0, -0.0, 0.0, -0.0, torch.inf, -torch.inf, torch.nan], dtype=dtype)
        values[3::8] = special[torch.randint(len(special), values[3::8].shape, generator=generator)]
    return values


def tree(values, combine):
    while len(values) > 1:
        values = [combine(*values[i : i + 2]) if i + 1 < len(values) else values[i] for i in range(0, len(values), 2)]
    return values[0]


def _reduce_floats(inputs, name):
    dtype = inputs[0].dtype
    wide = [tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in inputs]
    if name == "PREMUL_SUM":
        wide = [tensor * factor_of(rank) for rank, tensor in enumerate(wide)]
    # PyTorch leaves open which zero is the smaller.
    combine = {
        "PRODUCT": torch.mul,
        "MIN": lambda a, b: torch.where(a == b, torch.where(a.signbit(), a, b), torch.minimum(a, b)),
        "MAX": lambda a, b: torch.where(a == b, torch.where(a.signbit(), b, a), torch.maximum(a, b)),
    }.get(name, torch.add)
    result = tree(wide, combine)
    if name == "AVG":
        result = result / torch.full_like(result, len(inputs))  # by a scalar, it may multiply by the reciprocal
    return result.to(dtype)


def _reduce_integers(inputs, name):
    """In NumPy, because PyTorch has few operators for the wide unsigned types."""
    stacked = np.stack([tensor.numpy() for tensor in inputs])
    if name == "AVG":
        total = stacked.sum(0)
        count = total.dtype.type(len(inputs))
        return torch.from_numpy(((total - np.fmod(total, count)) // count).astype(stacked.dtype))
    names = {"SUM": "add", "PRODUCT": "multiply", "MIN": "minimum", "MAX": "maximum"}
    combine = getattr(np, names.get(name) or f"bitwise_{name[1:].lower()}")
    return torch.from_numpy(combine.reduce(stacked, 0, dtype=stacked.dtype))


def reduce(inputs, name="SUM"):
    if inputs[0].is_complex():
        return torch.view_as_complex(reduce([torch.view_as_real(tensor) for tensor in inputs], name))
    return _reduce_floats(inputs, name) if inputs[0].is_floating_point() else _reduce_integers(inputs, name)


def reduce_across(inputs, name, islands):
    """Each island's result is rounded to the type, and the results are reduced in the order of their first ranks."""
    dtype = inputs[0].dtype
    if dtype.is_complex:
        return torch.view_as_complex(reduce_across([torch.view_as_real(tensor) for tensor in inputs], name, islands))
    if not dtype.is_floating_point or (name, dtype) == ("AVG", torch.float16):
        return reduce(inputs, name)
    wide = [tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in inputs]
    if name == "PREMUL_SUM":
        wide = [tensor * factor_of(rank) for rank, tensor in enumerate(wide)]
    inner = "SUM" if name in ("AVG", "PREMUL_SUM") else name
    results = [reduce([wide[rank] for rank in island], inner) for island in islands]
    rounded = [r.to(dtype).to(r.dtype) if len(island) > 1 else r for r, island in zip(results, islands, strict=True)]
    total = reduce(rounded, inner)
    return (total / torch.full_like(total, len(inputs)) if name == "AVG" else total).to(dtype)


def assert_same_bits(actual, expected, context=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), context
    ours, theirs = (
        tensor.cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        if tensor.numel()
        else None
        for tensor in (actual, expected)
    )
    if ours is not None and not torch.equal(ours, theirs):
        wrong = (ours != theirs).nonzero().flatten() // actual.dtype.itemsize
        index = int(wrong[0])
        values = f"{actual.reshape(-1)[index]} instead of {expected.reshape(-1)[index]}"
        raise AssertionError(f"{context}: {len(wrong.unique())} of {actual.numel()} differ; at {index}, {values}")


def assert_same_result(actual, expected, context=""):
    """The same bits, except that any NaN stands for any other."""

    def canonical(tensor):
        tensor = torch.view_as_real(tensor.cpu()) if tensor.is_complex() else tensor.cpu()
        return tensor.masked_fill(tensor.isnan(), torch.nan) if tensor.is_floating_point() else tensor

    assert_same_bits(canonical(actual), canonical(expected), context)
