"""GPUs whose memory the peers cannot use, with the faults injected by tests/cpp/broken_gpu.cpp."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import mortals
import pytest
import torch
import torch.distributed as dist
from programs import ROOT
from ranks import Ranks, new_group
from test_islands import has_bridge
from test_messages import exchange

import yali_torch

pytestmark = pytest.mark.gpu

# It sees all GPUs under CUDA_VISIBLE_DEVICES ("linked"), and only the task's own under Slurm.
FAKE_NVML = """
#include <stdlib.h>
#include <string.h>
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, void** gpu) { return !strstr(getenv("BROKEN_GPU"), "linked"); }
int nvmlDeviceGetP2PStatus(void* from, void* to, int capability, int* status) {
  *status = capability == 3 && strstr(getenv("BROKEN_GPU"), "pcie");
  return 0;
}
int nvmlDeviceGetTopologyCommonAncestor(void* from, void* to, int* level) {
  *level = strstr(getenv("BROKEN_GPU"), "far") ? 30 : 20;
  return 0;
}
"""


@pytest.fixture(scope="module")
def broken(tmp_path_factory):
    """Runs four ranks with these faults."""
    if shutil.which("nvcc") is None:
        pytest.skip("needs nvcc")
    folder = tmp_path_factory.mktemp("broken")
    (folder / "nvml.c").write_text(FAKE_NVML)
    for source, name in ((ROOT / "tests/cpp/broken_gpu.cpp", "faults.so"), (folder / "nvml.c", "nvml.so")):
        flags = ["-O2", "-shared", "-Xcompiler=-fPIC", "--cudart=none"]
        subprocess.run(["nvcc", *flags, source, "-o", folder / name], check=True, timeout=120)
    with Ranks("spawn") as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LD_PRELOAD", f"{folder}/faults.so {os.environ.get('LD_PRELOAD', '')}")
            patch.setenv("BROKEN_GPU_NVML", str(folder / "nvml.so"))
            pool.run(4, _start_cuda, "cuda", timeout=120)

        def run(faults, body=_ten, transport="auto"):
            return pool.run(4, body, "cuda", environment=[{"BROKEN_GPU": faults, "YALI_TRANSPORT": transport}] * 4)

        yield run


def _start_cuda(rank, size, device):
    torch.ones(1, device=device).item()


@contextmanager
def warnings_of_yali():
    lines, saved = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as errors:
        os.dup2(errors.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            errors.seek(0)
            sys.stderr.write(text := errors.read())
            lines += [line for line in text.splitlines() if line.startswith("yali: warning")]


def _ten(rank, size, device):
    """Returns the path, its reason and the warnings. A second group must add none."""
    with warnings_of_yali() as warnings:
        for group in (new_group(), None):
            for count in (1, 3_000_000):
                dist.all_reduce(total := torch.full((count,), rank + 1.0, device=device), group=group)
                assert total.eq(size * (size + 1) // 2).all()
        exchange([(torch.full_like(total, rank), (rank + 1) % size)], [(total, (rank - 1) % size)])
        assert total.eq((rank - 1) % size).all()
    cuda = yali_torch.info()["cuda"]
    return cuda["path"], cuda["why"], warnings


def agreed(results):
    ((path, why),) = {(path, why) for path, why, _ in results}
    return path, why, [line for _, _, lines in results for line in lines]


def test_hidden_peers_fall_back_to_host_memory_with_one_warning_and_the_remedy(broken):
    path, why, warnings = agreed(broken("hidden"))
    assert path == "host" and "--gpus-per-node" in why
    assert len(warnings) == 1 and "host memory" in warnings[0] and why in warnings[0]


def test_ranks_that_see_only_their_own_gpu_use_ipc_where_it_works(broken):
    path, _, warnings = agreed(broken("hidden linked"))
    assert (path, warnings) == ("ipc", [])


def test_pcie_peers_write_to_each_other_unless_a_host_bridge_lies_between(broken):
    path, why, warnings = agreed(broken("hidden linked pcie"))
    assert (path, warnings) == ("pcie", []) and "no native atomics" in why
    path, why, _ = agreed(broken("hidden linked pcie far"))
    assert path == "host" and "host bridge" in why


def test_writes_that_vanish_are_detected(broken):
    path, why, _ = agreed(broken("lost_writes"))
    assert path == "host" and "never arrived" in why and "IOMMU" in why


def _refused(rank, size, device):
    with pytest.raises(dist.DistBackendError, match=r"YALI_TRANSPORT=ipc does not work here: .* never arrived"):
        dist.all_reduce(torch.ones(1, device=device))


def test_a_forced_path_that_does_not_work_raises_on_every_rank(broken):
    broken("lost_writes", _refused, "ipc")


def test_without_any_path_the_calls_go_through_nccl(broken):
    path, why, warnings = agreed(broken("no_ipc no_pinning"))
    assert path == ("nccl" if has_bridge(4) else "shared_memory")
    assert "CUDA IPC is of no use" in why and "Nor is host memory" in why
    assert sum("no path" in line for line in warnings) == 1


@pytest.mark.parametrize("transport", ["ipc", "pcie", "host", "nccl"])
def test_a_path_can_be_forced(broken, transport):
    path, why, _ = agreed(broken("", transport=transport))
    assert path == (transport if transport != "nccl" or has_bridge(4) else "shared_memory")
    assert f"YALI_TRANSPORT is {transport}" in why


def _on_every_thread(rank, size, device):
    group, tensor = new_group(), torch.ones(3_000_000, device=device)
    for _ in range(3):
        work = dist.all_reduce(tensor, group=group, async_op=True)
        work.get_future_result().wait()
    dist.barrier(group, async_op=True).wait()
    dist.destroy_process_group(group)
    return _ten(rank, size, device)


def test_no_thread_of_yalis_gets_a_context_on_another_gpu(broken):
    assert agreed(broken("not_gpu_0", _on_every_thread))[0] in ("ipc", "host")


@pytest.mark.skipif(torch.cuda.device_count() > 2, reason="needs ranks that share a GPU")
def test_ranks_that_share_a_gpu_without_mps_get_one_warning():
    _, _, warnings = agreed(mortals.run(3, _ten, "cuda"))
    assert len(warnings) == 1 and "2 ms" in warnings[0] and "nvidia-cuda-mps-control -d" in warnings[0]
