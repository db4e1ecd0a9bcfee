"""Trains a small byte-level transformer with DistributedDataParallel over Yali.

    torchrun --nproc-per-node 4 examples/train_ddp.py [--data FILE]

The global batch does not depend on the number of ranks, so the loss follows that of the same
script run with plain `python`, in one process. A rerun prints the same losses and checksum.
"""

import argparse
import hashlib
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

BYTE_VALUES = 256
CONTEXT = 64
WIDTH = 128


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(BYTE_VALUES, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) * 0.1)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BYTE_VALUES))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=text.device)
        hidden = self.bytes(text) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits


def read_text(path: Path | None) -> torch.Tensor:
    try:
        text = path.read_bytes() if path else "\n".join(topics[name] for name in sorted(topics)).encode()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if len(text) <= CONTEXT:
        sys.exit(f"{path} has {len(text)} bytes, and training needs at least {CONTEXT + 1}")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8)


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--data", type=Path, metavar="FILE", help="text in any encoding (default: Python's help topics)"
    )
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=32, help="sequences per step, over all ranks")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", default="yali")
    return parser


def train(parser: argparse.ArgumentParser, distribute: Callable[[Transformer, argparse.Namespace], nn.Module]) -> None:
    distributed = "WORLD_SIZE" in os.environ
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    arguments = parser.parse_args()
    if arguments.batch < ranks:
        parser.error(f"--batch {arguments.batch} leaves some of the {ranks} ranks without a sequence")
    text = read_text(arguments.data)

    # Yali's sums repeat by themselves. These two lines make PyTorch's own kernels do the same.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)

    device = torch.device("cpu")
    if arguments.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if distributed:
        dist.init_process_group(arguments.backend)
    whole = Transformer().to(device)
    model = distribute(whole, arguments) if distributed else whole
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def report(line: str) -> None:
        if rank == 0:
            print(line, flush=True)

    over = f"{ranks} ranks over {arguments.backend}" if distributed else "one process"
    report(f"training on {len(text):,} bytes of text: {over}, on {device.type}")
    sampler = torch.Generator().manual_seed(1)
    start = time.perf_counter()
    for step in range(1, arguments.steps + 1):
        starts = torch.randint(len(text) - CONTEXT, (arguments.batch, 1), generator=sampler)
        windows = text[starts[rank::ranks] + torch.arange(CONTEXT + 1)].to(device, torch.long)
        logits = model(windows[:, :-1])
        # Weighted so that the average over the ranks is the mean over the batch, even if their shares differ.
        total = nn.functional.cross_entropy(logits.flatten(0, 1).float(), windows[:, 1:].flatten(), reduction="sum")
        loss = total * ranks / (arguments.batch * CONTEXT)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step == 1 or step % 10 == 0 or step == arguments.steps:
            mean = loss.detach() / ranks
            if distributed:
                dist.all_reduce(mean)
            report(f"step {step:4d}  loss {mean.item():.7f}")

    gathered = [weight.full_tensor() if isinstance(weight, DTensor) else weight for weight in model.parameters()]
    weights = nn.utils.parameters_to_vector(gathered).detach().cpu().view(torch.uint8)
    report(f"checksum of the weights {hashlib.sha256(bytes(weights.tolist())).hexdigest()[:16]}")
    report(f"took {time.perf_counter() - start:.1f} s")
    if distributed:
        dist.destroy_process_group()


if __name__ == "__main__":
    train(make_parser(__doc__), lambda model, _: DistributedDataParallel(model))
