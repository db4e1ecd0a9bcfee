"""The doctor's trial: real ranks check and time an allreduce, over Yali and over NCCL or Gloo."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

from yali_torch import _nccl
from yali_torch._doctor.children import Outcome, run_modules
from yali_torch._doctor.finding import Facts, Finding
from yali_torch._doctor.gpus import has_mps_pipe

_MOST_GPU_RANKS = 8
_FASTEST_PATHS = {"cpu": "shared_memory", "cuda": "ipc"}
_PEER_NAMES = {"nccl": "NCCL", "gloo": "Gloo"}
_REMEDIES = {
    "cpu": "Look the error up in docs/failures.md. If that does not help, report it with the output of --json.",
    "cuda": "Look the error up in docs/failures.md, see that the GPUs have free memory, and try YALI_TRANSPORT=host.\n"
    "If that does not help, report it with the output of --json.",
    "nccl": "NCCL_DEBUG=WARN shows its reason. Yali needs NCCL only between machines, and as a last resort.",
    "gloo": "Set GLOO_SOCKET_IFNAME to an interface that is up. Yali needs Gloo only between machines.",
}


@dataclass
class _Trial:
    device: str
    ranks: int
    label: str
    peer: str  # a backend, or empty
    remark: str = ""  # on the choice of the peer


def _speeds(records: dict[str, Facts], peer: str) -> Iterator[str]:
    for index, ours in enumerate(records["yali"]["times"]):
        size, us = ours["bytes"], ours["us"]
        line = f"{size >> 20:2} MiB" if size >> 20 else f"{size >> 10:2} KiB"
        line += f": {us:8.1f} us"
        if "peer" in records:
            theirs = records["peer"]["times"][index]["us"]
            line += f", {theirs / us:5.1f} times as fast as {_PEER_NAMES[peer]} ({theirs:.1f} us)"
        yield line


def _failure(outcome: Outcome) -> str:
    """The first rank to exit may only have noticed another's error."""
    text = f"rank {outcome.culprit} {outcome.failure}"
    errors = [facts for name, facts in outcome.records.items() if name.startswith("error")]
    first = min(errors, key=lambda error: error["at"], default=None)
    if first and first["rank"] != outcome.culprit:
        text += f"\nRank {first['rank']} was the first to raise an error: {first['message']}"
    return text


def _run(trial: _Trial, seconds: float, defaults: dict[str, str]) -> list[Finding]:
    defaults = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **defaults}
    variables = {**defaults, **os.environ, "LOCAL_WORLD_SIZE": str(trial.ranks)}
    commands = [
        ["yali_torch._doctor.rank", trial.device, str(rank), str(trial.ranks), trial.peer]
        for rank in range(trial.ranks)
    ]
    outcome = run_modules(commands, seconds, variables)
    records, failure = outcome.records, f"{trial.label}: {_failure(outcome)}"
    check = "GPU allreduce" if trial.device == "cuda" else "CPU allreduce"
    facts = {"ranks": trial.ranks, "peer_backend": trial.peer, **records}
    if "yali" not in records:
        return [Finding(check, "problem", failure, _REMEDIES[trial.device], facts)]

    route = records["yali"]["info"][trial.device]
    lines = [f"{trial.label}: the sums are right.", f"Path {route['path']}: {route['why']}"]
    summary = "\n".join([*lines, *_speeds(records, trial.peer), trial.remark]).rstrip()
    findings = [Finding(check, "ok" if route["path"] == _FASTEST_PATHS[trial.device] else "note", summary, facts=facts)]
    if outcome.failure and trial.peer and "peer" not in records:
        findings.append(Finding(_PEER_NAMES[trial.peer], "problem", failure, _REMEDIES[trial.peer]))
    elif outcome.failure:
        findings.append(Finding("shutdown", "problem", failure, _REMEDIES["cpu"]))
    return findings


def cpu_trial(torch: Facts, seconds: float) -> list[Finding]:
    return _run(_Trial("cpu", 2, "2 ranks", "gloo" if torch["gloo"] else ""), seconds, {})


def _gpu_peer(torch: Facts, shared: bool) -> tuple[str, str]:
    """The backend to compare with, and why it is not NCCL."""
    fallback = "gloo" if torch["gloo"] else ""
    if not torch["nccl"]:
        return fallback, "This PyTorch has no NCCL to compare with."
    if shared and torch["nccl"] < _nccl.FIRST_TO_SHARE_A_GPU:
        return fallback, "NCCL is not compared, because before 2.30 it refuses ranks that share a GPU."
    return "nccl", ""


def gpu_trial(torch: Facts, gpus: int, seconds: float) -> list[Finding]:
    peer, remark = _gpu_peer(torch, shared=gpus == 1)
    if gpus > 1:
        ranks = min(gpus, _MOST_GPU_RANKS)
        return _run(_Trial("cuda", ranks, f"{ranks} ranks, one GPU each", peer, remark), seconds, {})

    from yali_torch._mps import private_mps  # it imports PyTorch, which is only now known to load

    findings = []
    try:
        # A second daemon could not use a GPU that the first one holds exclusively.
        with nullcontext(True) if has_mps_pipe() else private_mps(2) as under_mps:
            label = f"2 ranks sharing one GPU, {'under' if under_mps else 'time-sliced without'} MPS"
            # With more blocks, the two ranks' NCCL kernels would not be resident together.
            sharing = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "64"}
            findings += _run(_Trial("cuda", 2, label, peer, remark), seconds, sharing)
    except subprocess.TimeoutExpired as error:
        remedy = "End any nvidia-cuda-mps-control and nvidia-cuda-mps-server that this run has left, and try again."
        findings.append(Finding("MPS", "problem", f"The trial's private daemon hangs: {error}", remedy))
    return findings
