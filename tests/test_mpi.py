"""init_method="mpi://"."""

import os
import shutil
import subprocess
import sys

import pytest

from yali_torch import _mpi

needs_mpi = pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs Open MPI")

INIT = 'import os, torch, torch.distributed as dist; dist.init_process_group("yali", init_method="mpi://")\n'
REDUCE = """
assert os.environ["LOCAL_RANK"] == os.environ["RANK"] == str(dist.get_rank())
dist.all_reduce(tensor := torch.tensor(dist.get_rank() + 1), group=dist.new_group())
os.write(1, f"{int(tensor)}\\n".encode())
"""
MPI4PY = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2\n"


def mpirun(ranks, program):
    environment = {name: value for name, value in os.environ.items() if name not in ("MASTER_ADDR", "RANK")}
    command = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--timeout", "120", "-n", str(ranks)]
    return subprocess.Popen([*command, sys.executable, "-c", program], stdout=subprocess.PIPE, env=environment)


def results(job):
    output, _ = job.communicate(timeout=150)
    assert job.returncode == 0
    return [int(line) for line in output.split()]


@needs_mpi
def test_two_jobs_run_side_by_side_without_an_address():
    jobs = [mpirun(ranks, INIT + REDUCE) for ranks in (4, 2)]
    assert [results(job) for job in jobs] == [[10] * 4, [3] * 2]


@needs_mpi
@pytest.mark.parametrize("program", [MPI4PY + INIT + REDUCE + MPI4PY, INIT + MPI4PY + REDUCE], ids=["before", "after"])
def test_mpi4py_may_be_imported(program):
    pytest.importorskip("mpi4py")
    assert results(mpirun(2, program)) == [3, 3]


@needs_mpi
def test_an_exception_on_one_rank_ends_the_job():
    job = mpirun(2, INIT + "assert dist.get_rank() == 0\ndist.barrier()")
    job.communicate(timeout=100)
    assert job.returncode == 1


@needs_mpi
@pytest.mark.parametrize("start", [INIT, MPI4PY + INIT], ids=["yali", "mpi4py"])
def test_a_rank_that_exits_is_named_at_once_whoever_finalises_mpi(start):
    pytest.importorskip("mpi4py")
    program = """
if dist.get_rank() == 1:
    raise SystemExit(3)
try:
    dist.all_reduce(torch.ones(1))
except dist.DistBackendError as error:
    print(error, flush=True)
"""
    job = mpirun(2, start + program)
    assert b"rank 1 has destroyed the group or exited" in job.communicate(timeout=100)[0]
    assert job.returncode == 3


def test_without_a_library_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(_mpi, "_OPEN_MPI", ["libabsent.so"])
    monkeypatch.setattr(_mpi, "_MPICH", [])
    with pytest.raises(RuntimeError, match=r"libabsent\.so can be loaded\. Install Open MPI"):
        next(_mpi.rendezvous(None))
