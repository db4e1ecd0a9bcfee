"""The benchmark's targets, table and plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

KIB, MIB = 1 << 10, 1 << 20
LARGEST_WORKSPACE = 64 * MIB
MODE_NAMES = {"eager": "eager", "graph": "graph replay"}

Run = dict[str, Any]


def target(device: str, row: dict[str, Any]) -> float:
    """How many times as fast as the peer Yali should be."""
    mode, size = row["mode"], row["bytes"]
    if row["call"] != "all_reduce":
        return 1
    if device == "cpu":
        return 10 if size <= 64 * KIB else 2
    if size <= 64 * KIB:
        return 2 if mode == "eager" else 1.5
    return 1.2 if size <= 16 * MIB else 1


def size_name(size: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def missed_targets(runs: list[Run]) -> list[str]:
    missed = []
    for run in runs:
        if run["first_call_bytes"] > LARGEST_WORKSPACE:
            missed.append(f"{run['label']}: the first call took {run['first_call_bytes'] / MIB:.0f} MiB per rank")
        if any("ratio" not in row for row in run["rows"]):
            missed.append(f"{run['label']}: {run['peer']}")
            continue
        for row in run["rows"]:
            if row["ratio"] < (wanted := target(run["device"], row)):
                case = f"{row['call']}, {size_name(row['bytes'])} of {row['dtype']}, {MODE_NAMES[row['mode']]}"
                missed.append(f"{run['label']}: {case}: {row['ratio']:.2f} instead of {wanted}")
    return missed


def table(run: Run) -> str:
    def columns(figures: dict[str, float] | None) -> str:
        return " " * 28 if figures is None else "{us:12.2f}{algbw_gbs:8.2f}{busbw_gbs:8.2f}".format(**figures)

    lines = [
        f"\n{run['label']}: {run['hardware']}, PyTorch {run['torch']}, Yali {run['yali']}",
        f"Results checked. Median of the slowest rank. Workspace {run['first_call_bytes'] / MIB:.1f} MiB per rank.",
        f"{'':48}{'Yali':28}{run['peer']}",
        f"{'call':18}{'mode':7}{'type':10}{'size':>10}"
        + f"{'time (us)':>12}{'algbw':>8}{'busbw':>8}" * 2
        + "   ratio  target",
    ]
    for row in run["rows"]:
        line = f"{row['call']:18}{row['mode']:7}{row['dtype']:10}{size_name(row['bytes']):>10}{columns(row['yali'])}"
        if "ratio" in row:
            line += f"{columns(row['peer'])}{row['ratio']:8.2f}{target(run['device'], row):8.1f}"
        lines.append(line)
    return "\n".join([*lines, "algbw and busbw in GB/s"])


def plot(runs: list[Run], call: str, path: Path) -> None:
    """One panel per mode: the ratio to the peer, or without a peer, Yali's time."""
    compared = all("ratio" in row for run in runs for row in run["rows"])
    modes, dtypes, sizes = (
        list(dict.fromkeys(row[key] for row in runs[0]["rows"])) for key in ("mode", "dtype", "bytes")
    )
    figure = Figure(figsize=(3 + 4.5 * len(modes), 4.4), layout="constrained")
    panels = figure.subplots(1, len(modes), sharey=True, squeeze=False)[0]
    for panel, mode in zip(panels, modes, strict=True):
        for index, run in enumerate(runs):
            for dtype, style in zip(dtypes, ["o-", "x--", "+:"], strict=False):
                rows = [row for row in run["rows"] if (row["call"], row["mode"], row["dtype"]) == (call, mode, dtype)]
                values = [row["ratio"] if compared else row["yali"]["us"] for row in rows]
                label = run["label"] if dtype == dtypes[0] else None
                panel.plot([row["bytes"] for row in rows], values, style, color=f"C{index}", markersize=4, label=label)
        panel.set_xscale("log", base=2)
        panel.set_xticks(sizes[::2], [size_name(size) for size in sizes[::2]])
        panel.set_title(MODE_NAMES[mode])
        panel.grid(alpha=0.3)
        if compared:
            panel.axhline(1, color="black", linewidth=1)
    if compared and runs[0]["device"] == "cuda":
        panels[0].set_ylim(bottom=0)
    else:
        panels[0].set_yscale("log")
    panels[0].set_ylabel(f"times as fast as {runs[0]['peer']}" if compared else "microseconds per call")
    panels[-1].legend()
    styles = ", ".join(f"{dtype} {line}" for dtype, line in zip(dtypes, ["solid", "dashed", "dotted"], strict=False))
    figure.suptitle(f"Yali {call} on {runs[0]['hardware']} ({styles})")
    figure.savefig(path, dpi=110)
