"""Triton kernels whose order of summation follows from the shape of a row, and from nothing else."""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

Pointer: TypeAlias = tl.tensor
Integer: TypeAlias = tl.tensor
Float: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor


@triton.jit
def _store(
    sums: Tile, bias: Pointer | None, out: Pointer, row: Tile, column: Tile, rows: Integer, columns: Integer
) -> None:
    if bias is not None:
        sums += tl.load(bias + column, column < columns).to(tl.float32)
    tl.store(out + row.to(tl.int64) * columns + column, sums, (row < rows) & (column < columns))


@triton.jit
def _locate(turn: Integer, down: Integer, across: Integer) -> tuple[Integer, Integer]:
    """This block's next tile. Tiles go by bands of 16 rows, which share weights in the cache."""
    tile = tl.program_id(0) + turn * tl.num_programs(0)
    top = tile // (16 * across) * 16
    height, within = tl.minimum(down - top, 16), tile - top * across
    return top + within % height, within // height


@triton.jit
def _load(matrix: Pointer, row: Tile, rows: Integer, stride: Integer, term: Tile, length: tl.constexpr) -> Tile:
    is_there = (row[:, None] < rows) & (term[None, :] < length)
    return tl.load(matrix + row[:, None].to(tl.int64) * stride + term[None, :], is_there, 0.0)


@triton.jit
def _put_aside(place: Pointer, node: Tile) -> None:
    """In the order of the tensor cores' registers, which spares a trip through shared memory.

    A barrier here would keep loads from running ahead. Each later step has one, for its operands.
    """
    fragments = node.reshape(node.shape[0] // 16, 2, 8, node.shape[1] // 8, 4, 2).permute(3, 0, 2, 4, 1, 5)
    tl.store(place + tl.arange(0, node.numel), fragments.reshape(node.numel))


@triton.jit
def _add_from(place: Pointer, node: Tile) -> Tile:
    fragments = tl.load(place + tl.arange(0, node.numel)).reshape(node.shape[1] // 8, node.shape[0] // 16, 8, 4, 2, 2)
    return node + fragments.permute(1, 4, 2, 0, 3, 5).reshape(node.shape)


@triton.jit(do_not_specialize=["rows"])
def multiply(
    x: Pointer,
    weight: Pointer,
    bias: Pointer | None,
    out: Pointer,
    waiting: Pointer,
    rows: Integer,
    columns: Integer,
    inner: Integer,
    length: tl.constexpr,
    parts: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    step: tl.constexpr,
    by_tma: tl.constexpr,
    starts_early: tl.constexpr,
) -> None:
    """Each slice of the grid sums `parts` parts of `length` terms by Yali's tree, into its own slice of `out`.

    A node of the tree waits for its right neighbour in `pair` or `half`. The registers have no room for a third, so the
    first half of eight parts goes to `waiting`.
    The weights are the left operand, so that a few rows still fill the same tensor-core instruction as many.
    """
    if starts_early:
        gdc_wait()
    held: tl.constexpr = parts if parts < 4 else 4
    # With a single step, Triton would let the tensor cores add a part to `pair`, which rounds differently.
    steps: tl.constexpr = (length + step - 1) // step if length > step else 2
    is_float32: tl.constexpr = x.dtype == tl.pointer_type(tl.float32)
    down, across = tl.cdiv(rows, tile_rows), tl.cdiv(columns, tile_columns)
    out += tl.program_id(1).to(tl.int64) * rows * columns
    row, column = tl.arange(0, tile_rows), tl.arange(0, tile_columns)
    running = tl.zeros((tile_columns, tile_rows), tl.float64 if is_float32 else tl.float32)
    pair = tl.zeros(running.shape, tl.float32)
    half, top, left = pair, 0, 0
    waiting += (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * pair.numel
    # One loop for tiles, parts and steps, so that loads run ahead across their ends.
    for turn in range(tl.cdiv(down * across - tl.program_id(0), tl.num_programs(0)) * parts * steps):
        if turn % (parts * steps) == 0:
            top, left = _locate(turn // (parts * steps), down, across)
        part, done = turn // steps % parts, turn % steps * step
        start = (tl.program_id(1) * parts + part) * length
        if by_tma:
            weights, inputs = weight.load([left * tile_columns, start + done]), x.load([top * tile_rows, start + done])
        else:
            term = done + tl.arange(0, step)
            weights = _load(weight + start, left * tile_columns + column, columns, inner, term, length)
            inputs = _load(x + start, top * tile_rows + row, rows, inner, term, length)
        if is_float32:  # a long chain of float32 sums would be less accurate than cuBLAS
            running += tl.dot(weights, inputs.T, input_precision="ieee").to(tl.float64)
        else:
            running = tl.dot(weights, inputs.T, running)
        if turn % steps == steps - 1:
            # Adding to zero also drops a zero's sign, which padding could change.
            node = pair + running.to(tl.float32)
            if parts > 1:
                pair = node
            if parts > 2:
                if part % 2 == 1:
                    half += pair
                    pair = tl.zeros_like(pair)
                node = half
            if part % held == held - 1:
                if parts == 8 and part == 7:
                    node = _add_from(waiting, node)
                if part == parts - 1:
                    down_by, across_by = _locate(turn // (parts * steps), down, across)
                    at_row, at_column = down_by * tile_rows + row[None, :], across_by * tile_columns + column[:, None]
                    _store(node, bias, out, at_row, at_column, rows, columns)
                else:
                    _put_aside(waiting, node)
                if parts == 2:
                    pair = tl.zeros_like(pair)
                if parts > 2:
                    half = tl.zeros_like(half)
            running = tl.zeros_like(running)


@triton.jit
def _tree(sums: Pointer, stride: Integer, mask: Tile, count: tl.constexpr) -> Tile:
    if count == 1:
        total = tl.load(sums, mask)
    else:
        total = _tree(sums, stride, mask, count // 2) + _tree(sums + count // 2 * stride, stride, mask, count // 2)
    return total


@triton.jit(do_not_specialize=["rows"])
def finish(
    sums: Pointer,
    bias: Pointer | None,
    out: Pointer,
    rows: Integer,
    columns: Integer,
    count: tl.constexpr,
    block: tl.constexpr,
    starts_early: tl.constexpr,
) -> None:
    if starts_early:
        gdc_wait()
    row, column = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1) * block + tl.arange(0, block)
    total = _tree(sums + row.to(tl.int64) * columns + column, rows.to(tl.int64) * columns, column < columns, count)
    _store(total, bias, out, row, column, rows, columns)


@triton.jit
def normalise(
    x: Pointer, out: Pointer, eps: Float, width: tl.constexpr, block: tl.constexpr, starts_early: tl.constexpr
) -> None:
    if starts_early:
        gdc_wait()
    column = tl.arange(0, block)
    at = tl.program_id(0).to(tl.int64) * width + column
    row = tl.load(x + at, column < width, 0.0).to(tl.float32)
    tl.store(out + at, row / tl.sqrt_rn(tl.sum(row * row) / width + tl.cast(eps, tl.float32)), column < width)


_STRIDES = [f"{operand}_{along}" for operand in "qkv" for along in ("batch", "head", "token")]


# One compiled kernel serves every length and stride, since another might lay a row's sums out differently.
@triton.jit(do_not_specialize=["queries", "keys", "heads", "mask", "m_batch", "m_token", *_STRIDES])
def attend(
    query: Pointer,
    key: Pointer,
    value: Pointer,
    mask: Pointer,
    out: Pointer,
    scale: Float,
    queries: Integer,
    keys: Integer,
    heads: Integer,
    q_batch: Integer,
    q_head: Integer,
    q_token: Integer,
    k_batch: Integer,
    k_head: Integer,
    k_token: Integer,
    v_batch: Integer,
    v_head: Integer,
    v_token: Integer,
    m_batch: Integer,
    m_token: Integer,
    group: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
    starts_early: tl.constexpr,
) -> None:
    """FlashAttention, with each query's blocks of keys counted from the first key that it sees.

    `heads` counts the keys' heads, each with `group` heads of queries. Strides other than the mask's are in heads.
    """
    if starts_early:
        gdc_wait()
    tiles = tl.cdiv(queries * group, 64)
    row = (tiles - 1 - tl.program_id(0) % tiles) * 64 + tl.arange(0, 64)  # the longest first
    head, batch = (tl.program_id(0) // tiles % heads).to(tl.int64), (tl.program_id(0) // tiles // heads).to(tl.int64)
    token, own_head = (row // group).to(tl.int64), head * group + row % group
    is_row, element = row < queries * group, tl.arange(0, padded)[None, :]
    is_own = is_row[:, None] & (element < width)
    own = tl.load(
        query + (batch * q_batch + own_head * q_head + token * q_token)[:, None] * width + element, is_own, 0.0
    )
    key += (batch * k_batch + head * k_head) * width + element
    value += (batch * v_batch + head * v_head) * width + element
    sees = mask + (batch * m_batch + token * m_token)[:, None]

    first, end = tl.full((64,), keys, tl.int32), 0
    for start in range(0, keys, block):
        at = start + tl.arange(0, block)[None, :]
        is_seen = tl.load(sees + at, is_row[:, None] & (at < keys), 0) != 0
        first = tl.minimum(first, tl.min(tl.where(is_seen, at, keys), 1))
        end = tl.maximum(end, tl.max(tl.where(is_seen, at + 1, 0)))

    peak = tl.full((64,), -3e38, tl.float32)
    weight_sum, total = tl.zeros((64,), tl.float32), tl.zeros((64, padded), tl.float32)
    origin = tl.min(first)
    while origin < end:  # once, unless the rows are of several sequences or of a sliding window
        for start in range(origin, end, block):
            at = start + tl.arange(0, block)
            is_key = (at[:, None] < end) & (element < width)
            theirs = tl.load(key + at[:, None].to(tl.int64) * k_token * width, is_key, 0.0)
            is_seen = tl.load(sees + at[None, :], (first == origin)[:, None] & (at[None, :] < end), 0) != 0
            scores = tl.dot(own, theirs.T, input_precision="ieee") * tl.cast(scale, tl.float32)
            scores = tl.where(is_seen, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            theirs = tl.load(value + at[:, None].to(tl.int64) * v_token * width, is_key, 0.0)
            total = tl.dot(weights.to(theirs.dtype), theirs, total * decay[:, None], input_precision="ieee")
            peak, weight_sum = new_peak, weight_sum * decay + tl.sum(weights, 1)
        origin = tl.min(tl.where(first > origin, first, keys))
    at = ((batch * queries + token) * heads * group + own_head)[:, None] * width + element
    tl.store(out + at, total / tl.maximum(weight_sum, 1.0)[:, None], is_own)
