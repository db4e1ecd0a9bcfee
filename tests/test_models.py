"""Spin searches every interleaving of the protocols' models, and must find the fault when a safeguard is removed."""

import re
import shutil
import subprocess

import pytest
from programs import ROOT

pytestmark = pytest.mark.skipif(shutil.which("spin") is None, reason="needs Spin (on Debian or Ubuntu, spin)")


def search(model, definitions, folder):
    def run(*command):
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600, check=True).stdout

    run("spin", *(f"-D{name}" for name in definitions), "-a", ROOT / "tests/models" / f"{model}.pml")
    run("cc", "-O1" if "RANKS=3" in definitions else "-O0", "-w", "-DSAFETY", "-DCOLLAPSE", "pan.c", "-o", "pan")
    report = run("./pan", "-m5000000", "-n")
    assert "too small" not in report and "out of memory" not in report, report
    return int(re.search(r"errors: (\d+)", report)[1]), report


@pytest.mark.parametrize(
    ("model", "definitions"), [("lane", ["RANKS=2"]), ("lane", ["RANKS=3"]), ("message_lane", []), ("vote", [])]
)
def test_no_interleaving_loses_data_or_deadlocks(model, definitions, tmp_path):
    errors, report = search(model, definitions, tmp_path)
    assert errors == 0 and "Search not completed" not in report, report


@pytest.mark.parametrize(
    ("model", "removed"),
    [
        ("lane", "WITHOUT_HEARING"),
        ("lane", "WITHOUT_LATER_WAITS"),
        ("lane", "WITHOUT_WIPING"),
        ("message_lane", "WITHOUT_WAITING_FOR_ROOM"),
        ("message_lane", "WITHOUT_WIPING"),
        ("vote", "WITHOUT_STAYING"),
        ("vote", "WITHOUT_ATOMICS"),
        ("vote", "WITHOUT_HEEDING_A_CLOSED_WORD"),
        ("vote", "WITHOUT_PARTING_AFTER_A_VETO"),
    ],
)
def test_every_safeguard_is_needed(model, removed, tmp_path):
    errors, report = search(model, ["RANKS=2", removed], tmp_path)
    assert errors == 1, report
