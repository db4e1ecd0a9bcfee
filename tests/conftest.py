import os

import pytest
import torch
from ranks import VARIABLES, Ranks, settle, uses_ipc

from yali_torch._mps import private_mps

GPUS = torch.cuda.device_count()
os.environ["TORCH_FR_DUMP_ON_TIMEOUT"] = "0"  # or each failure would leave a dump in the home folder


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and GPUS == 0:
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def _mps():
    with private_mps(8):
        yield


@pytest.fixture(scope="session")
def ranks(_mps):
    with Ranks() as pool:
        yield pool


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def released(monkeypatch):
    """For tests that look at the output of a failed GPU call."""
    monkeypatch.setitem(VARIABLES, "YALI_ON_FAILURE", "release")


def _uses_ipc(rank, size, device):
    settle(device)
    return uses_ipc()


@pytest.fixture
def ipc(ranks):
    if not all(ranks.run(2, _uses_ipc, "cuda")):
        pytest.skip("it is about GPU memory that the peers map, and these GPUs meet in host memory")
