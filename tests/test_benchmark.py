import itertools
import json

import pytest
from calls import CALLS
from programs import ROOT, python
from report import missed_targets


def test_the_benchmark_writes_its_table_json_and_plot(device, tmp_path):
    options = ["--device", device, "--ranks", 2, "--calls", "all", "--sizes", "8", "1M", "--dtypes", "bfloat16"]
    result = python(
        ROOT / "benchmarks" / "collectives.py", *options, "--batches", 1, "--batch-ms", 1, "--out", tmp_path
    )
    (run,) = json.loads((tmp_path / f"{device}.json").read_text())
    modes = ["eager", "graph"] if device == "cuda" else ["eager"]
    measured = [(row["call"], row["mode"], row["bytes"]) for row in run["rows"]]
    assert measured == list(itertools.product(CALLS, modes, [8, 1 << 20]))
    for row in run["rows"]:
        assert row["yali"]["algbw_gbs"] == pytest.approx(row["bytes"] / row["yali"]["us"] / 1e3, rel=0.01)
    assert run["label"] in result.stdout and "busbw" in result.stdout
    assert (tmp_path / f"all_reduce-{device}.png").read_bytes().startswith(b"\x89PNG")


def test_a_missed_target_is_reported():
    cases = [("all_reduce", "eager", 1.7), ("all_reduce", "graph", 1.7), ("send", "eager", 1.1), ("send", "graph", 0.9)]
    rows = [
        {"call": call, "mode": mode, "dtype": "float32", "bytes": 1024, "ratio": ratio} for call, mode, ratio in cases
    ]
    run = {"label": "here", "device": "cuda", "first_call_bytes": 65 << 20, "rows": rows}
    assert missed_targets([run]) == [
        "here: the first call took 65 MiB per rank",
        "here: all_reduce, 1 KiB of float32, eager: 1.70 instead of 2",
        "here: send, 1 KiB of float32, graph replay: 0.90 instead of 1",
    ]
