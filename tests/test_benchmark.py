import itertools
import json

import pytest
from calls import CALLS
from launch import has_open_mpi
from peers import symmetric_blocks
from programs import ROOT, python
from report import KIB, MIB, missed_targets, target


def test_the_benchmark_writes_its_table_json_and_plot(device, tmp_path):
    options = ["--device", device, "--ranks", 2, "--calls", "all", "--sizes", "8", "1M"]
    result = python(
        ROOT / "benchmarks" / "collectives.py", *options, "--batches", 1, "--batch-ms", 1, "--out", tmp_path
    )
    (run,) = json.loads((tmp_path / f"{device}.json").read_text())
    modes = ["eager", "graph"] if device == "cuda" else ["eager"]
    measured = [(row["call"], row["mode"], row["dtype"], row["bytes"]) for row in run["rows"]]
    assert measured == list(itertools.product(CALLS, modes, ["float32", "bfloat16"], [8, MIB]))
    for row in run["rows"]:
        assert row["yali"]["algbw_gbs"] == pytest.approx(row["bytes"] / row["yali"]["us"] / 1e3, rel=0.01)
    beside_mpi = {(row["call"], row["dtype"]) for row in run["rows"] if "mpi" in row}
    assert beside_mpi == ({("all_reduce", "float32")} if device == "cpu" and has_open_mpi() else set())
    assert run["label"] in result.stdout and "busbw" in result.stdout
    assert (tmp_path / f"all_reduce-{device}.png").read_bytes().startswith(b"\x89PNG")


def only_run(program, folder, *options):
    quick = ["--device", "cpu", "--ranks", 2, "--batches", 1, "--batch-ms", 1, "--out", folder]
    python(ROOT / "benchmarks" / program, *quick, *options)
    (results,) = folder.glob("*.json")
    (run,) = json.loads(results.read_text())
    return run


def test_calls_across_islands_are_timed(tmp_path):
    run = only_run("collectives.py", tmp_path, "--islands", 2, "--sizes", "1K", "--peers")
    assert run["islands"] == 2 and run["label"].endswith("as 2 islands")
    assert [row["ratio"] > 0 for row in run["rows"]] == [True, True]


def test_the_fused_operator_is_timed(tmp_path):
    rows = only_run("rms_norm.py", tmp_path, "--tokens", 1, 3, "--widths", 64)["rows"]
    assert [(row["dtype"], row["tokens"]) for row in rows] == list(itertools.product(["float32", "bfloat16"], [1, 3]))
    assert all(row["ratio"] > 0 for row in rows)


def test_whole_steps_are_timed(tmp_path):
    rows = {row["step"]: row for row in only_run("steps.py", tmp_path)["rows"]}
    assert list(rows)[:6] == [
        "ddp",
        "fsdp2",
        "fsdp2_expandable",
        "decode",
        "decode_fused",
        "products beside all_gather",
    ]
    assert all(row["silent"]["us"] > 0 for row in rows.values())
    assert rows["ddp"]["yali"]["loss"] == pytest.approx(rows["fsdp2"]["peer"]["loss"], rel=0.01)
    assert rows["decode"]["peer"] == rows["decode_fused"]["peer"]
    assert rows["decode_fused"]["yali"]["tokens_per_second"] > 0


def test_the_invariant_layers_are_timed(tmp_path):
    rows = only_run("invariance.py", tmp_path, "--steps", "mlp", "--tokens", 1, 3)["rows"]
    assert [(row["step"], row["ratio"] > 0) for row in rows] == [("MLP of 1 tokens", True), ("MLP of 3 tokens", True)]


def test_random_calls_are_checked_and_timed(tmp_path):
    rows = only_run("everyday.py", tmp_path, "--ranks", 3, "--random", 150)["random"]
    assert len(rows) == 150 and all(row["yali"]["us"] > 0 for row in rows)
    assert [len({row[key] for row in rows}) for key in ("call", "dtype", "operator")] == [8, 10, 6]


def test_the_blocks_of_symmetric_kernels_are_counted():
    assert [symmetric_blocks(size, 1) for size in (8, 64 * KIB, 256 * KIB)] == [1, 8, 24]
    assert [symmetric_blocks(size, 8) for size in (8, MIB, 4 * MIB)] == [1, 16, 24]


@pytest.mark.parametrize(
    ("device", "call", "mode", "size", "wanted"),
    [
        ("cuda", "all_reduce", "eager", 64 * KIB, 3),
        ("cuda", "all_reduce", "eager", 256 * KIB, 2),
        ("cuda", "all_reduce", "graph", 8, 2),
        ("cuda", "all_gather", "graph", 256 * KIB, 1),
        ("cuda", "all_gather", "graph", MIB, 1.5),
        ("cuda", "reduce", "graph", MIB, 1),
        ("cuda", "all_reduce_rms_norm", "graph", None, 2),
        ("cpu", "all_reduce", "eager", 64 * KIB, 10),
        ("cpu", "all_reduce", "eager", 256 * KIB, 2),
        ("cpu", "all_reduce", "eager", MIB, 3),
        ("cpu", "broadcast", "eager", MIB, 1),
    ],
)
def test_targets(device, call, mode, size, wanted):
    assert target({"device": device}, {"call": call, "mode": mode, "bytes": size}) == wanted


def times(**microseconds):
    return {name: {"us": value} for name, value in microseconds.items()}


def missed(row, **run):
    row = {"call": "all_reduce", "mode": "graph", "dtype": "float32", "bytes": MIB, "ratio": 9, **times(yali=1), **row}
    return missed_targets([{"label": "here", "device": "cuda", "rows": [row], **run}])


@pytest.mark.parametrize(
    ("met", "not_met", "words"),
    [
        ({"ratio": 2}, {"ratio": 1.9}, "here: all_reduce, 1 MiB of float32, graph replay: 1.90 instead of 2"),
        (times(yali=3, window=2, one_shot=5), times(yali=3.1, window=2, one_shot=5), "NCCL's window"),
        (times(yali=102, window=200, two_shot=100), times(yali=104, window=200, two_shot=100), "two-shot"),
        (times(yali=100, floor=91), times(yali=100, floor=89), "memory floor: 0.890 instead of 0.9"),
        ({"first_sight": times(yali=5, peer=7)}, {"first_sight": times(yali=5, peer=6.9)}, "instead of 1.4"),
        ({"first_sight": {"zero_copy": False}}, {"first_sight": {"zero_copy": True}}, "not valid"),
        (times(mpi=1) | {"bytes": KIB}, times(mpi=1.9), "Open MPI: 1.900 instead of 2"),
        ({"step": "ddp", "ratio": 1}, {"step": "ddp", "ratio": 0.99}, "ddp"),
        ({"step": "ddp", "model": {}, "saved": 0.5}, {"step": "ddp", "model": {}, "saved": 0.49}, "49%"),
    ],
)
def test_a_missed_target_is_reported(met, not_met, words):
    assert missed(met) == []
    (line,) = missed(not_met)
    assert words in line


def test_a_large_workspace_and_an_absent_peer_are_reported():
    assert missed({}, first_call_bytes=65 * MIB, absent={"window": "it needs NCCL"}) == [
        "here: the first call took 65 MiB per rank",
        "here: the peer window is absent: it needs NCCL",
    ]


def test_across_islands_only_memory_beyond_nccls_counts():
    across = {"islands": 2, "fixed_order": False, "peers_first_call_bytes": 500 * MIB}
    assert missed({}, first_call_bytes=516 * MIB, **across) == []
    (line,) = missed({}, first_call_bytes=517 * MIB, **across)
    assert line == "here: the first call took 17 MiB per rank beyond NCCL's own"
