"""Reduce, reduce-scatter, gather, scatter and all-to-all, in every layout."""

import itertools

import pytest
import torch
import torch.distributed as dist
from ranks import settle
from reference import SIZES, assert_same_bits, assert_same_result, operator, random_bits, random_values, reduce

MOVED = [torch.float32, torch.float8_e5m2, torch.complex64, torch.bfloat16, torch.bool]
REDUCED = [
    (torch.float32, "SUM"),
    (torch.bfloat16, "AVG"),
    (torch.float16, "PREMUL_SUM"),
    (torch.int64, "MAX"),
    (torch.complex64, "SUM"),
]


class Layouts:
    """Puts values on the device contiguously, misaligned or strided, in turn and differently on each rank."""

    def __init__(self, rank, device):
        self._turns = itertools.count(rank)
        self._device = device
        self._placed = []

    def place(self, values):
        start, step = [(0, 1), (1, 1), (0, 1), (2, 2)][next(self._turns) % 4]
        window = slice(start, start + step * len(values), step)
        surroundings = random_bits(step * len(values) + 3, values.dtype, 99)
        surroundings[window] = values
        buffer = surroundings.to(self._device, copy=True)
        self._placed.append((buffer, surroundings, window))
        return buffer[window]

    def blank(self, count, dtype):
        return self.place(random_bits(count, dtype, 98))

    def check_neighbours(self):
        for buffer, surroundings, window in self._placed:
            now = buffer.cpu().clone()
            now[window] = surroundings[window]
            assert_same_bits(now, surroundings, "the neighbours")
        self._placed.clear()


def cases(device, size, kinds):
    """Lengths per rank that reach each algorithm, each with another kind of data and another root."""
    for index, nbytes in enumerate([0, *SIZES[device]]):
        kind = kinds[(index + size) % len(kinds)]
        dtype = kind[0] if isinstance(kind, tuple) else kind
        yield nbytes // dtype.itemsize // (1 if index < 3 else size) + (index > 0), kind, index % size


def _reduce(rank, size, device):
    layouts = Layouts(rank, device)
    for count, (dtype, name), root in cases(device, size, REDUCED):
        inputs = [random_values(count * size, dtype, seed) for seed in range(size)]
        tensor = layouts.place(inputs[rank])
        dist.reduce(tensor, root, operator(name, rank))
        assert_same_result(tensor, reduce(inputs, name) if rank == root else inputs[rank], f"{name} of {count * size}")
        layouts.check_neighbours()


def _reduce_scatter(rank, size, device):
    layouts = Layouts(rank, device)
    for count, (dtype, name), _ in cases(device, size, REDUCED):
        inputs = [random_values(count * size, dtype, seed) for seed in range(size)]
        expected, op = reduce(inputs, name).view(size, count), operator(name, rank)
        whole = layouts.place(inputs[rank])
        dist.reduce_scatter_tensor(output := layouts.blank(count, dtype), whole, op)
        assert_same_result(output, expected[rank], f"{name} of {count}")
        assert_same_bits(whole, inputs[rank], "the input")

        lengths = [count * peer // size for peer in range(size)]
        parts = [
            layouts.place(part[:length]) for part, length in zip(inputs[rank].view(size, count), lengths, strict=True)
        ]
        dist.reduce_scatter(output := layouts.blank(lengths[rank], dtype), parts, op, async_op=True).wait()
        assert_same_result(output, expected[rank, : lengths[rank]], f"{name} of up to {count}")

        for place in (rank, 0):  # in this rank's own part, and in another's
            whole = inputs[rank].to(device, copy=True)
            dist.reduce_scatter_tensor(output := whole.view(size, count)[place], whole, op)
            assert_same_result(output, expected[rank], f"{name} of {count} into part {place}")
        layouts.check_neighbours()


def _gather_and_scatter(rank, size, device):
    layouts = Layouts(rank, device)
    for count, dtype, root in cases(device, size, MOVED):
        parts = [random_bits(count, dtype, seed) for seed in range(size)]
        gathered = [layouts.blank(count, dtype) for _ in parts] if rank == root else None
        dist.gather(layouts.place(parts[rank]), gathered, root)
        for actual, expected in zip(gathered or [], parts, strict=False):
            assert_same_bits(actual, expected, f"gather of {count} x {dtype}")
        dist.scatter(output := layouts.blank(count, dtype), gathered and gathered[::-1], root, async_op=True).wait()
        assert_same_bits(output, parts[-1 - rank], f"scatter of {count} x {dtype}")
        layouts.check_neighbours()


def _all_to_all(rank, size, device):
    layouts, everyone = Layouts(rank, device), range(size)
    for count, dtype, _ in cases(device, size, MOVED):
        sent = [random_bits(count, dtype, rank * size + peer) for peer in everyone]
        received = [random_bits(count, dtype, peer * size + rank) for peer in everyone]
        whole = layouts.place(torch.cat(sent))
        dist.all_to_all_single(output := layouts.blank(count * size, dtype), whole)
        assert_same_bits(output, torch.cat(received), f"{count} x {dtype}")
        dist.all_to_all_single(whole, whole)
        assert_same_bits(whole, torch.cat(received), f"{count} x {dtype} in place")

        sent = [part[: count * ((2 * rank + peer) % 4) // 3] for peer, part in enumerate(sent)]
        received = [part[: count * ((2 * peer + rank) % 4) // 3] for peer, part in enumerate(received)]
        splits = [[len(part) for part in parts] for parts in (received, sent)]
        dist.all_to_all_single(output := layouts.blank(sum(splits[0]), dtype), layouts.place(torch.cat(sent)), *splits)
        assert_same_bits(output, torch.cat(received), f"splits of up to {count} x {dtype}")
        outputs = [layouts.blank(len(part), dtype) for part in received]
        dist.all_to_all(outputs, [layouts.place(part) for part in sent], async_op=True).wait()
        assert_same_bits(torch.cat([output.cpu() for output in outputs]), torch.cat(received), "lists")
        layouts.check_neighbours()


def _all_four(rank, size, device):
    for body in (_reduce, _reduce_scatter, _gather_and_scatter, _all_to_all):
        body(rank, size, device)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_every_bit_arrives_whatever_the_length_type_and_layout(ranks, device, size):
    ranks.run(size, _all_four, device)


def _split_rows(rank, size, device):
    splits = [[1, 2], [2, 4]][rank]
    tokens = torch.arange(10.0 * rank, 10 * rank + sum(splits), device=device).view(-1, 1).expand(-1, 2)
    dist.all_to_all_single(output := tokens.new_empty(sum(splits), 2), tokens, splits, splits)
    return output[:, 1].tolist()


def test_splits_count_rows(ranks, device):
    assert ranks.run(2, _split_rows, device) == [[0, 10, 11], [1, 2, 12, 13, 14, 15]]


def _wrong_splits(rank, size, device, count):
    sends = [count, count + rank]
    with pytest.raises(dist.DistBackendError, match=f"rank 0 sends {4 * count} bytes to rank 1, which expects"):
        tensor = torch.ones(sum(sends), device=device)
        dist.all_to_all_single(tensor.new_empty(2 * count + 2 * rank), tensor, [count + rank] * 2, sends)
        dist.all_reduce(tensor[:1])  # rank 0 may have had all it needed, and then learns of it here
        settle(device)


@pytest.mark.parametrize("count", [3, 300_000])
def test_splits_that_two_ranks_disagree_on_raise_on_both(ranks, device, count):
    ranks.run(2, _wrong_splits, device, count)
