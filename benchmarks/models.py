"""The transformers whose steps steps.py times. Their weights are random."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from operators import Operator
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    heads: int
    vocabulary: int
    context: int
    batch: int  # sequences in one step of one rank


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor) -> Tensor:
        query, key, value = self.query_key_value(hidden).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        attended: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        hidden = hidden + attended
        change: Tensor = self.mlp(hidden)
        return hidden + change


class Gpt(nn.Module):
    """Laid out as GPT-2 is. It takes sequences of one token more than its context, and returns the loss."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Parameter(0.02 * torch.randn(shape.vocabulary, shape.width))
        self.positions = nn.Parameter(0.02 * torch.randn(shape.context, shape.width))
        self.blocks = nn.Sequential(*(Block(shape.width, shape.heads) for _ in range(shape.layers)))
        self.norm = nn.LayerNorm(shape.width)

    def forward(self, text: Tensor) -> Tensor:
        hidden = self.blocks(functional.embedding(text[:, :-1], self.embedding) + self.positions)
        logits = functional.linear(self.norm(hidden), self.embedding)
        return functional.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


class Decoder:
    """One rank's share of the heads and of each MLP, in bfloat16. Its state is in fixed tensors, for graph replay."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        width, ranks = shape.width, dist.get_world_size()
        self.heads = shape.heads // ranks
        common, own = (torch.Generator(device).manual_seed(seed) for seed in (0, 1 + dist.get_rank()))

        def random(*size: int, generator: torch.Generator = own, scale: float = width**-0.5) -> Tensor:
            return torch.empty(size, dtype=torch.bfloat16, device=device).normal_(std=scale, generator=generator)

        self.embedding = random(shape.vocabulary, width, generator=common, scale=1)
        self.unembedding = random(shape.vocabulary, width, generator=common)
        self.norm = 1 + random(width, generator=common)
        self.layers = [
            {
                "query_key_value": random(3 * width // ranks, width),
                "output": random(width, width // ranks),
                "up": random(4 * width // ranks, width),
                "down": random(width, 4 * width // ranks),
                "cache": random(2, shape.batch, self.heads, shape.context, width // shape.heads, scale=1),
            }
            for _ in range(shape.layers)
        ]
        self.places = torch.arange(shape.context, device=device)
        self.position = self.places.new_zeros(1)
        self.tokens = self.places.new_zeros(shape.batch)
        self.logits = self.embedding.new_zeros(shape.batch, shape.vocabulary)

    def restart(self) -> None:
        self.position.zero_()
        self.tokens.zero_()

    def attend(self, layer: dict[str, Tensor], normalised: Tensor, seen: Tensor) -> Tensor:
        projected = functional.linear(normalised, layer["query_key_value"])
        heads = projected.view(len(normalised), 3, self.heads, 1, -1).transpose(0, 1)
        keys, values = layer["cache"].index_copy_(3, self.position, heads[1:])
        mixed = functional.scaled_dot_product_attention(heads[0], keys, values, seen)
        return functional.linear(mixed.flatten(1), layer["output"])

    def step(self, join: Operator) -> None:
        """Decodes one token of each sequence. At the end of the context, it goes on from the start."""
        seen = self.places[None] <= self.position
        residual = functional.embedding(self.tokens, self.embedding)
        normalised = functional.rms_norm(residual, self.norm.shape, self.norm)
        for layer in self.layers:
            normalised, residual = join(self.attend(layer, normalised, seen), residual, self.norm)
            inner = functional.gelu(functional.linear(normalised, layer["up"]))
            normalised, residual = join(functional.linear(inner, layer["down"]), residual, self.norm)
        self.logits.copy_(functional.linear(normalised, self.unembedding))
        self.tokens.copy_(self.logits.argmax(1))
        self.position.add_(1).remainder_(len(self.places))
