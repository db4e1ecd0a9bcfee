"""Times batches of calls that all ranks make together."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

MOST_CALLS_PER_BATCH = {"eager": 1000, "graph": 200}
MAPPING_SECONDS = 0.02

Action = Callable[[], object]
Timer = Callable[[], float]  # times one batch, in microseconds per call


def slowest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return float(value)


def repeated(call: Action, times: int) -> Action:
    def run() -> None:
        for _ in range(times):
            call()

    return run


def captured(call: Action, times: int) -> Action:
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also empty the allocator's cache for each capture.
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        repeated(call, times)()
        graph.capture_end()
    return graph.replay


def rounded(value: float) -> float:
    return float(f"{value:.4g}")


def ratio(figures: dict[str, Any]) -> dict[str, float]:
    """The entry that says how many times as fast as the peer Yali is, if there is a peer."""
    return {"ratio": round(figures["peer"]["us"] / figures["yali"]["us"], 3)} if "peer" in figures else {}


@dataclass
class Clock:
    device: torch.device
    batches: int
    batch_seconds: float

    def wait_for_all(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        dist.barrier()

    def seconds(self, lead_in: Action, batch: Action) -> float:
        """The slowest rank's time for the batch. The untimed lead-in lines the ranks up."""
        if self.device.type == "cpu":
            lead_in()
            start = time.perf_counter()
            batch()
            return slowest(time.perf_counter() - start)
        self.wait_for_all()
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        lead_in()
        before.record()
        batch()
        after.record()
        after.synchronize()
        return slowest(before.elapsed_time(after) / 1e3)

    def timer(
        self,
        call: Action,
        mode: str = "eager",
        check: Callable[[Action], None] | None = None,
        refill: Action | None = None,
        maps_buffers: bool = False,
    ) -> Timer:
        """Warms the call up and finds how many fill a batch. `check` gets one call, made as the timed ones are.

        With `maps_buffers`, peers get the time to map the call's buffers before it is checked and timed.
        """
        make = captured if mode == "graph" else repeated

        def seconds(batch: Action) -> float:
            if refill and self.device.type == "cpu":
                refill()  # sums that overflow could slow a CPU
            # A whole replay in front keeps the GPU busy while the timed one is being launched.
            return self.seconds(batch if mode == "graph" else call, batch)

        call()  # NCCL connects a pair when it first talks, which it cannot do in a capture
        calls, batch = 1, make(call, 1)
        for _ in range(2):  # one call alone seems slower than it is
            wanted = int(calls * self.batch_seconds / seconds(batch))
            calls = max(1, min(MOST_CALLS_PER_BATCH[mode], wanted))
            batch = make(call, calls)
        one_call = make(call, 1)
        if maps_buffers and self.device.type == "cuda":
            self.wait_for_all()
            time.sleep(MAPPING_SECONDS)
        if check:
            check(one_call)
        return lambda: seconds(batch) / calls * 1e6

    def medians(self, timers: dict[str, Timer]) -> dict[str, dict[str, float]]:
        """The timers take turns, so that a slow spell of the machine hits them all."""
        batches = [{name: timer() for name, timer in timers.items()} for _ in range(self.batches)]
        return {name: {"us": rounded(statistics.median(batch[name] for batch in batches))} for name in timers}
