"""Times the invariant layers over Yali beside PyTorch's own over NCCL (CUDA) or Gloo (CPU), which promise nothing.

    python benchmarks/invariance.py [--steps mlp model] [--ranks 1 2 4 8] [--tokens 1 16 256 4096] [--out FOLDER]

mlp is one tensor-parallel block of Llama 3 8B's size. model is Hugging Face's Llama with four such layers, which reads
a prompt and decodes a token for each of a batch. Both are in bfloat16. On the CPU they are tiny.
"""

import argparse
import functools
from typing import Any

import launch
import torch
import torch.distributed as dist
from rank import Bench
from steps import LOGIT_TOLERANCE, difference
from timing import ratio
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

import yali_torch

SHAPES = {
    "cuda": {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 32000},
    "cpu": {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "vocab_size": 64},
}
PROMPT, BATCH, CONTEXT = {"cuda": 2048, "cpu": 8}, {"cuda": 32, "cpu": 2}, {"cuda": 256, "cpu": 4}
MODES = {"cuda": ["eager", "graph"], "cpu": ["eager"]}
TARGET_ON_ONE_RANK = 0.85


def compare(bench: Bench, step: str, mode: str, calls: dict[str, Any], target: float) -> dict[str, Any]:
    checks = {"difference": difference({name: call() for name, call in calls.items()}, LOGIT_TOLERANCE, "outputs")}
    figures = bench.clock.medians(
        {name: bench.clock.timer(call, mode, maps_buffers=name == "yali") for name, call in calls.items()}
    )
    return {"step": step, "mode": mode, "target": target, **checks, **figures, **ratio(figures)}


def mlp(bench: Bench) -> list[dict[str, Any]]:
    shape, ranks = SHAPES[bench.device.type], dist.get_world_size()
    width, share = shape["hidden_size"], shape["intermediate_size"] // ranks
    torch.manual_seed(1 + dist.get_rank())
    gate, up, down = (
        torch.randn(size, dtype=torch.bfloat16, device=bench.device) * width**-0.5
        for size in ((share, width), (share, width), (width, share))
    )

    def invariant(x: Tensor) -> Tensor:
        linear = yali_torch.invariant_linear
        return linear(functional.silu(linear(x, gate)) * linear(x, up), down, group=bench.groups["yali"])

    def usual(x: Tensor) -> Tensor:
        out = functional.linear(functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down)
        if ranks > 1:
            dist.all_reduce(out, group=bench.groups["peer"])
        return out

    rows = []
    for tokens in bench.arguments.tokens:
        torch.manual_seed(0)
        x = torch.randn(tokens, width, dtype=torch.bfloat16, device=bench.device)
        calls = {name: functools.partial(invariant if name == "yali" else usual, x) for name in bench.groups}
        for mode in MODES[bench.device.type]:
            rows.append(compare(bench, f"MLP of {tokens} tokens", mode, calls, 1 if ranks > 1 else TARGET_ON_ONE_RANK))
    return rows


def llama(bench: Bench, name: str) -> Any:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
    from transformers import AutoConfig, AutoModelForCausalLM

    config: Any = AutoConfig.for_model("llama", num_hidden_layers=4, num_key_value_heads=8, **SHAPES[bench.device.type])
    torch.manual_seed(0)
    with bench.device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if dist.get_world_size() > 1:
        mesh = DeviceMesh.from_group(bench.groups[name], bench.device.type, mesh_dim_names=(name,))
        plan: dict[str, Any] = {"lm_head": ColwiseParallel(output_layouts=Replicate())}
        for pattern, style in config.base_model_tp_plan.items():
            plan[f"model.{pattern}"] = RowwiseParallel() if style == "rowwise" else ColwiseParallel()
        parallelize_module(model, mesh, plan, src_data_rank=None)
    return yali_torch.make_invariant(model) if name == "yali" else model


def model(bench: Bench) -> list[dict[str, Any]]:
    kind = bench.device.type
    prompt = torch.arange(PROMPT[kind], device=bench.device)[None]
    text = torch.arange(BATCH[kind] * CONTEXT[kind], device=bench.device).view(BATCH[kind], -1)

    def read(llama: Any) -> Any:
        return llama(prompt, logits_to_keep=1).logits + 0  # it waits for the last collective

    def decode(llama: Any, cache: Any) -> Any:
        states = [(layer.keys, layer.values) for layer in cache.layers]
        logits = llama(text[:, :1], past_key_values=cache).logits + 0
        for layer, (keys, values) in zip(cache.layers, states, strict=True):
            layer.keys, layer.values = keys, values
        return logits

    llamas = {name: llama(bench, name) for name in bench.groups}
    caches = {name: each(text, logits_to_keep=1).past_key_values for name, each in llamas.items()}
    steps = {
        f"Llama reading {PROMPT[kind]} tokens": {name: functools.partial(read, llamas[name]) for name in llamas},
        f"Llama decoding {BATCH[kind]} texts": {
            name: functools.partial(decode, llamas[name], caches[name]) for name in llamas
        },
    }
    return [compare(bench, step, mode, calls, 0) for step, calls in steps.items() for mode in MODES[kind]]


def measure(bench: Bench) -> dict[str, Any]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles its kernels on first use
    with torch.no_grad():
        return {"rows": [row for step in bench.arguments.steps for row in (mlp if step == "mlp" else model)(bench)]}


def parse_arguments() -> argparse.Namespace:
    parser = launch.make_parser(__doc__, ranks=[1, 2, 4, 8])
    parser.add_argument("--steps", nargs="+", choices=["mlp", "model"], default=["mlp", "model"])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256, 4096])
    parser.set_defaults(multiplies_matrices=True, least_ranks=1)
    arguments = launch.parse(parser)
    if min(arguments.tokens) < 1 or not set(arguments.ranks) <= {1, 2, 4, 8}:
        parser.error("--tokens must be at least 1, and --ranks 1, 2, 4 or 8")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    launch.conclude(arguments, launch.run_all(arguments, measure, f"invariance-{arguments.device}.json"))


if __name__ == "__main__":
    main()
