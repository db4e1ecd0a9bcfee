"""The doctor's findings on the GPUs, their links and MPS."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from yali_torch._doctor.children import output_of
from yali_torch._doctor.finding import Facts, Finding

_MPS_CONTROL = "nvidia-cuda-mps-control"


def _no_gpu(torch: Facts, installed: list[str]) -> Finding:
    if not installed:
        return Finding("GPUs", "note", "There is none, so only CPU tensors work.")
    if not torch["cuda"]:
        remedy = "Install a CUDA build of PyTorch, then rebuild Yali."
    elif "CUDA_VISIBLE_DEVICES" in os.environ:
        remedy = f"Unset CUDA_VISIBLE_DEVICES, which is {os.environ['CUDA_VISIBLE_DEVICES']!r}."
    else:
        remedy = f"See that the driver supports CUDA {torch['cuda']}, and that this user may open /dev/nvidia*."
    summary = f"nvidia-smi lists {len(installed)} but PyTorch sees none, so only CPU tensors work."
    return Finding("GPUs", "note", summary, remedy, {"nvidia_smi": installed})


def _pairs(pairs: list[list[int]]) -> str:
    return ", ".join(f"{low}-{high}" for low, high in sorted({(min(pair), max(pair)) for pair in pairs}))


def _peer_access(gpus: Facts) -> Finding:
    facts = {name: gpus[name] for name in ("without_peer_access", "without_native_atomics")}
    if len(gpus["devices"]) == 1:
        return Finding("peer access", "ok", "One GPU needs none.", facts=facts)
    if gpus["without_peer_access"]:
        lack = f"have no peer access: {_pairs(gpus['without_peer_access'])}"
    elif gpus["without_native_atomics"]:
        lack = f"have peer access without native atomics, as over PCIe: {_pairs(gpus['without_native_atomics'])}"
    else:
        return Finding("peer access", "ok", "Every pair has it, with native atomics.", facts=facts)
    summary = f"These pairs of GPUs {lack}.\nA group that has such a pair goes through host memory, which is slower."
    remedy = "Keep each group on GPUs that NVLink joins, if there are any: see `nvidia-smi topo -m`."
    return Finding("peer access", "note", summary, remedy, facts)


def has_mps_pipe() -> bool:
    return os.path.exists(Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or "/tmp/nvidia-mps", "control"))


def _mps(gpus: int) -> Finding:
    has_pipe = has_mps_pipe()
    facts = {"program": shutil.which(_MPS_CONTROL), "has_control_pipe": has_pipe}
    if has_pipe:
        return Finding("MPS", "ok", "A daemon's control pipe is there, so ranks can share a GPU.", facts=facts)
    if gpus > 1:
        return Finding("MPS", "ok", "It is not running. Only ranks that share a GPU need it.", facts=facts)
    summary = "It is not running. Ranks that share the GPU would take turns, at about 2 ms for each wait."
    remedy = f"Run `{_MPS_CONTROL} -d` before such a job."
    if not facts["program"]:
        remedy += " That program is not on PATH: it comes with the driver's compute utilities."
    return Finding("MPS", "note", summary, remedy, facts)


def findings(gpus: Facts, torch: Facts) -> Iterator[Finding]:
    query = ["--query-gpu=name,driver_version,compute_mode,memory.used", "--format=csv,noheader"]
    installed = output_of("nvidia-smi", *query).splitlines()
    if "error" in gpus:
        remedy = f"See that nvidia-smi works and that its driver supports CUDA {torch['cuda']}."
        yield Finding("GPUs", "problem", f"CUDA does not start. {gpus['error']}", remedy, {"nvidia_smi": installed})
    elif not gpus["devices"]:
        yield _no_gpu(torch, installed)
    else:
        kinds = Counter(
            f"{gpu['name']} ({gpu['architecture']}, {gpu['memory_bytes'] / 2**30:.0f} GiB)" for gpu in gpus["devices"]
        )
        summary = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
        yield Finding("GPUs", "ok", summary, facts={"devices": gpus["devices"], "nvidia_smi": installed})
        yield _peer_access(gpus)
        yield _mps(len(gpus["devices"]))
