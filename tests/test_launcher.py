"""`yali run`, and what its preloaded library does to a process. NCCL itself is real here, but has no GPU."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import pytest

yali_nccl = pytest.importorskip("yali_nccl", reason="the stand-in for NCCL is built only with CUDA")

YALI = [sys.executable, "-m", "yali_nccl"]
ENGINE = yali_nccl.PRELOAD.with_name("libyali_engine.so")


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, check=False, **options)


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def exported(library):
    return {line.split()[-1] for line in output_of("nm", "--dynamic", "--defined-only", library).splitlines()}


def compiled(folder, name, source, *options):
    output_of("cc", "-xc", "-", "-xnone", "-o", folder / name, *options, input="#define _GNU_SOURCE\n" + source)
    return folder / name


@pytest.fixture(scope="module")
def nccl():
    """PyTorch's."""
    return next(path.locate() for path in files("nvidia-nccl-cu13") or [] if path.name == "libnccl.so.2")


def test_arguments_and_status_pass_through():
    arguments = ["--help", "two words", "", "$HOME", "--", "-x"]
    result = run(*YALI, "run", "sh", "-c", 'printf "%s\n" "$@"; exit 7', "sh", *arguments)
    assert (result.returncode, result.stdout.splitlines(), result.stderr) == (7, arguments, "")
    assert output_of(*YALI, "run", "--", "echo", "hello") == "hello\n"


def test_the_program_gets_the_signals():
    command = [*YALI, "run", "sh", "-c", "grep SigIgn /proc/self/status; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        ignored = int(child.stdout.readline().split()[1], 16)
        child.terminate()
        assert child.wait(30) == -signal.SIGTERM
    assert not ignored & 1 << signal.SIGPIPE - 1


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [([], 2, "name the program"), (["absent"], 127, "cannot run 'absent'"), ([__file__], 126, "Permission denied")],
)
def test_a_program_that_cannot_run_is_named(command, status, said):
    result = run(*YALI, "run", *command)
    assert result.returncode == status and said in result.stderr


def test_env_prints_what_run_sets_and_keeps_the_users_text(tmp_path):
    theirs = f"{tmp_path}/$(touch${{IFS}}made)'.so"
    options = {"env": os.environ | {"LD_PRELOAD": f" {theirs} {yali_nccl.PRELOAD}:"}, "cwd": tmp_path}
    expected = f"{yali_nccl.PRELOAD}:{theirs}"
    assert output_of(*YALI, "run", "printenv", "LD_PRELOAD", **options) == expected + "\n"
    assert json.loads(output_of(*YALI, "env", "--json", **options)) == {"LD_PRELOAD": expected}
    assert output_of("sh", "-c", output_of(*YALI, "env", **options) + "printenv LD_PRELOAD") == expected + "\n"
    assert not list(tmp_path.iterdir())


def test_it_runs_from_a_folder_with_a_space_and_names_a_missing_engine(tmp_path, nccl):
    copy = shutil.copytree(ENGINE.parent, tmp_path / "my envs/yali_nccl", ignore=shutil.ignore_patterns(ENGINE.name))
    script = f"import ctypes; print(ctypes.CDLL({str(nccl)!r}).ncclGroupEnd())"
    result = run(*YALI, "run", sys.executable, "-c", script, cwd=copy.parent)
    assert result.stdout == "5\n" and "runs on NCCL, because Yali does not load" in result.stderr


def test_it_exports_only_nccls_names_and_links_no_framework(nccl):
    names = exported(yali_nccl.PRELOAD) - {"dlsym", "cudaFree"}
    assert {name.removesuffix("Config") for name in names} <= exported(nccl) and len(names) == 44
    assert exported(ENGINE) == {"yali_nccl_engine"}
    for library in (yali_nccl.PRELOAD, ENGINE):
        needed = re.findall(r"NEEDED +(\S+?)\.so", output_of("objdump", "-p", library))
        assert all(re.fullmatch(r"lib(c|m|dl|rt|pthread|gcc_s)|ld-linux.*", name) for name in needed), needed


def test_a_process_without_nccl_is_not_affected(tmp_path):
    compiled(tmp_path, "liblater.so", "int answer(void) { return 42; }", "-shared", "-fPIC")
    wrapper = '#include <dlfcn.h>\nint answer(void) { return 1 + ((int (*)(void))dlsym(RTLD_NEXT, "answer"))(); }'
    compiled(tmp_path, "libwrapper.so", wrapper, "-shared", "-fPIC")
    source = """
        #include <dlfcn.h>
        #include <stdio.h>
        int answer(void);
        int main(void) {
          void* scopes[] = {RTLD_DEFAULT, dlopen(NULL, RTLD_NOW)};
          for (int i = 0; i < 2; ++i) {
            printf("%d ", dlsym(scopes[i], "ncclAllReduce") == NULL && dlerror() != NULL);
            printf("%d ", dlsym(scopes[i], "cudaFree") == NULL);
          }
          printf("%d\\n", answer());
          FILE* maps = fopen("/proc/self/maps", "r");
          for (int letter; (letter = getc(maps)) != EOF;) putchar(letter);
        }"""
    linking = [f"-L{tmp_path}", f"-Wl,-rpath,{tmp_path},--no-as-needed", "-lwrapper", "-llater"]
    program = compiled(tmp_path, "program", source, *linking)
    first, maps = output_of(*YALI, "run", program, env=os.environ | {"LD_PRELOAD": ""}).split("\n", 1)
    assert first == "1 1 1 1 43"
    assert "libyali_preload" in maps and not re.search(r"libyali_engine|libstdc|libcuda|libnccl", maps)


def test_a_linked_nccl_gets_the_calls_that_yali_does_not_serve(tmp_path, nccl):
    source = f"""
        #include <dlfcn.h>
        #include <stdio.h>
        int ncclGroupStart(void), ncclGroupEnd(void), ncclGetVersion(int*);
        const char* ncclGetErrorString(int);
        int main(void) {{
          int version = 0, first = ncclGroupStart(), second = ncclGroupEnd(), third = ncclGroupEnd();
          ncclGetVersion(&version);
          printf("%d %d %d %d %s\\n", first, second, third, version, ncclGetErrorString(third));
          return dlopen("{ENGINE}", RTLD_NOW | RTLD_NOLOAD) == NULL;
        }}"""
    program = compiled(tmp_path, "program", source, nccl, f"-Wl,-rpath,{nccl.parent}")
    alone = run(program)
    assert alone.returncode == 1 and output_of(*YALI, "run", program) == alone.stdout
    assert alone.stdout.startswith("0 0 5 2")


def test_each_nccl_that_is_opened_keeps_its_own_calls_and_names(tmp_path, nccl):
    source = 'int ncclGetVersion(int* v) { return 0; }\nconst char* ncclGetErrorString(int c) { return "old"; }'
    old = compiled(tmp_path, "libold.so", source, "-shared", "-fPIC")
    script = f"""if True:
        import ctypes
        new, old = ctypes.CDLL({str(nccl)!r}), ctypes.CDLL({str(old)!r})
        by_name = ctypes.CDLL("libnccl.so.2")
        for library in (new, old, by_name):
            library.ncclGetErrorString.restype = ctypes.c_char_p
            print(library.ncclGetErrorString(0).decode(), hasattr(library, "ncclAllReduce"))
        print("libyali_engine" in open("/proc/self/maps").read())"""
    lines = output_of(*YALI, "run", sys.executable, "-c", script).splitlines()
    assert lines == ["no error True", "old False", "no error True", "True"]


def test_each_module_reaches_the_libraries_that_it_is_linked_to(tmp_path):
    module = """
        int cudaFree(void*);
        const char* ncclGetErrorString(int);
        int ask(void) { return cudaFree(0) * 100 + *ncclGetErrorString(0); }
        int jump(void) { return cudaFree(0); }"""
    for version in (12, 13):
        source = f"""
            int cudaFree(void* at) {{ return {version}; }}
            int ncclGetVersion(int* version) {{ return 0; }}
            const char* ncclGetErrorString(int code) {{ return "\\{version:o}"; }}"""
        name = f"libcudart.so.{version}"
        library = compiled(tmp_path, name, source, "-shared", "-fPIC", f"-Wl,-soname,{name}")
        compiled(tmp_path, f"{version}.so", module, "-O2", "-shared", "-fPIC", library, f"-Wl,-rpath,{tmp_path}")
    script = """if True:
        from ctypes import CDLL
        print(CDLL("./12.so").jump(), CDLL("./12.so").ask(), CDLL("./13.so").ask())"""
    options = {"cwd": tmp_path, "env": os.environ | {"LD_PRELOAD": "", "LD_LIBRARY_PATH": ""}}
    assert output_of(*YALI, "run", sys.executable, "-c", script, **options) == "12 1212 1313\n"


@pytest.mark.parametrize("has_nccl", [True, False])
def test_a_static_nccl_is_named(tmp_path, has_nccl):
    source = f"""
        #include <dlfcn.h>
        #include <stdlib.h>
        int main(void) {{
          dlsym(RTLD_DEFAULT, "nvmlDeviceGetNvLinkCapability");
          return getenv("{"NCCL_SOCKET_FAMILY" if has_nccl else "OTHER"}") != NULL;
        }}"""
    said = run(*YALI, "run", compiled(tmp_path, "program", source)).stderr
    assert ("the NCCL in the program runs without Yali. It is linked statically" in said) if has_nccl else not said


def test_the_doctor_needs_no_pytorch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    result = run(*YALI, "doctor", "--json", cwd=tmp_path)
    findings = {finding["check"]: finding["status"] for finding in json.loads(result.stdout)["findings"]}
    has_gpu = Path("/dev/nvidiactl").exists()
    assert [findings[check] for check in ("Yali", "NCCL", "shared memory")] == ["ok"] * 3
    assert (findings["GPUs"], result.returncode) == (("ok", 0) if has_gpu else ("problem", 1)), result.stdout
