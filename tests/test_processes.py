"""What shows only in a process of its own: registration, a damaged install, namespaces and exit."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from programs import ROOT, python, torchrun

ONE_RANK = """
import sys, torch, torch.distributed as dist
assert "yali_torch" not in sys.modules
print("torch imported")
dist.init_process_group("yali", store=dist.HashStore(), rank=0, world_size=1)
"""


@pytest.fixture
def installed(tmp_path):
    """A copy of the package that a program run in its parent folder finds first."""
    return shutil.copytree(ROOT / "yali_torch", tmp_path / "yali_torch")


def change_record(package, **changes):
    record = package / "_build.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | changes))


DAMAGES = {
    "other torch": (lambda package: change_record(package, torch="2.9.1+cu128"), "built for PyTorch 2.9.1+cu128"),
    "bad library": (lambda package: [file.write_text("") for file in package.glob("*.so")], "does not load"),
    "no record": (lambda package: (package / "_build.json").unlink(), "is not built"),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_a_damaged_install_spares_import_torch_and_says_how_to_rebuild(installed, name):
    damage, message = DAMAGES[name]
    damage(installed)
    result = python("-c", ONE_RANK, cwd=installed.parent, succeeds=False)
    assert result.stdout == "torch imported\n"
    for part in ("ImportError", message, f"is PyTorch {torch.__version__}", "pip install --no-build-isolation"):
        assert part in result.stderr


@pytest.mark.gpu
def test_a_build_without_kernels_says_how_to_get_them(installed):
    change_record(installed, why_no_cuda="nvcc was not found")
    program = ONE_RANK + "dist.all_reduce(torch.ones(1)); print('cpu works'); dist.all_reduce(torch.ones(1).cuda())"
    result = python("-c", program, cwd=installed.parent, succeeds=False)
    assert "cpu works" in result.stdout
    assert "no CUDA kernels, because nvcc was not found" in result.stderr and "pip install" in result.stderr


def test_importing_the_package_registers_it_when_autoload_is_off():
    program = "import yali_torch, torch.distributed as dist; assert 'yali' in dist.Backend.backend_list"
    python("-c", program, env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})


def test_a_program_that_never_destroys_its_group_exits_cleanly(device, tmp_path):
    script = tmp_path / "forgetful.py"
    script.write_text(f"""
import torch, torch.distributed as dist
dist.init_process_group("yali")
if "{device}" == "cuda":
    torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
dist.all_reduce(torch.ones(10, device="{device}"))
for _ in range(20):
    dist.all_reduce(torch.ones(1_000_000, device="{device}"), async_op=True).get_future().then(lambda done: None)
""")
    assert "yali" not in torchrun(2, script).stderr


def test_an_error_that_nothing_raised_is_logged_and_fails_the_program(device, tmp_path):
    program = f"""
import sys, time, datetime, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("yali", "file://{tmp_path}/store", datetime.timedelta(seconds=60), 2, rank)
dist.all_reduce(torch.ones(1, device="{device}"))
work = dist.all_reduce(torch.ones(1 + rank, device="{device}"), async_op=True)
while not work.is_completed():
    time.sleep(0.01)
if rank == 1:
    try:
        work.wait()
    except dist.DistBackendError:
        pass
"""
    commands = [[sys.executable, "-c", program, str(rank)] for rank in range(2)]
    careless, careful = (subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for command in commands)
    assert "rank 1 called all_reduce(2 x float32" in careless.communicate(timeout=120)[1]
    careful.communicate(timeout=120)
    assert (careless.returncode, careful.returncode) == (1, 0)


@pytest.mark.parametrize("loses_a_collective", [False, True])
def test_a_forgotten_receive_is_no_error_and_excuses_no_other(loses_a_collective, tmp_path):
    program = f"""
import sys, time, datetime, torch, torch.distributed as dist
rank = int(sys.argv[1])
dist.init_process_group("yali", "file://{tmp_path}/store", datetime.timedelta(seconds=60), 2, rank)
dist.barrier()
if rank == 0:
    work = dist.irecv(torch.ones(1), 1)
    while not work.is_completed():
        time.sleep(0.01)
    time.sleep(0.2)
    if {loses_a_collective}:
        dist.all_reduce(torch.ones(1), async_op=True)
"""
    processes = [subprocess.Popen([sys.executable, "-c", program, str(rank)]) for rank in range(2)]
    assert [process.wait(timeout=120) for process in processes] == [int(loses_a_collective), 0]


def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path):
    script = tmp_path / "unlucky.py"
    script.write_text("""
import os, torch, torch.distributed as dist
dist.init_process_group("yali")
dist.all_reduce(total := torch.ones(1))
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dist.get_rank() == 1:
    os.kill(os.getpid(), 9)
dist.all_reduce(total)
os.write(1, f"total {total.item()}\\n".encode())
""")
    assert torchrun(2, "--max-restarts=1", script).stdout.splitlines() == ["total 4.0"] * 2


FORK_BESIDE_A_HELD_LOCK = """
import ctypes, multiprocessing
preloaded = ctypes.CDLL(None)
preloaded.hold_next_lock()
while not preloaded.is_lock_held():
    dist.all_reduce(torch.ones(1), async_op=True)  # Yali's thread takes the GIL to drop the tensor
child = multiprocessing.get_context("fork").Process(target=print, args=["the child runs"])
child.start()
preloaded.let_lock_go()
child.join(20)
child.kill()
dist.destroy_process_group()
"""


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="this Python frees its own locks in a forked child")
def test_a_child_forked_while_yalis_thread_takes_the_gil_runs(tmp_path):
    library = tmp_path / "held_lock.so"
    compile_it = ["g++", "-std=c++20", "-shared", "-fPIC", ROOT / "tests/cpp/held_lock.cpp", "-o", library, "-ldl"]
    subprocess.run(compile_it, check=True, timeout=120)
    result = python("-c", ONE_RANK + FORK_BESIDE_A_HELD_LOCK, env={**os.environ, "LD_PRELOAD": str(library)})
    assert "the child runs" in result.stdout
