"""Two torchrun nodes of two ranks each, in namespaces of their own that only a veth joins."""

import json
import re
import socket
import subprocess

import nodes
import pytest
import two_nodes
from programs import ROOT
from report import MIB

from yali_torch import _gloo

TRAINING = ["--device", "cpu", "--steps", "10", "--batch", "8"]

# Starting the nodes takes longer than all the programs, so the same ranks run one after the other.
IN_TURN = """
import contextlib, json, os, runpy, sys
from pathlib import Path

folder, programs = Path(sys.argv[1]), json.loads(sys.argv[2])
os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"
for port, sys.argv in enumerate(programs, int(os.environ["MASTER_PORT"]) + 1):
    os.environ["MASTER_PORT"] = str(port)  # so that none finds another's keys
    program = Path(sys.argv[0])
    sys.path.insert(0, str(program.parent))
    with open(folder / f"{program.stem}-{os.environ['RANK']}.txt", "w") as output, contextlib.redirect_stdout(output):
        runpy.run_path(str(program), run_name="__main__")
if os.environ["RANK"] == "0":
    del os.environ["WORLD_SIZE"]  # so that the last program, an example, trains on the whole batch by itself
    with open(folder / "alone.txt", "w") as output, contextlib.redirect_stdout(output):
        runpy.run_path(str(program), run_name="__main__")
"""


@pytest.fixture(scope="module")
def _namespaces():
    if reason := two_nodes.why_unavailable():
        pytest.skip(reason)


@pytest.fixture(scope="module")
def results(_namespaces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    (folder / "in_turn.py").write_text(IN_TURN)
    allreduce = ["--bytes", 64 * MIB, "--dtypes", "float32", "bfloat16", "--batches", 1, "--batch-ms", 1]
    programs = [
        [ROOT / "benchmarks" / "nodes.py", "--as-rank", "--out", folder, *allreduce],
        [ROOT / "examples" / "train_fsdp2.py", *TRAINING],
        [ROOT / "examples" / "train_ddp.py", *TRAINING],
    ]
    as_json = json.dumps([list(map(str, program)) for program in programs])
    assert two_nodes.run([folder / "in_turn.py", folder, as_json], seconds=240) == 0
    return folder


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_examples_train_to_the_losses_of_one_process(results):
    alone = (results / "alone.txt").read_text()
    expected = losses(alone)
    assert "one process" in alone and expected[-1] < expected[0] - 1
    for example in ("train_ddp", "train_fsdp2"):
        output = (results / f"{example}-0.txt").read_text()
        assert "4 ranks over yali" in output
        assert losses(output) == pytest.approx(expected, abs=1e-4), example


def test_a_large_allreduce_crosses_the_link_once_in_each_direction(results):
    run = json.loads((results / "nodes.json").read_text())  # the benchmark has checked the sums
    assert (run["islands"], run["path"]) == ([[0, 1], [2, 3]], "shared_memory+gloo")
    assert [(row["dtype"], row["bytes"]) for row in run["rows"]] == [("float32", 64 * MIB), ("bfloat16", 64 * MIB)]
    for row in run["rows"]:
        assert all(1 <= share <= 1.1 for share in nodes.shares(row, "yali")), "\n".join(nodes.table(run))


@pytest.mark.usefixtures("_namespaces")
def test_the_nodes_share_no_namespace_with_each_other_or_the_machine(tmp_path):
    show = ["readlink", *(f"/proc/self/ns/{kind}" for kind in ("net", "ipc", "pid", "mnt"))]
    with (tmp_path / "namespaces").open("a") as output:
        subprocess.run(show, stdout=output, check=True)
        with two_nodes.started([show] * 2, None, output, None) as both:
            assert [node.wait(timeout=60) for node in both] == [0, 0]
    assert len(set((tmp_path / "namespaces").read_text().split())) == 3 * 4


@pytest.mark.parametrize("address", ["127.0.1.1", two_nodes.ADDRESSES[0]], ids=["loopback", "another namespace's"])
def test_gloo_is_not_left_to_a_host_name_whose_address_no_peer_can_reach(monkeypatch, address):
    monkeypatch.setattr(socket, "gethostname", lambda: address)
    assert not _gloo._hostname_is_reachable()
