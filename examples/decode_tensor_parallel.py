"""Decodes with a tensor-parallel transformer over Yali, replaying each step as one CUDA graph.

    torchrun --nproc-per-node 4 examples/decode_tensor_parallel.py

Each rank holds some of the attention heads and a slice of every MLP, so a layer takes two allreduces.
The weights are random, and the same at any number of ranks. So are the tokens, unless rounding tips a
near tie: plain `python` decodes them in one process. On the CPU the steps run without a graph.
"""

import argparse
import os
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

VOCABULARY = 1000
HEADS = 8


class Decoder:
    """One rank's share. A step reads and writes only tensors that exist beforehand, which lets a graph replay it."""

    def __init__(self, arguments: argparse.Namespace, rank: int, ranks: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        width, self.heads = arguments.width, HEADS // ranks

        def weight(*shape: int, split: int | None = None) -> Tensor:
            whole: Tensor = torch.randn(shape, generator=generator) * shape[-1] ** -0.5
            return (whole if split is None else whole.chunk(ranks, split)[rank]).contiguous().to(device)

        self.embedding = weight(VOCABULARY, width)
        self.positions = weight(arguments.tokens, width)
        self.unembedding = weight(VOCABULARY, width)
        self.layers = [
            {
                "query_key_value": weight(3, width, width, split=1).flatten(0, 1),
                "output": weight(width, width, split=1),
                "up": weight(4 * width, width, split=0),
                "down": weight(width, 4 * width, split=1),
                "cache": torch.zeros(2, arguments.batch, self.heads, arguments.tokens, width // HEADS, device=device),
            }
            for _ in range(arguments.layers)
        ]
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.text = torch.zeros(arguments.batch, arguments.tokens + 1, dtype=torch.long, device=device)
        self.text[:, 0] = torch.arange(arguments.batch) % VOCABULARY

    def attend(self, layer: dict[str, Tensor], hidden: Tensor) -> Tensor:
        projected = functional.linear(normalised(hidden), layer["query_key_value"])
        heads = projected.view(len(hidden), 3, self.heads, 1, -1).transpose(0, 1)
        keys, values = layer["cache"].index_copy_(3, self.position, heads[1:])
        seen = torch.arange(keys.shape[2], device=hidden.device)[None] <= self.position
        mixed = functional.scaled_dot_product_attention(heads[0], keys, values, seen)
        return functional.linear(mixed.flatten(1), layer["output"])

    def step(self) -> None:
        hidden = self.embedding[self.text.index_select(1, self.position)[:, 0]] + self.positions[self.position]
        for layer in self.layers:
            hidden = hidden + summed(self.attend(layer, hidden))
            inner = functional.gelu(functional.linear(normalised(hidden), layer["up"]))
            hidden = hidden + summed(functional.linear(inner, layer["down"]))
        self.position += 1
        self.text.index_copy_(1, self.position, functional.linear(hidden, self.unembedding).argmax(1, keepdim=True))


def normalised(hidden: Tensor) -> Tensor:
    return functional.rms_norm(hidden, hidden.shape[-1:])


def summed(partial: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(partial)
    return partial


def captured(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def parse_arguments(ranks: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"tokens": 128, "batch": 1, "layers": 8, "width": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="yali")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.batch, arguments.layers, arguments.width) < 1:
        parser.error("--tokens, --batch, --layers and --width must be at least 1")
    if HEADS % ranks or arguments.width % HEADS:
        parser.error(f"the {HEADS} heads must divide among the {ranks} ranks, and --width {arguments.width} among them")
    return arguments


def main() -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    arguments = parse_arguments(ranks)
    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group(arguments.backend)

    decoder = Decoder(arguments, rank, ranks, device)
    decoder.step()  # cuBLAS cannot set itself up inside a capture
    step = captured(decoder.step) if device.type == "cuda" else decoder.step
    decoder.position.zero_()
    start = time.perf_counter()
    for _ in range(arguments.tokens):
        step()
    tokens = decoder.text[0, 1:].tolist()
    rate = arguments.tokens * arguments.batch / (time.perf_counter() - start)
    if rank == 0:
        print("tokens", *tokens)
        print(f"{rate:.0f} tokens per second on {ranks} rank(s), on {device.type}")

    del step  # NCCL cannot be destroyed while a graph of its calls lives
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
