"""The plot of one call of collectives.py."""

from pathlib import Path

from matplotlib.figure import Figure
from report import MODE_NAMES, Run, size_name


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
