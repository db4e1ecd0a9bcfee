"""Runs the doctor, the GPU tests and the benchmarks with one GPU per rank, and writes a report.

    python tools/report.py [--quick] [--ranks 2 4 8] [--nccl LIBNCCL_SO] [--out FOLDER]

With a single GPU the ranks share it, and the report says so. A step that fails does not stop the others,
but makes the exit status 1. A missed speed target is reported and is no failure.
"""

import argparse
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
RANK_COUNTS = [2, 4, 8]
QUICK_TEST = "tests/test_allreduce.py::test_every_length_puts_each_element_in_its_place[cuda-2]"
LINES_QUOTED = 30
CLEAN_UP_SECONDS = 20


@dataclass
class Step:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    quote_all: bool = True  # else only the end of its output goes into the report


@dataclass
class Result:
    step: Step
    failure: str  # empty if it passed
    seconds: float


def output_path(folder: Path, step: Step) -> Path:
    return folder / ("doctor.json" if step.name == "doctor" else f"{step.name}.txt")


def errors_path(folder: Path, step: Step) -> Path:
    return folder / f"{step.name}.stderr.txt"


def benchmarks(arguments: argparse.Namespace) -> Iterator[Step]:
    def step(name: str, program: str, options: str = "") -> Step:
        command = [sys.executable, f"benchmarks/{program}.py", "--device", "cuda", *options.split()]
        command += ["--ranks", *map(str, arguments.ranks), "--out", str(arguments.out / name)]
        command += ["--batches", "3", "--batch-ms", "2"] if arguments.quick else []
        return Step(name, command + (["--nccl", str(arguments.nccl)] if arguments.nccl else []))

    if arguments.quick:
        yield step("all_reduce", "collectives", "--sizes 1K 16M --dtypes bfloat16 --peers")
        return
    yield step("all_reduce", "collectives")
    yield step("collectives", "collectives", "--calls all --sizes 1K 64K 1M 16M 256M --dtypes bfloat16 --peers")
    yield step("everyday", "everyday")
    yield step("rms_norm", "rms_norm")
    yield step("steps", "steps")
    yield step("host_memory", "host_memory")


def steps(arguments: argparse.Namespace) -> Iterator[Step]:
    preload = {"LD_PRELOAD": f"{arguments.nccl} {os.environ.get('LD_PRELOAD', '')}".strip()} if arguments.nccl else {}
    yield Step("gpus", ["nvidia-smi", "--query-gpu=index,name,driver_version,memory.total,memory.used", "--format=csv"])
    yield Step("topology", ["nvidia-smi", "topo", "-m"])
    yield Step("doctor", [sys.executable, "-m", "yali_torch", "doctor", "--json"], preload)
    selection = [QUICK_TEST] if arguments.quick else []
    yield Step("tests", [sys.executable, "-m", "pytest", "-q", "-m", "gpu", *selection], preload, quote_all=False)
    if not arguments.quick:
        yield Step("cpp_tests", ["make", "test-cpp"], quote_all=False)
    yield from benchmarks(arguments)


def end(process: subprocess.Popen[bytes]) -> None:
    """Ends the step's process group. An interrupt comes first, so that it can stop its private MPS."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGINT)
        process.wait(CLEAN_UP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run(step: Step, folder: Path, seconds: float) -> str:
    """Returns how it failed, or nothing."""
    environment = {**os.environ, **step.variables}
    with output_path(folder, step).open("wb") as output, errors_path(folder, step).open("wb") as errors:
        try:
            process = subprocess.Popen(
                step.command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                cwd=ROOT,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            return f"did not start: {error.strerror}"
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        return f"did not end within {seconds:g} s"
    finally:
        if process.returncode is None:
            end(process)
    return f"exited with status {status}" if status else ""


def doctor_lines(output: str) -> list[str]:
    try:
        findings = json.loads(output)["findings"]
    except ValueError:
        return output.splitlines()
    return [
        f"{finding['status']}: {finding['check']}: {finding['summary']} {finding['remedy']}" for finding in findings
    ]


def section(result: Result, folder: Path) -> Iterator[str]:
    step = result.step
    output, errors = (path(folder, step).read_text("utf-8", "replace") for path in (output_path, errors_path))
    lines = doctor_lines(output) if step.name == "doctor" else output.strip("\n").splitlines()
    lines = lines if step.quote_all else lines[-LINES_QUOTED:]
    if result.failure:
        lines += errors.splitlines()[-LINES_QUOTED:]
    command = shlex.join("python" if word == sys.executable else word for word in step.command)
    yield from ["", f"## {step.name}", "", "```text", f"$ {command}", *map(str.rstrip, lines), "```"]
    for plot in [] if result.failure else sorted((folder / step.name).glob("all_reduce-*.png")):
        yield f"\n![Ratio to NCCL by message size]({plot.relative_to(folder)})"


def markdown(heading: list[str], results: list[Result], planned: int, folder: Path) -> Iterator[str]:
    yield from ["# Yali's GPU report", "", *(f"{paragraph}\n" for paragraph in heading)]
    if len(results) < planned:
        yield f"**Unfinished: {len(results)} of {planned} steps have run.**\n"
    yield from ["| Step | Result | Seconds | Files |", "|---|---|---|---|"]
    for result in results:
        step, verdict = result.step, f"**{result.failure}**" if result.failure else "passed"
        files = [output_path(folder, step), errors_path(folder, step), folder / step.name]
        links = ", ".join(f"[{file.name}]({file.name})" for file in files if file.exists() and file.stat().st_size)
        yield f"| {step.name} | {verdict} | {result.seconds:.0f} | {links} |"
    for result in results:
        yield from section(result, folder)


def run_all(plan: list[Step], heading: list[str], folder: Path, seconds: float) -> bool:
    """Returns whether all passed. The report is rewritten after each step, in case the run is cut short."""
    folder.mkdir(parents=True, exist_ok=True)
    results: list[Result] = []
    for step in plan:
        print(f"{step.name} ... ", end="", flush=True)
        start = time.monotonic()
        failure = run(step, folder, seconds)
        results.append(Result(step, failure, time.monotonic() - start))
        print(f"{failure or 'passed'} ({results[-1].seconds:.0f} s)", flush=True)
        (folder / "report.md").write_text("\n".join(markdown(heading, results, len(plan), folder)) + "\n", "utf-8")
    return not any(result.failure for result in results)


def revision() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(command, cwd=ROOT, text=True, stderr=subprocess.DEVNULL).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def describe(arguments: argparse.Namespace, gpus: int) -> list[str]:
    heading = [f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC, revision {revision()}, PyTorch {torch.__version__}."]
    if own := [str(ranks) for ranks in arguments.ranks if ranks <= gpus]:
        heading.append(f"The benchmarks at {', '.join(own)} ranks have **one GPU per rank**, of {gpus} GPUs.")
    if shared := [str(ranks) for ranks in arguments.ranks if ranks > gpus]:
        where = "one GPU" if gpus == 1 else f"{gpus} GPUs"
        heading.append(
            f"At {', '.join(shared)} ranks, the **ranks share {where}**. "
            "Those figures do not show what one GPU per rank would reach."
        )
    if gpus < max(RANK_COUNTS):
        heading.append("Tests that take more ranks than there are GPUs share them.")
    if arguments.quick:
        heading.append("This is a **quick run**, of one test and a few short measurements.")
    return heading


def parse_arguments(gpus: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one test and a short benchmark, to see that it works")
    parser.add_argument("--ranks", type=int, nargs="+", choices=RANK_COUNTS, help="default: as far as there are GPUs")
    parser.add_argument("--nccl", type=Path, metavar="LIBNCCL_SO", help="use this library instead of PyTorch's")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "report", help="default: build/report")
    parser.add_argument("--timeout", type=float, default=3600, metavar="SECONDS", help="for each step (default: 3600)")
    arguments = parser.parse_args()
    if arguments.nccl and not arguments.nccl.is_file():
        parser.error(f"--nccl: {arguments.nccl} is not a file")
    if not arguments.timeout > 0:
        parser.error("--timeout must be positive")
    if gpus == 0:
        parser.error("PyTorch sees no GPU. `python -m yali_torch doctor` may tell why")
    fitting = [ranks for ranks in RANK_COUNTS if ranks <= max(gpus, 2)]
    arguments.ranks = arguments.ranks or (fitting[:1] if arguments.quick else fitting)
    arguments.out, arguments.nccl = arguments.out.resolve(), arguments.nccl and arguments.nccl.resolve()
    return arguments


def main() -> int:
    gpus = torch.cuda.device_count()
    arguments = parse_arguments(gpus)
    # The steps have sessions of their own, so they would outlive us if we died without cleaning up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    passed = run_all(list(steps(arguments)), describe(arguments, gpus), arguments.out, arguments.timeout)
    print(f"{'All steps passed' if passed else 'A step failed'}. The report is {arguments.out / 'report.md'}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
