"""PyTorch's flight recorder and profiler, and the duration of a Work."""

import json
import pickle
import re
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from programs import python, torchrun
from ranks import new_group, settle, store
from torch._C import _distributed_c10d as c10d

has_recorder = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="PyTorch attaches its flight recorder from 2.16 on"
)


def recorded(group):
    dump = pickle.loads(c10d._dump_fr_trace(includeStackTraces=False, backend="yali"))
    entries = [entry for entry in dump["entries"] if entry["process_group"][0] == group.group_name]
    return entries, dump["pg_status"][str(entries[-1]["pg_id"])]


def _states(rank, size, device):
    c10d._reset_fr_trace(backend="yali")
    group, data, peer = new_group(), torch.ones(4, device=device), 1 - rank
    group._enable_collectives_timing()
    dist.all_reduce(data, group=group)
    dist.broadcast(data, 0, group=group, async_op=True).wait()
    dist.send(data, peer, group) if rank == 0 else dist.recv(data, peer, group)
    with dist._coalescing_manager(group, data.device):
        dist.isend(data, peer, group)
        dist.irecv(data.clone(), peer, group)
    dist.barrier(group)
    if rank == 1:
        store().wait(["dumped"])
    work = dist.all_reduce(data, group=group, async_op=True)
    time.sleep(0.2)
    entries, status = recorded(group)
    store().set("dumped", "")
    work.wait()
    return entries, status


@has_recorder
def test_the_recorder_shows_ended_calls_as_completed_and_a_stuck_one_as_not(ranks, device):
    (*ended, stuck), status = ranks.run(2, _states, device)[0]
    assert [(entry["state"], entry["retired"]) for entry in ended] == [("completed", True)] * 6
    assert all(entry["duration_ms"] > 0 for entry in ended)
    assert (stuck["state"], stuck["retired"]) == ("scheduled", False)
    assert status["last_completed_collective"] == ended[-1]["op_id"] < status["last_enqueued_collective"]


STUCK = """
import os, time, torch, torch.distributed as dist
from datetime import timedelta

dist.init_process_group("yali", timeout=timedelta(seconds=60))
for step in range(3):
    dist.all_reduce(torch.ones(5))
dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=1))
if dist.get_rank() == 1:
    time.sleep(60)
dist.broadcast(torch.ones(7), 0)
"""


@has_recorder
def test_every_rank_dumps_on_a_failure_and_the_analyser_names_the_absent_one(tmp_path, monkeypatch):
    (tmp_path / "stuck.py").write_text(STUCK)
    (dumps := tmp_path / "dumps").mkdir()
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", f"{dumps}/rank_")
    monkeypatch.delenv("TORCH_FR_DUMP_ON_TIMEOUT")
    torchrun(3, tmp_path / "stuck.py", succeeds=False)
    assert sorted(path.name for path in dumps.iterdir()) == ["rank_0", "rank_1", "rank_2"]
    result = python("-m", "torch.distributed.flight_recorder.fr_trace", dumps, "--prefix", "rank_")
    report = result.stdout + result.stderr
    assert re.findall(r"collective: (.*)\nmissing ranks: (.*)", report) == [("yali:broadcast", "{1}")], report


def _profiled(rank, size, device, folder):
    group = dist.new_group([0, 2], timedelta(seconds=20), group_desc="evens")
    if rank == 1:
        return None
    data = torch.ones(6, device=device)
    dist.all_reduce(data, group=group)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        work = dist.all_reduce(data, group=group, async_op=True)
        work.wait()
        dist.all_gather_into_tensor(data, data[:3].clone(), group)
    profile.export_chrome_trace(str(path := folder / f"{rank}.json"))
    events = json.loads(path.read_text())["traceEvents"]
    return [event["args"] for event in events if event["name"] == "record_param_comms"], group.group_name


def test_profiler_events_carry_the_group_and_the_sequence_number(ranks, device, tmp_path):
    (reduce, gather), name = ranks.run(3, _profiled, device, tmp_path)[2]
    expected = {"Process Group Name": name, "Process Group Description": "evens", "Process Group Ranks": "[0, 2]"}
    assert expected.items() <= reduce.items() and reduce["Group size"] == 2
    keys = ["Collective name", "In msg nelems", "Out msg nelems"]
    assert [[event[key] for key in keys] for event in (reduce, gather)] == [
        ["allreduce", 6, 6],
        ["_allgather_base", 3, 6],
    ]
    if torch.__version__ >= "2.16":
        assert (reduce["Seq"], gather["Seq"]) == (2, 3)


def _timed(rank, size, device):
    data = torch.ones(4, device=device)
    untimed = dist.all_reduce(data, async_op=True)
    untimed.wait()
    settle(device)
    if device == "cuda":
        with pytest.raises(RuntimeError, match="TORCH_NCCL_ENABLE_TIMING"):
            untimed._get_duration()
    dist.group.WORLD._enable_collectives_timing()
    if rank == 1:
        store().wait(["asked"])
        time.sleep(0.3)
    work = dist.all_reduce(data, async_op=True)
    if rank == 0:
        with pytest.raises(RuntimeError, match="once it has ended"):
            work._get_duration()
        store().set("asked", "")
    work.wait()
    settle(device)
    return work._get_duration()


def test_work_reports_its_duration(ranks, device):
    early, late = ranks.run(2, _timed, device)
    assert early > 250 and 0 < late < early
