"""Times all_reduce_rms_norm beside NCCL's allreduce followed by a compiled add and RMSNorm, in graph replay.

    python benchmarks/rms_norm.py [--ranks 2 4 8] [--tokens 1 64] [--widths 4096] [--out FOLDER]

On the CPU the calls are eager, and the peer is Gloo with nothing compiled. docs/performance.md has the method.
"""

import argparse
import itertools
from typing import Any

import launch
import torch
from calls import Data
from operators import Operator, add_and_normalise, compiled, fused, separate
from rank import Bench
from timing import Action, Timer, ratio
from torch import Tensor


def operators(bench: Bench, width: int, dtype: torch.dtype) -> dict[str, Operator]:
    found = {"yali": fused(bench.groups["yali"])}
    if "peer" in bench.groups:
        on_gpu = bench.device.type == "cuda"
        finish = compiled(max(bench.arguments.tokens), width, dtype, bench.device) if on_gpu else add_and_normalise
        found["peer"] = separate(bench.groups["peer"], finish)
    return found


def checked_timer(bench: Bench, name: str, operator: Operator, mode: str, x: Tensor) -> Timer:
    data = Data(x.view(-1))
    data.refill()
    residual = data.of(0).flip(0).view_as(x).clone()
    weight = torch.linspace(0.5, 1.5, x.shape[1], device=x.device).to(x.dtype)
    results: list[Tensor] = []

    def call() -> None:
        results.clear()
        results.extend(operator(x, residual, weight))

    def check(one_call: Action) -> None:
        data.refill()
        one_call()
        normalised, total = add_and_normalise(data.total().view_as(x).float(), residual.float(), weight.float())
        tolerance = 2 * torch.finfo(x.dtype).eps + 1e-5
        if not (torch.equal(results[1].float(), total) and torch.allclose(results[0].float(), normalised, tolerance)):
            raise RuntimeError(f"{name} gave a wrong result for {tuple(x.shape)} x {x.dtype}")

    return bench.clock.timer(call, mode, check, data.refill, maps_buffers=name == "yali")


def measure_rows(bench: Bench, dtype_name: str, width: int) -> list[dict[str, Any]]:
    dtype, mode = getattr(torch, dtype_name), "graph" if bench.device.type == "cuda" else "eager"
    torch.cuda.empty_cache()  # of the pools of earlier graphs
    libraries, rows = operators(bench, width, dtype), []
    for tokens in bench.arguments.tokens:
        timers = {
            name: checked_timer(
                bench, name, operator, mode, torch.empty(tokens, width, dtype=dtype, device=bench.device)
            )
            for name, operator in libraries.items()
        }
        figures = bench.clock.medians(timers)
        case = {"call": "all_reduce_rms_norm", "mode": mode, "dtype": dtype_name, "tokens": tokens, "width": width}
        rows.append({**case, **figures, **ratio(figures)})
    return rows


def measure(bench: Bench) -> dict[str, Any]:
    cases = list(itertools.product(bench.arguments.dtypes, bench.arguments.widths))
    return {"rows": [row for case in bench.progress(cases) for row in measure_rows(bench, *case)]}


def parse_arguments() -> argparse.Namespace:
    parser = launch.make_parser(__doc__, ranks=[2, 4, 8])
    launch.add_dtypes(parser)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 4, 16, 64, 256])
    parser.add_argument("--widths", type=int, nargs="+", default=[4096, 8192])
    arguments = launch.parse(parser)
    if min(*arguments.tokens, *arguments.widths) < 1:
        parser.error("--tokens and --widths must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    launch.conclude(arguments, launch.run_all(arguments, measure, f"rms_norm-{arguments.device}.json"))


if __name__ == "__main__":
    main()
