"""A program's .cu and .cpp files share the library's inline functions, so both must lay out a lambda's captures alike.

g++ captures an implicit `this` after the arguments of the call that needs it. nvcc rewrites that call with `this->`,
which captures it first. The linker then pairs one file's closure with the other's body. `[&, this]` settles the order.
"""

import collections
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from programs import ROOT, kept

pytestmark = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def captures_at(text, start):
    depth, names = 0, []
    for token in re.compile(r"[{}]|\.__(\w+)=(?:\((?:const )?struct (\w+) \*)?").finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            break
        if depth == 1 and token[1]:
            names.append(f"this {token[2]}" if token[1] == "this" else token[1])
    return tuple(names)


def layouts(tree):
    """The orders in which each set of captures occurs."""
    orders = collections.defaultdict(set)
    for closure in re.finditer(r"\{\.__[a-z]\w*=", tree):
        captures = captures_at(tree, closure.start())
        orders[frozenset(captures)].add(captures)
    return orders


def trees(source, folder, from_nvcc=""):
    (folder / "source.cu").write_text(source)
    flags = ["-std=c++20", f"-I{ROOT}/csrc/include", "-DYALI_KERNELS_ELSEWHERE", "source.cu"]
    cuda = Path(shutil.which("nvcc")).resolve().parent.parent / "include"
    commands = [["g++", "-xc++", f"-I{cuda}", "-fsyntax-only", "-fdump-tree-original=host", *flags]]
    if not from_nvcc:
        commands.append(["nvcc", "-c", "-Xcompiler=-fdump-tree-original=nvcc", *flags])
    for command in commands:
        subprocess.run(command, cwd=folder, check=True, timeout=600)
    return layouts((folder / "host").read_text()), layouts(from_nvcc or (folder / "nvcc").read_text())


def differences(host, nvcc):
    return [order for captures in host.keys() & nvcc.keys() for order in host[captures] - nvcc[captures]]


def test_both_compilers_order_every_lambdas_captures_alike(tmp_path):
    source = "#include <yali/cuda/host/runtime.hpp>\n#include <yali/yali.hpp>\n"
    host, nvcc = trees(source, tmp_path, kept("kernels.tree"))
    assert len(host.keys() & nvcc.keys()) > 150
    assert differences(host, nvcc) == []


def test_the_check_finds_one_that_differs(tmp_path):
    source = "struct S { int f(int); int g(int x); }; int S::g(int x) { return [&] { return f(x); }(); }"
    assert differences(*trees(source, tmp_path)) == [("x", "this S")]
