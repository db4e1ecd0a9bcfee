"""tools/report.py, whose own steps need a GPU."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import launch
import pytest
import torch
from programs import ROOT

tool = SimpleNamespace(**runpy.run_path(str(ROOT / "tools" / "report.py")))


def test_the_report_goes_on_after_a_step_that_fails_is_absent_or_hangs(tmp_path):
    plan = [
        tool.Step("fails", ["sh", "-c", "echo $((6 * 7)) is wrong >&2; exit 3"]),
        tool.Step("absent", [str(tmp_path / "absent")]),
        tool.Step("hangs", ["sleep", "600"]),
        tool.Step("passes", ["sh", "-c", "echo $FIGURE GB/s"], {"FIGURE": "12"}),
    ]
    assert not tool.run_all(plan, ["The heading."], tmp_path, 1)
    report = (tmp_path / "report.md").read_text()
    for part in ("status 3", "42 is wrong", "did not start", "did not end within 1 s", "| passes | passed", "12 GB/s"):
        assert part in report
    assert "Unfinished" not in report and (tmp_path / "passes.txt").read_text() == "12 GB/s\n"
    assert tool.run_all(plan[-1:], [], tmp_path, 60)


def test_the_report_says_which_ranks_share_a_gpu():
    def heading(ranks, gpus):
        return " ".join(tool.describe(SimpleNamespace(ranks=ranks, quick=False), gpus))

    assert "At 2 ranks, the **ranks share one GPU**" in heading([2], 1) and "ranks have" not in heading([2], 1)
    assert "2, 4, 8 ranks have **one GPU per rank**" in heading([2, 4, 8], 8) and "share" not in heading([2, 4, 8], 8)


class Launched(Exception):
    pass


@pytest.mark.parametrize(("options", "ranks"), [([], [2, 4, 8]), (["--quick"], [2])], ids=["whole", "quick"])
def test_the_benchmarks_accept_the_options_that_they_are_given(tmp_path, monkeypatch, options, ranks):
    (nccl := tmp_path / "libnccl.so.2").touch()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(launch, "run_ranks", run_ranks := mock.Mock(side_effect=Launched))
    monkeypatch.setattr(sys, "argv", ["report.py", *options, "--nccl", str(nccl), "--out", str(tmp_path)])
    steps = list(tool.benchmarks(tool.parse_arguments(8)))
    for step in steps:
        monkeypatch.setattr(sys, "argv", step.command[1:])
        with mock.patch.dict("os.environ"), pytest.raises(Launched):
            runpy.run_path(str(ROOT / step.command[1]), run_name="__main__")
    given = [call.args[0] for call in run_ranks.call_args_list]
    assert given and [(each.ranks, each.nccl, each.out) for each in given] == [
        (ranks, nccl, tmp_path / step.name) for step in steps
    ]
