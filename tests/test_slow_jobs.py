"""Stragglers and the timeline. tests/cpp/stragglers_test.cpp has the limits of the first."""

import json
import os
import re
import time

import mortals
import pytest
import stragglers
import torch
import torch.distributed as dist
from programs import python
from ranks import new_group, on_islands
from stalls import own_job

import yali_torch
from yali_torch._status import describe, read_jobs


def test_a_slow_rank_is_named_and_not_those_that_it_holds_up(ranks, device):
    *rows, (named, job) = stragglers.run(ranks, device, 3, 1, 0.02, replays=device == "cuda")
    assert 3 in named and job["stragglers"] == [3]
    line = r"rank 3 \(pid \d+\) is persistently last: the others have waited for it \d+% of the last \d+ s"
    assert any(re.fullmatch(line, text) for text in list(describe(job))[-2:])
    assert list(rows[2]["stragglers"]) == [1] and 0.3 < rows[2]["stragglers"][1] < 0.6
    assert rows[2]["awaited_seconds"][1] > 1 > rows[2]["awaited_seconds"][0]


def _one_stall(rank, size, device):
    time.sleep(0.5 * rank)
    dist.barrier()
    time.sleep(0.3 * rank)
    dist.barrier()
    time.sleep(0.3)
    return yali_torch.info()


def test_a_single_stall_is_counted_but_makes_no_straggler(ranks):
    for info in ranks.run(2, _one_stall):
        assert info["awaited_seconds"][1] > 0.25 > info["awaited_seconds"][0] and info["stragglers"] == {}


def _across(rank, size, device):
    dist.barrier()
    time.sleep(0.5 * (rank == 3))
    dist.barrier()
    time.sleep(0.2)
    text = "\n".join(describe(own_job(read_jobs())))
    dist.barrier()
    return yali_torch.info(), text


def test_a_wait_for_another_island_is_not_put_down_to_a_mate(ranks):
    (first, text), _, (third, _), _ = ranks.run(4, _across, environment=on_islands("aabb"))
    assert first["seconds_for_other_islands"] > 0.4 > max(first["awaited_seconds"].values())
    assert list(third["awaited_seconds"]) == [2, 3] and third["awaited_seconds"][3] > 0.4
    assert re.search(r"CPU calls have waited [\d.]+ s for other islands", text)


def _traced(rank, size, device, path):
    data = torch.ones(3, device=device)
    calls = [lambda: dist.all_reduce(data), lambda: dist.send(data, 0) if rank == 1 else dist.recv(data, 1)]
    for _ in range(1500):  # more than a history holds
        dist.broadcast(data, 0)
    for delay in (0, 0.3):
        for call in calls:
            data[0].item()
            time.sleep(delay * rank)
            started = time.monotonic()
            call()
    data[0].item()
    if rank == 1:
        time.sleep(0.5)
        python("-m", "yali_torch", "status", "--trace", path)
    dist.reduce(data, 0)
    data[0].item()
    return f"rank {rank} (pid {os.getpid()})", started


def test_the_timeline_has_all_ranks_on_one_clock_and_tells_waiting_from_moving(ranks, device, tmp_path):
    (receiver, _), (sender, sent_at) = ranks.run(2, _traced, device, tmp_path / "a trace.json")
    events = json.loads((tmp_path / "a trace.json").read_text())["traceEvents"]
    processes = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    pids = [processes[receiver], processes[sender]]
    events = [event for event in events if event["pid"] in pids]

    def last(rank, name):
        own = [event for event in events if event["pid"] == pids[rank] and event["name"] == name]
        return max(own, key=lambda event: event["ts"])

    def within(call):
        row = [event for event in events if event["ph"] == "X" and event["tid"] == call["tid"] and event is not call]
        return {event["name"]: event["dur"] for event in row if 0 <= event["ts"] - call["ts"] < call["dur"]}

    early, late = (last(rank, "all_reduce(3 x float32, sum)") for rank in (0, 1))
    assert within(early)["waiting for rank 1"] > 2e5 > within(early)["moving data"] and late["dur"] < 1e5
    assert early["ts"] + early["dur"] == pytest.approx(late["ts"] + late["dur"], abs=1e5)
    assert last(1, "a send of 12 bytes")["ts"] == pytest.approx(sent_at * 1e6, abs=1e5)
    assert within(last(0, "a receive of 12 bytes"))["waiting for rank 1"] > 2e5
    assert list(within(last(0, "reduce(3 x float32, sum, root 0), not ended"))) == ["waiting for rank 1"]
    assert 1 < sum(event["name"].startswith("broadcast") for event in events) <= 2 * 1024


def _unwritable(rank, size, device, path):
    return python("-m", "yali_torch", "status", "--trace", path, succeeds=False).stderr


def test_a_trace_that_cannot_be_written_says_why(ranks, tmp_path):
    path = tmp_path / "absent" / "trace.json"
    assert ranks.run(1, _unwritable, "cpu", path) == [
        f"yali: cannot write the trace to {path}: No such file or directory\n"
    ]


def _crossed(rank, size, device):
    groups, data = [new_group(), new_group()], [torch.ones(4, device=device) for _ in range(2)]
    for group in groups:
        dist.all_reduce(data[0].clone(), group=group)
    works = []
    for index in (rank, 1 - rank):
        works.append(dist.all_reduce(data[index], group=groups[index], async_op=True))
        time.sleep(0.5)
    for work in works:
        work.wait()
    return torch.cat(data).tolist()


@pytest.mark.gpu
def test_fetching_a_history_holds_up_no_call_in_the_same_hardware_queue():
    environment = [{"CUDA_DEVICE_MAX_CONNECTIONS": "1"}] * 2
    assert mortals.run(2, _crossed, "cuda", environment=environment) == [[2.0] * 8] * 2
