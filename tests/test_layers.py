"""Includes point one way; docs/architecture.md has the layers."""

import re

import pytest
from programs import ROOT

ENGINE = ROOT / "csrc/include/yali"
LAYERS = ["core", "os", "protocol", "control", "cpu", "cuda", "net", "comm", "device.cuh", "ops", "yali.hpp", "mpi.hpp"]
# A front end turns its own arguments into calls, and so has no use for lanes, kernels or executors.
CLOSED_TO_FRONT_ENDS = re.compile(r"protocol/|cpu/|cuda/(device|host)/|comm/(router|connections)")


def includes(text):
    return re.findall(r'^\s*#\s*include ["<]([^">]+)[">]', text, re.MULTILINE)


def faults(path, text):
    """`path` is relative to the engine's folder."""
    own = LAYERS.index(path.split("/")[0])
    for name in includes(text):
        is_upwards = name.startswith("yali/") and LAYERS.index(name.split("/")[1]) > own
        if is_upwards or ".." in name or re.match(r"torch/|ATen/|c10/|pybind11/", name):
            yield f"{path} includes {name}"
    yield from (f"{path} includes {name}" for name in re.findall(r'#\s*include "(?!yali/)([^"]+)"', text))


def test_each_folder_includes_only_those_below_it():
    files = [path for path in ENGINE.rglob("*") if path.is_file()]
    assert len(files) > 50
    assert [fault for path in files for fault in faults(path.relative_to(ENGINE).as_posix(), path.read_text())] == []


def test_the_check_finds_an_include_that_points_up():
    assert list(faults("cpu/lane.hpp", '#include "yali/core/call.hpp"\n#include "yali/net/net.hpp"')) == [
        "cpu/lane.hpp includes yali/net/net.hpp"
    ]


@pytest.mark.parametrize("front_end", ["torch", "nccl"])
def test_a_front_end_stays_above_the_communicator(front_end):
    used = {name for path in (ROOT / "csrc" / front_end).iterdir() for name in includes(path.read_text())}
    assert "yali/comm/communicator.hpp" in used
    assert [name for name in used if name.startswith("yali/") and CLOSED_TO_FRONT_ENDS.search(name)] == []
