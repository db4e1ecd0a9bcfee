"""What the kernels must do between GPUs, which running them on one GPU cannot show."""

import re
import shutil
import subprocess

import pytest
from programs import ROOT, kept

pytestmark = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")

ORDERED = r"^\s*(?:@\S+ )?((?:atom|red|fence|membar)\.\S+|(?:ld|st)\S*\.(?:volatile|relaxed|acquire|release)\S*)"


@pytest.fixture(scope="module")
def ptx(tmp_path_factory):
    if text := kept("kernels.ptx"):
        return text
    output = tmp_path_factory.mktemp("ptx") / "kernels.ptx"
    flags = ["-std=c++20", "-O3", "-arch=sm_90", "--use_fast_math", f"-I{ROOT}/csrc/include"]
    subprocess.run(["nvcc", *flags, "-ptx", ROOT / "csrc/torch/kernels.cu", "-o", output], check=True, timeout=600)
    return output.read_text()


def kernels(ptx, name):
    return [body for entry, body in re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx, re.DOTALL) if name in entry]


def test_every_signal_has_system_scope(ptx):
    instructions = set(re.findall(ORDERED, ptx, re.MULTILINE))
    # The exceptions take a lock and keep counts among a rank's own blocks.
    for own in ("atom.relaxed.gpu.global.or.b64", "atom.acquire.gpu.global.add.u64", "red.relaxed.gpu.global.add.u64"):
        instructions.remove(own)
    assert instructions
    assert {instruction for instruction in instructions if ".sys" not in instruction} == set()


def test_flash_sends_and_polls_whole_flagged_words(ptx):
    bodies = kernels(ptx, "FlashLane") + kernels(ptx, "uneven") + kernels(ptx, "message")
    assert len(bodies) == 19
    assert all("st.relaxed.sys.global.v2.u64" in body and "ld.relaxed.sys.global.v2.u64" in body for body in bodies)


def test_stream_and_direct_signal_with_release_and_wait_with_acquire(ptx):
    bodies = kernels(ptx, "DirectLane") + kernels(ptx, "uneven") + kernels(ptx, "message")
    assert len(bodies) == 10
    assert all("st.release.sys" in body and "ld.acquire.sys" in body for body in bodies)


def test_no_kernel_traps_or_reads_through_the_incoherent_cache(ptx):
    assert not re.search(r"\btrap\b|ld\.global\S*\.nc\b", ptx)


def test_fast_math_neither_fuses_nor_flushes(ptx):
    assert "add.rn.f32" in ptx
    loose = r"\bfma\.\S*f(?:32|64)|\S*\.ftz\S*|\S*\.approx\S*|\b(?:add|mul)\.f(?:32|64)"
    assert set(re.findall(loose, ptx)) == {"rsqrt.approx.f32"}  # which RMSNorm asks for by name
