"""Real callers of NCCL under `yali run`. tests/cpp/nccl covers the interface itself."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
from programs import ROOT, torchrun
from test_example import losses
from test_islands import has_bridge

yali_nccl = pytest.importorskip("yali_nccl")
pytestmark = pytest.mark.gpu


@pytest.fixture
def under_yali():
    if not has_bridge(4):
        pytest.skip("needs four GPUs, or an NCCL that lets ranks share one")
    return os.environ | yali_nccl.environment() | {"YALI_LOG": "info"}


def run_client(client, task, ranks, folder, environment):
    """Each rank's status and output."""
    if importlib.util.find_spec(client) is None:
        pytest.skip(f"needs {client}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ExitStack() as cleanup:
        children = []
        for rank in range(ranks):
            arguments = map(str, [ROOT / "tests/nccl_clients.py", client, task, rank, ranks, port, folder])
            log = cleanup.enter_context((folder / f"{rank}.log").open("w"))
            children.append(subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log, env=environment))
            cleanup.callback(children[-1].kill)
        return [(child.wait(120), (folder / f"{rank}.log").read_text()) for rank, child in enumerate(children)]


@pytest.mark.parametrize("client", ["torch", "cupy", "jax"])
def test_a_client_gets_the_bits_of_the_tree(under_yali, tmp_path, client):
    for status, output in run_client(client, "sum", 4, tmp_path, under_yali):
        assert status == 0 and re.search(r"served [1-9]\d* calls .* passed on 0 calls", output), output


@pytest.mark.parametrize("client", ["torch", "cupy", "jax"])
def test_a_client_is_told_who_was_killed_and_reads_nothing(under_yali, tmp_path, client):
    without_mps = under_yali | {"CUDA_MPS_PIPE_DIRECTORY": "/nonexistent"}
    status, output = run_client(client, "kill", 2, tmp_path, without_mps)[0]
    assert status != 0 and "rank 1 was killed" in output and "has read" not in output, output


@pytest.mark.parametrize("example", ["train_ddp.py", "train_fsdp2.py"])
def test_training_on_nccl_repeats_that_on_the_backend(under_yali, example):
    arguments = [4, ROOT / "examples" / example, "--steps", 20]
    stand_in, backend = torchrun(*arguments, "--backend", "nccl", env=under_yali), torchrun(*arguments, env=under_yali)
    assert "ranks over nccl" in stand_in.stdout and "because" not in stand_in.stderr
    assert losses(stand_in) == losses(backend) != []
    assert len(re.findall(r"served [1-9]", stand_in.stderr)) >= 4 and "NCCL communicator" not in backend.stderr
