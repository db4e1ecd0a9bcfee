"""The doctor's findings on the versions, the build and the variables."""

import difflib
import os
import platform

from yali_torch._doctor.finding import Facts, Finding
from yali_torch._rebuild import REBUILD

_KNOWN = ["YALI_ZERO_COPY_MB", "YALI_MAX_BLOCKS", "YALI_CPU_THREADS", "YALI_ISLAND", "YALI_TRANSPORT", "YALI_LOG"]
_KNOWN += ["YALI_FIXED_ORDER", "YALI_ON_FAILURE", "YALI_TIMEOUT", "YALI_WARN_AFTER"]
# Only these go into a bug report: the rest of the environment may hold secrets.
_REPORTED = ("YALI_", "NCCL_", "GLOO_", "CUDA_VISIBLE_DEVICES", "CUDA_MPS_", "PYTORCH_ALLOC_", "PYTORCH_CUDA_ALLOC_")


def versions(torch: Facts) -> Finding:
    facts = {"python": platform.python_version(), "system": platform.platform(), **torch}
    if "error" in torch:
        remedy = "Install PyTorch 2.11 or newer, and see that `python -c 'import torch.distributed'` works."
        return Finding("versions", "problem", f"PyTorch does not load. {torch['error']}", remedy, facts)
    parts = [f"Python {facts['python']}", f"PyTorch {torch['torch']}"]
    parts.append(f"CUDA {torch['cuda']}" if torch["cuda"] else "no CUDA")
    parts.append(f"NCCL {'.'.join(map(str, torch['nccl']))}" if torch["nccl"] else "no NCCL")
    return Finding("versions", "ok", ", ".join([*parts, facts["system"]]), facts=facts)


def build(facts: Facts, torch: Facts, has_gpus: bool) -> Finding:
    if "error" in facts:
        summary = facts["error"].removesuffix(REBUILD).strip()
        return Finding("build", "problem", f"Yali does not load. {summary}", REBUILD, facts)
    summary = f"Yali {facts['version']} in {os.path.dirname(facts['file'])}"
    if facts["cuda_refusal"] and has_gpus:
        reason = facts["cuda_refusal"].removeprefix("yali: ").removesuffix(REBUILD).strip()
        return Finding("build", "problem", f"{summary} cannot use the GPUs: {reason}", REBUILD, facts)
    summary += ", for the CPU only" if facts["cuda_refusal"] else ", with CUDA kernels"
    if not torch["finds_yali"]:
        summary += "\nPyTorch does not find it by itself: pip has not installed it, or TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        return Finding("build", "note", summary, "Add `import yali_torch` to your program.", facts)
    return Finding("build", "ok", summary, facts=facts)


def variables(group: Facts) -> Finding:
    """`group` has the error of making a group of one rank, if there was one."""
    facts = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_REPORTED)}
    ours = [name for name in facts if name.startswith("YALI_")]
    if "error" in group:
        named = [name for name in ours if name in group["error"]]
        remedy = f"Correct or unset {' and '.join(named)}." if named else "Report it, with the output of --json."
        return Finding("variables", "problem", f"No group can be made. {group['error']}", remedy, facts)
    summary = " ".join(f"{name}={facts[name]}" for name in ours) or "No YALI_* variable is set."
    if unknown := [name for name in ours if name not in _KNOWN]:
        guesses = [guess for name in unknown for guess in difflib.get_close_matches(name, _KNOWN, 1, 0.8)]
        remedy = f"Did you mean {' and '.join(guesses)}?" if guesses else f"Its variables are {', '.join(_KNOWN)}."
        return Finding("variables", "note", f"{summary}\nYali ignores {' and '.join(unknown)}.", remedy, facts)
    return Finding("variables", "ok", summary, facts=facts)
