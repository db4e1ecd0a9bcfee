"""`python -m yali_torch doctor`."""

import json
import os
import shutil

import pytest
import torch
from programs import ROOT, python

from yali_torch._doctor import children, gpus, install, trial

REBUILD = "pip install --no-build-isolation --no-deps"
WITHOUT_GPUS = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def doctor(*arguments, env=WITHOUT_GPUS, **options):
    return python("-m", "yali_torch", "doctor", *arguments, env=env, **options).stdout


def findings(*, succeeds=True, **options):
    report = json.loads(doctor("--json", succeeds=succeeds, **options))
    assert report["healthy"] == succeeds
    return {finding["check"]: finding for finding in report["findings"]}


def assert_trial_ran(finding, device):
    facts = finding["facts"]
    assert facts["yali"]["info"][device]["why"] in finding["summary"] and "times as fast" in finding["summary"]
    ours, theirs = ([time["bytes"] for time in facts[name]["times"] if time["us"] > 0] for name in ("yali", "peer"))
    assert ours == theirs and len(ours) == 2


@pytest.fixture
def installed(tmp_path):
    """A copy of the package that a program run in its parent folder finds first."""
    return shutil.copytree(ROOT / "yali_torch", tmp_path / "yali_torch")


def test_a_healthy_machine_passes_with_notes_on_what_is_optional():
    found = findings(env={**WITHOUT_GPUS, "YALI_MAX_BLOKS": "4", "SOME_TOKEN": "a secret"})
    assert list(found) == ["versions", "build", "GPUs", "shared memory", "MPI", "variables", "CPU allreduce"]
    assert [found[check]["status"] for check in ("GPUs", "variables", "CPU allreduce")] == ["note", "note", "ok"]
    assert found["variables"]["remedy"] == "Did you mean YALI_MAX_BLOCKS?"
    assert torch.__version__ in found["versions"]["summary"] and "a secret" not in json.dumps(found)
    assert_trial_ran(found["CPU allreduce"], "cpu")


@pytest.mark.gpu
def test_the_gpus_are_tried_too():
    found = findings(env=os.environ)
    assert len(found["GPUs"]["facts"]["devices"]) == torch.cuda.device_count()
    assert {"peer access", "MPS"} <= set(found)
    assert found["GPU allreduce"]["facts"]["ranks"] == max(2, min(8, torch.cuda.device_count()))
    assert_trial_ran(found["GPU allreduce"], "cuda")


def test_a_build_for_another_pytorch_gets_the_command_that_rebuilds_it(installed):
    (installed / "_build.json").write_text(json.dumps({"torch": "2.9.1", "why_no_cuda": ""}))
    text = doctor(cwd=installed.parent, succeeds=False)
    assert "built for PyTorch 2.9.1" in text and text.count(REBUILD) == 1 and "1 problem found" in text


def test_an_extension_that_crashes_as_it_loads_does_not_take_the_doctor_with_it(installed):
    for library in installed.glob("*.so"):
        os.truncate(library, library.stat().st_size // 8)
    found = findings(cwd=installed.parent, succeeds=False)
    assert [check for check, finding in found.items() if finding["status"] == "problem"] == ["build"]
    assert REBUILD in found["build"]["remedy"]


def test_another_program_that_is_run_as_a_module_still_gets_the_real_import(installed):
    (installed / "_extension.py").write_text("raise ImportError('damaged')")
    program = installed.with_name("program")
    program.mkdir()
    (program / "__init__.py").write_text("import yali_torch")
    (program / "__main__.py").touch()
    assert "damaged" in python("-m", "program", "yali_torch", cwd=installed.parent, succeeds=False).stderr


def test_a_malformed_variable_is_named():
    finding = findings(env={**WITHOUT_GPUS, "YALI_CPU_THREADS": "many"}, succeeds=False)["variables"]
    assert (finding["status"], finding["remedy"]) == ("problem", "Correct or unset YALI_CPU_THREADS.")
    assert 'not "many"' in finding["summary"]


@pytest.mark.parametrize(
    ("rank", "seconds", "words"),
    [
        ("import time; time.sleep(600)", 0.5, "rank 0 did not finish within 0.5 s"),
        ("import os, sys, time; os.kill(os.getpid(), 9) if sys.argv[2] == '1' else time.sleep(600)", 60, "rank 1 was"),
        ("raise RuntimeError('out of memory')", 60, "RuntimeError: out of memory"),
    ],
    ids=["hangs", "is killed", "raises"],
)
def test_a_trial_whose_rank_fails_is_a_problem(tmp_path, monkeypatch, rank, seconds, words):
    package = tmp_path / "yali_torch"
    (package / "_doctor").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "_doctor" / "rank.py").write_text(rank)
    monkeypatch.chdir(tmp_path)
    (finding,) = trial.cpu_trial({"gloo": True}, seconds)
    assert finding.status == "problem" and words in finding.summary and finding.remedy


@pytest.mark.parametrize(
    ("no_access", "no_atomics", "status", "words"),
    [
        ([], [], "ok", "Every pair"),
        ([[0, 2], [2, 0]], [[0, 2], [2, 0]], "note", "no peer access: 0-2."),
        ([], [[2, 1]], "note", "without native atomics, as over PCIe: 1-2."),
    ],
)
def test_gpus_without_a_fast_link_are_named(no_access, no_atomics, status, words):
    devices = [{"name": "A100", "architecture": "sm_80", "memory_bytes": 40 << 30}] * 3
    survey = {"devices": devices, "without_peer_access": no_access, "without_native_atomics": no_atomics}
    listed, links, _ = gpus.findings(survey, {"cuda": "13.0"})
    assert listed.summary == "3 x A100 (sm_80, 40 GiB)" and links.status == status and words in links.summary


def test_a_build_without_kernels_is_a_problem_only_beside_a_gpu():
    build = {"version": "1", "file": "/a/_C.so", "cuda_refusal": "yali: nvcc was not found"}
    alone, beside = (install.build(build, {"finds_yali": True}, has_gpus) for has_gpus in (False, True))
    assert (alone.status, beside.status) == ("ok", "problem") and "nvcc was not found" in beside.summary


def test_the_system_programs_are_asked_without_what_is_preloaded_for_python(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", "libm.so.6")
    assert children.output_of("sh", "-c", 'echo "[$LD_PRELOAD]"') == "[]"
