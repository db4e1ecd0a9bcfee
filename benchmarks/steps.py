"""Times whole steps over Yali and over NCCL (CUDA) or Gloo (CPU), in the same processes.

    python benchmarks/steps.py [--steps ddp fsdp2 fsdp2_expandable decode overlap] [--ranks 2] [--out FOLDER]

ddp and fsdp2 train a model of GPT-2's size in mixed precision, the latter with either setting of the allocator. decode
replays a tensor-parallel decoder's step as a CUDA graph, and also times it with all_reduce_rms_norm. overlap multiplies
matrices beside an asynchronous call. Each is also timed without its communication. On the CPU they are tiny.

With --islands, hsdp shards that model inside each island, and fsdp2_tp splits its MLPs there and shards it across them.
"""

import argparse
import collections
import dataclasses
import functools
import gc
from typing import Any

import launch
import torch
import torch.distributed as dist
from calls import CALLS, Data
from copy_engines import on_copy_engines
from models import Decoder, Gpt, Shape
from operators import Operator, add_and_normalise, fused, separate
from rank import TIMEOUT, Bench, use_expandable_segments
from timing import Action, Timer, captured, ratio, rounded
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

TINY = Shape(layers=2, width=64, heads=8, vocabulary=128, context=16, batch=2)
TRAINED = {"cuda": Shape(layers=12, width=768, heads=12, vocabulary=50304, context=1024, batch=2), "cpu": TINY}
DECODED = {"cuda": Shape(layers=8, width=4096, heads=32, vocabulary=32000, context=256, batch=1), "cpu": TINY}
STEPS = ["ddp", "fsdp2", "fsdp2_expandable", "decode", "overlap"]
STEPS_ACROSS = ["hsdp", "fsdp2_tp"]
CHECKED_STEPS = 4
LOSS_TOLERANCE, LOGIT_TOLERANCE = 0.005, 0.05  # the libraries sum in different orders, and bfloat16 has 8 bits


def difference(results: dict[str, Tensor], tolerance: float, what: str) -> float:
    """How far the libraries' results lie from Yali's at most, relative to its size."""
    reference = results["yali"].float()
    differences = torch.stack([(result.float() - reference).norm() for result in results.values()])
    largest = float(differences.max() / reference.norm())
    if not largest <= tolerance:
        raise RuntimeError(f"the {what} of {', '.join(results)} differ by {largest:.2%}")
    return rounded(largest)


class Silence:
    """Takes the place of FSDP2's all-gather and reduce-scatter."""

    def allocate(self, size: tuple[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, *arguments: object, **named: object) -> None:
        pass


def in_two_dimensions(model: Gpt, kind: str, name: str, bench: Bench) -> nn.Module:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    grid = torch.arange(dist.get_world_size()).view(bench.arguments.islands, -1)
    backend, names = dist.get_backend(bench.groups[name]), (f"{kind} {name} across", f"{kind} {name} inside")
    groups: list[Any] = [
        dist.new_subgroups_by_enumeration(rows.tolist(), TIMEOUT, backend)[0] for rows in (grid.T, grid)
    ]
    mesh = DeviceMesh.from_group(groups, bench.device.type, grid, mesh_dim_names=names)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for block in model.blocks if kind == "fsdp2_tp" else []:
        parallelize_module(block, mesh[names[1]], {"mlp.1": ColwiseParallel(), "mlp.3": RowwiseParallel()})
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh if kind == "hsdp" else mesh[names[0]], mp_policy=policy)
    return model


def distributed(model: Gpt, kind: str, name: str, bench: Bench) -> nn.Module:
    group = bench.groups["yali" if name == "silent" else name]
    if kind == "ddp":
        parallel = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)
        if name == "silent":
            parallel.register_comm_hook(None, noop_hook)
        return parallel
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow, and the launcher has no use for it

    # DTensor's caches would take two meshes of the same ranks and name for one.
    mesh = DeviceMesh.from_group(group, bench.device.type, mesh_dim_names=(name,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        sharded: Any = fully_shard(module, mesh=mesh, mp_policy=policy)
        if name == "silent":
            sharded.set_custom_all_gather(Silence())
            sharded.set_custom_reduce_scatter(Silence())
    return model


def verdict(figures: dict[str, Any]) -> dict[str, float]:
    """The ratio, and the share of what communication costs the peer that Yali saves, if it costs the peer anything."""
    cost = figures["peer"]["us"] - figures["silent"]["us"] if {"peer", "silent"} <= figures.keys() else 0
    saved = {"saved": round((figures["peer"]["us"] - figures["yali"]["us"]) / cost, 2)} if cost > 0 else {}
    return ratio(figures) | saved


def trainer(bench: Bench, kind: str, name: str, shape: Shape) -> tuple[Timer, Tensor]:
    """A timer of one library's training step, and the losses of its first steps."""
    with bench.device:
        torch.manual_seed(0)
        gpt = Gpt(shape)
        torch.manual_seed(
            1 + dist.get_rank() // (dist.get_world_size() // bench.arguments.islands if kind == "fsdp2_tp" else 1)
        )
        text = torch.randint(shape.vocabulary, (shape.batch, shape.context + 1))
    model = (in_two_dimensions if kind in STEPS_ACROSS else distributed)(gpt, kind, name, bench)
    by_mesh = collections.defaultdict(list)  # one fused step takes only one
    for parameter in model.parameters():
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    optimizer = torch.optim.AdamW([{"params": each} for each in by_mesh.values()], lr=1e-4, fused=True)

    def step() -> Tensor:
        with torch.autocast(bench.device.type, torch.bfloat16, enabled=kind == "ddp"):
            loss: Tensor = model(text)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    losses = torch.stack([step() for _ in range(CHECKED_STEPS)])
    return bench.clock.timer(step, maps_buffers=name == "yali"), losses


def train(bench: Bench, kind: str) -> list[dict[str, Any]]:
    shape, timers, losses = TRAINED[bench.device.type], {}, {}
    if kind not in STEPS_ACROSS:
        timers["silent"], _ = trainer(bench, kind, "silent", shape)
    # With three whole models each, eight ranks would leave a GPU no room for zero-copy.
    apart = bench.clock.medians({"silent": timers.pop("silent")}) if kind == "ddp" else {}
    gc.collect()
    torch.cuda.empty_cache()
    for name in bench.groups:
        timers[name], losses[name] = trainer(bench, kind, name, shape)
    row = {"step": kind, "mode": "eager", "model": dataclasses.asdict(shape)}
    checks = {"difference": difference(losses, LOSS_TOLERANCE, "losses")}
    before = bench.direct_calls()
    figures = bench.clock.medians(timers) | apart
    for name, columns in figures.items():
        columns["ms"] = rounded(columns["us"] / 1e3)
        columns |= {"loss": rounded(float(losses[name][-1]))} if name in losses else {}
    return [{**row, **checks, **figures, **verdict(figures), "direct_calls": bench.direct_calls() - before}]


def joins(bench: Bench) -> dict[str, Operator]:
    plain = {name: separate(group, add_and_normalise) for name, group in bench.groups.items()}
    return plain | {"fused": fused(bench.groups["yali"]), "silent": add_and_normalise}


def decode(bench: Bench) -> list[dict[str, Any]]:
    shape, on_gpu = DECODED[bench.device.type], bench.device.type == "cuda"
    decoder, timers, logits = Decoder(shape, bench.device), {}, {}
    for name, join in joins(bench).items():
        step: Action = functools.partial(decoder.step, join)
        if on_gpu:
            step()  # neither cuBLAS nor NCCL can set itself up inside a capture
            step = captured(step, 1)
        timers[name] = bench.clock.timer(step)
        # Only the first token is compared: after a near tie, the libraries would decode different texts.
        decoder.restart()
        step()
        logits[name] = decoder.logits.clone()
        bench.clock.wait_for_all()
    common = {"mode": "graph" if on_gpu else "eager", "model": dataclasses.asdict(shape)}
    del logits["silent"]
    checks = {"difference": difference(logits, LOGIT_TOLERANCE, "logits")}
    figures = bench.clock.medians(timers)
    for columns in figures.values():
        columns["tokens_per_second"] = rounded(shape.batch * 1e6 / columns["us"])
    with_fusion = figures.pop("fused")
    pairs = {"decode": figures, "decode_fused": figures | {"yali": with_fusion}}
    return [{"step": step, **common, **checks, **pair, **verdict(pair)} for step, pair in pairs.items()]


def overlap(bench: Bench, call_name: str) -> dict[str, Any]:
    """The call is asynchronous. Yali's is also timed synchronously on a stream of its own, as FSDP2 does."""
    size, width, products = (64 << 20, 4096, 4) if bench.device.type == "cuda" else (1024, 16, 1)
    data = Data(torch.zeros(size // 2, dtype=torch.bfloat16, device=bench.device))
    call = CALLS[call_name](data)
    left, right, result = torch.randn(3, width, width, dtype=torch.bfloat16, device=bench.device)
    module = torch.get_device_module(bench.device)
    side = module.Stream(priority=-1)

    def step(move: Action | None, products: int = products) -> None:
        if move is not None:
            side.wait_stream(module.current_stream())
            with module.stream(side):
                move()
        for _ in range(products):
            torch.mm(left, right, out=result)
        module.current_stream().wait_stream(side)

    def run(group: Any, is_async: bool) -> None:
        data.is_async = is_async
        if work := call.run(group):
            work.wait()

    moves: dict[str, Action] = {name: functools.partial(run, group, True) for name, group in bench.groups.items()}
    moves["synchronous"] = functools.partial(run, bench.groups["yali"], False)
    if bench.device.type == "cuda" and call.result is not None:
        moves["copy_engines"] = on_copy_engines(call_name, data, call.result, bench.groups["yali"])
        data.refill()
        step(moves["copy_engines"], products=0)
        if not torch.equal(call.result, call.expected()):
            raise RuntimeError(f"the copy engines' {call_name} is wrong")
    timers = {
        name: bench.clock.timer(functools.partial(step, move), maps_buffers=True)
        for name, move in (moves | {"silent": None}).items()
    }
    figures = bench.clock.medians(timers)
    return {"step": f"products beside {call_name}", "mode": "eager", **figures, **verdict(figures)}


def measure(bench: Bench) -> dict[str, Any]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it compiles its kernels on first use
    rows = []
    for kind in bench.progress(bench.arguments.steps):
        use_expandable_segments(kind == "fsdp2_expandable")
        if kind == "overlap":
            rows += [overlap(bench, name) for name in ("all_gather", "broadcast", "all_to_all", "ring")]
        else:
            rows += decode(bench) if kind == "decode" else train(bench, kind)
    return {"rows": rows}


def parse_arguments() -> argparse.Namespace:
    parser = launch.make_parser(__doc__, ranks=[2], batch_ms=200)
    parser.add_argument("--steps", nargs="+", choices=STEPS + STEPS_ACROSS)
    parser.add_argument("--islands", type=int, default=1, help="cut Yali's ranks into so many")
    parser.set_defaults(multiplies_matrices=True)
    arguments = launch.parse(parser)
    if arguments.islands < 1 or any(ranks % arguments.islands for ranks in arguments.ranks):
        parser.error("the ranks must divide among the --islands")
    arguments.steps = arguments.steps or (STEPS if arguments.islands == 1 else STEPS_ACROSS)
    heads = DECODED[arguments.device].heads
    if "decode" in arguments.steps and any(heads % ranks for ranks in arguments.ranks):
        parser.error(f"the decoder's {heads} heads must divide among the ranks")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    launch.conclude(arguments, launch.run_all(arguments, measure, f"steps-{arguments.device}.json"))


if __name__ == "__main__":
    main()
