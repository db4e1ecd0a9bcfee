"""`yali status`, the warning of a long wait, and the same line in a timeout."""

import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time

import mortals
import pytest
import stalls
import torch
import torch.distributed as dist
from programs import python
from ranks import new_group, on_islands, store

from yali_torch._status import describe, read_jobs


def test_the_cause_of_a_stall_is_named(device):
    assert len(stalls.run(device, range(9))) == 9


def _table(rank, size, device):
    dist.all_reduce(torch.ones(3))
    if rank == 0:
        stalls.await_diagnosis(lambda job: job["causes"] == [0] and job["groups"][0]["ranks"][1]["waits"])
        text = python("-m", "yali_torch", "status").stdout
    dist.broadcast(torch.ones(5, dtype=torch.int32), 0)
    return text if rank == 0 else os.getpid()


def test_the_table_has_each_ranks_call_and_ends_with_the_cause(ranks):
    text, pid = ranks.run(2, _table)
    assert "job of 2 ranks: " in text and "\n  group [0, 1]\n" in text
    assert re.search(r"rank 0 +pid \d+ .*, after CPU call 1, all_reduce\(3 x float32, sum\)\n", text), text
    waiting = r"in broadcast\(5 x int32, root 0\) for [\d.]+ s, waiting for rank 0"
    assert re.search(rf"rank 1 +pid {pid} +awaited [\d.]+ s +{waiting}\n", text), text
    assert re.search(r"\nrank 0 \(pid \d+\) has made no call for [\d.]+ s; rank 1 waits for it\n$", text), text


def _healthy(rank, size, device):
    """The ranks take turns to be late, so that each has only just been waiting for the other."""
    if rank == 2:
        jobs = []
        while not store().check(["done"]):
            jobs += read_jobs()
            time.sleep(0.01)
        return [job["deadlock"] for job in jobs]
    for turn in range(8):
        time.sleep(0.25 * (rank == turn % 2))
        dist.send(torch.ones(1), 1 - rank) if rank == turn % 2 else dist.recv(torch.ones(1), 1 - rank)
    store().set("done", "")


def test_ranks_that_take_turns_are_no_deadlock(ranks):
    cycles = ranks.run(3, _healthy)[2]
    assert len(cycles) > 10 and not any(cycles)


def _late(rank, size, device, step, line):
    if step != "first call":
        dist.barrier()
    if rank == 0:
        stalls.await_diagnosis(lambda job: re.fullmatch(line, job["diagnosis"]))
    new_group() if step == "new group" else dist.barrier()


LATE = r"rank 0 \(pid \d+\) has made no call for [\d.]+ s; "


@pytest.mark.parametrize("step", ["first call", "new group"])
def test_a_wait_in_set_up_counts_too(ranks, step):
    ranks.run(3, _late, "cpu", step, LATE + "ranks 1 and 2 wait for it")


def _locked_store(rank, size, device, step, seen):
    """Rank 0 holds the store's lock, and has no part in the set-up. Rank 3 looks on."""
    pair, pids = new_group([1, 2]), [None] * size
    dist.all_gather_object(pids, os.getpid())
    with open(store().underlying_store.path) as file:
        if rank == 0:
            fcntl.flock(file, fcntl.LOCK_EX)
        dist.barrier()
        if rank in (1, 2):
            dist.barrier(pair) if step == "first call" else dist.new_group([1, 2], use_local_synchronization=True)
        if rank == 3:
            try:
                waiters = "; ranks 1 and 2 wait for it"
                job = stalls.await_diagnosis(lambda job: job["diagnosis"] == "the store does not answer" + waiters)
                assert job["causes"] == ["store"] and "\n".join(describe(job)).count("waiting for the store") == 2
                os.kill(pids[0], signal.SIGSTOP)
                stalls.await_diagnosis(lambda job: job["diagnosis"] == f"rank 0 (pid {pids[0]}) is stopped{waiters}")
            finally:
                os.kill(pids[0], signal.SIGCONT)
                seen.touch()
        while rank == 0 and not seen.exists():
            time.sleep(0.05)
    dist.barrier()


@pytest.mark.parametrize("step", ["first call", "new group"])
def test_a_set_up_that_is_blocked_in_the_store_shows(tmp_path, step):
    mortals.run(4, _locked_store, "cpu", step, tmp_path / "seen")


def _across(rank, size, device):
    dist.barrier()
    if rank == 3:
        late = LATE.replace("0", "3") + "rank 2 waits for it"
        stalls.await_diagnosis(lambda job: re.fullmatch(late, job["diagnosis"]))
        far, deadline = "ranks 2 and 3 are on another island; ranks 0 and 1 wait for them", time.monotonic() + 15
        while far not in (lines := [job["diagnosis"] for job in read_jobs()]):
            assert time.monotonic() < deadline, lines
    dist.barrier()


def test_each_island_tells_what_it_knows(ranks):
    ranks.run(4, _across, environment=on_islands("aabb"))


def _long_wait(rank, size, device):
    pairs = [new_group([0, 1]), new_group([1, 2]), new_group([2, 3])]
    with tempfile.TemporaryFile() as log:
        kept = os.dup(2)
        os.dup2(log.fileno(), 2)
        time.sleep(3.5 if rank == 0 else 0)
        for pair in pairs[max(0, rank - 1) : rank + 1]:
            dist.all_reduce(torch.ones(1), group=pair)
        os.dup2(kept, 2)
        os.close(kept)
        log.seek(0)
        return log.read().decode()


def test_a_long_wait_speaks_up_once_for_the_whole_job(ranks):
    logs = "".join(ranks.run(4, _long_wait, environment=[{"YALI_WARN_AFTER": " 1 "}] * 4))
    assert re.fullmatch(f"yali: warning: a long wait: {LATE}ranks 1, 2 and 3 wait for it\n", logs), logs


def _timeout(rank, size, device):
    patient, hasty = new_group([0, 1]), new_group([1, 2], timeout=2)
    for group in [patient] * (rank < 2) + [hasty] * (rank > 0):
        dist.barrier(group)
    if rank == 2:
        with pytest.raises(dist.DistError, match=f"waiting for rank 0 .* In the whole job, {LATE}ranks 1 and 2 wait"):
            dist.barrier(hasty)
        store().set("timed out", "")
        return
    if rank == 0:
        store().wait(["timed out"])
    dist.barrier(patient)


def test_a_timeout_follows_the_wait_to_its_cause(ranks):
    ranks.run(3, _timeout)


def _as_another_user(rank, size, device):
    """The first rank's process holds the group's page."""
    seen = [len(read_jobs())]
    if rank == 1:
        os.seteuid(65534)
        seen.append(len(read_jobs()))
        os.seteuid(0)
    dist.barrier()
    return seen


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_sees_nothing():
    as_owner, as_other = mortals.run(2, _as_another_user)[1]
    assert as_owner > 0 and as_other == 0


def test_a_command_stays_text():
    job = {"command": ["train", "a b\033[2J\n"], "groups": [{"size": 1, "ranks": [], "failed": False}], "diagnosis": ""}
    assert next(describe(job)) == r"job of 1 ranks: train 'a b\x1b[2J\n'"


def test_watching_goes_on_until_ctrl_c():
    command = [sys.executable, "-m", "yali_torch", "status", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        reports = [json.loads(watcher.stdout.readline()) for _ in range(2)]
        watcher.send_signal(signal.SIGINT)
        assert watcher.communicate(timeout=20)[1] == b"" and all(isinstance(report, list) for report in reports)
