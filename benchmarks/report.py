"""The benchmarks' targets and tables."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

KIB, MIB = 1 << 10, 1 << 20
LARGEST_WORKSPACE = 64 * MIB
MOST_BEYOND_NCCL = 16 * MIB
LEAST_SAVED = 0.5  # of what communication costs a model's step on the peer
MODE_NAMES = {"eager": "eager", "graph": "graph replay"}
REGISTERED_PEERS = {"window": "NCCL's window", "one_shot": "symmetric one-shot", "two_shot": "symmetric two-shot"}
FASTER_FROM_1_MIB = {"all_gather", "reduce_scatter", "all_to_all", "all_to_all_splits", "broadcast"}

Run = dict[str, Any]
Row = dict[str, Any]


def target(run: Run, row: Row) -> float:
    """How many times as fast as NCCL or Gloo Yali should be."""
    device = run["device"]
    if "step" in row:
        return float(row.get("target", 1))
    if run.get("islands", 1) > 1:
        is_short_replay = row["mode"] == "graph" and row["bytes"] < 16 * MIB
        return 1 if device == "cpu" else 0.97 if not run["fixed_order"] else 0.6 if is_short_replay else 0.9
    if row["call"] == "all_reduce_rms_norm":
        return 2 if device == "cuda" else 1
    size = row["bytes"]
    if row["call"] != "all_reduce":
        return 1.5 if device == "cuda" and row["call"] in FASTER_FROM_1_MIB and size >= MIB else 1
    if device == "cpu":
        return 10 if size <= 64 * KIB else 3 if size >= MIB else 2
    return 3 if row["mode"] == "eager" and size <= 64 * KIB else 2


@dataclass
class Comparison:
    """Yali beside something other than NCCL or Gloo on a repeated, ordinary tensor."""

    name: str
    yali_us: float
    other_us: float
    target: float | None

    @property
    def ratio(self) -> float:
        return self.other_us / self.yali_us


def comparisons(row: Row) -> Iterator[Comparison]:
    yali = row["yali"]["us"]
    if registered := [(row[key]["us"], name) for key, name in REGISTERED_PEERS.items() if key in row]:
        best, name = min(registered)
        yield Comparison(f"beside {name}", yali, best, best / max(best + 1, best * 1.03))  # behind by 1 us or 3%
    if "floor" in row:
        yield Comparison("beside the memory floor", yali, row["floor"]["us"], 0.9)
    if "peer" in (first := row.get("first_sight", {})):
        yield Comparison("on first sight", first["yali"]["us"], first["peer"]["us"], 1.4)
    if "mpi" in row:
        yield Comparison("beside Open MPI", yali, row["mpi"]["us"], 2 if row["bytes"] >= MIB else None)


def size_name(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def case_name(row: Row) -> str:
    if "step" in row:
        return f"{row['step']}, {MODE_NAMES[row['mode']]}"
    size = f"{row['tokens']} x {row['width']}" if "tokens" in row else size_name(row["bytes"])
    return f"{row['call']}, {size} of {row['dtype']}, {MODE_NAMES[row['mode']]}"


def missed_in(run: Run) -> Iterator[str]:
    """A target whose peer is absent counts as missed."""
    own_bytes = run.get("first_call_bytes", 0) - run.get("peers_first_call_bytes", 0)
    is_across = run.get("islands", 1) > 1
    if own_bytes > (MOST_BEYOND_NCCL if is_across else LARGEST_WORKSPACE) and not run.get("fixed_order"):
        yield f"the first call took {own_bytes / MIB:.0f} MiB per rank" + (" beyond NCCL's own" if is_across else "")
    if any("ratio" not in row for row in run["rows"]):
        yield run["peer"]
    for name, reason in run.get("absent", {}).items():
        yield f"the peer {name} is absent: {reason}"
    for row in run["rows"]:
        if "ratio" in row and row["ratio"] < (wanted := target(run, row)):
            yield f"{case_name(row)}: {row['ratio']:.2f} instead of {wanted}"
        if "model" in row and row.get("saved", 1) < LEAST_SAVED:
            yield f"{case_name(row)}: it saves {row['saved']:.0%} of the communication instead of {LEAST_SAVED:.0%}"
        for other in comparisons(row):
            if other.target and other.ratio < other.target:
                yield f"{case_name(row)}, {other.name}: {other.ratio:.3f} instead of {other.target:.3g}"
        if row.get("first_sight", {}).get("zero_copy"):
            yield f"{case_name(row)}, on first sight: not valid, because peers had mapped the buffer"


def missed_targets(runs: list[Run]) -> list[str]:
    return [f"{run['label']}: {missed}" for run in runs for missed in missed_in(run)]


def columns(row: Row) -> dict[str, str]:
    """The headings of the figures that the row has for each library."""
    if "step" not in row:
        return {"us": "time (us)"} | ({"algbw_gbs": "algbw GB/s", "busbw_gbs": "busbw GB/s"} if "bytes" in row else {})
    if "ms" in row["yali"]:
        return {"ms": "ms per step", "loss": "loss"}
    return {"tokens_per_second": "tokens/s"} if "tokens_per_second" in row["yali"] else {"us": "time (us)"}


def table(run: Run) -> str:
    summary = "Results checked. Median of the slowest rank."
    if "first_call_bytes" in run:
        summary += f" Workspace {run['first_call_bytes'] / MIB:.1f} MiB per rank."
    if "peers_first_call_bytes" in run:
        summary += f" The peer's own is {run['peers_first_call_bytes'] / MIB:.1f} MiB."
    if run["blocks"]:
        summary += f" A collective holds at most {run['blocks']} SMs."
    lines = [f"\n{run['label']}: {run['hardware']}, PyTorch {run['torch']}, Yali {run['yali']}", summary]
    width = max(30, *(len(case_name(row)) for row in run["rows"]))
    keys: dict[str, str] = {}
    for row in run["rows"]:
        if keys != columns(row):
            keys = columns(row)
            headings = "".join(f"{heading:>12}" for heading in keys.values())
            lines.append(f"{'':{width}}{'Yali':>12}{'':{len(headings) - 12}}{run['peer']:>12}")
            lines.append(f"{'':{width}}{headings * 2}   ratio  target")
        line = f"{case_name(row):{width}}"
        line += "".join(f"{row[name][key]:12.2f}" for name in ("yali", "peer") if name in row for key in keys)
        if "ratio" in row:
            line += f"{row['ratio']:8.2f}" + f"{target(run, row):8.2f}"
        if "copy_engines" in row:
            line += f"  synchronous {row['synchronous']['us']:.2f}, on the copy engines {row['copy_engines']['us']:.2f}"
        if "saved" in row:
            line += (
                f"  saves {row['saved']:.0%} of the {row['peer']['us'] - row['silent']['us']:.0f} us of communication"
            )
        lines.append(line + ("  zero-copy" if row.get("zero_copy") else ""))
        for other in comparisons(row):
            times = "".join(f"{us:12.2f}{'':{12 * (len(keys) - 1)}}" for us in (other.yali_us, other.other_us))
            wanted = f"{other.target:8.2f}" if other.target else ""
            lines.append(f"  {other.name:{width - 2}}{times}{other.ratio:8.2f}{wanted}")
    return "\n".join(lines)
