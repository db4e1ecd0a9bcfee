import json

import pytest
from programs import ROOT, python
from report import missed_targets


def test_the_benchmark_writes_its_table_json_and_plot(device, tmp_path):
    options = ["--device", device, "--ranks", 2, "--sizes", "8", "1M", "--dtypes", "bfloat16", "--batches", 1]
    result = python(ROOT / "benchmarks" / "allreduce.py", *options, "--out", tmp_path)
    (run,) = json.loads((tmp_path / f"allreduce-{device}.json").read_text())
    assert [row["bytes"] for row in run["rows"]] == [8, 1 << 20] * (2 if device == "cuda" else 1)
    for row in run["rows"]:
        assert row["yali"]["algbw_gbs"] == pytest.approx(row["bytes"] / row["yali"]["us"] / 1e3, rel=0.01)
    assert run["label"] in result.stdout and "busbw" in result.stdout
    assert (tmp_path / f"allreduce-{device}.png").read_bytes().startswith(b"\x89PNG")


def test_a_missed_target_is_reported():
    rows = [{"mode": mode, "dtype": "float32", "bytes": 1024, "ratio": 1.7} for mode in ("eager", "graph")]
    run = {"label": "here", "device": "cuda", "first_call_bytes": 65 << 20, "rows": rows}
    assert missed_targets([run]) == [
        "here: the first call took 65 MiB per rank",
        "here: 1 KiB of float32, eager: 1.70 instead of 2",
    ]
