"""Runs programs that call NCCL on Yali, unchanged."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

__all__ = ["environment"]

PRELOAD = Path(__file__).resolve().with_name("libyali_preload.so")


def _in_front(entry: str, others: str, separators: str) -> str:
    return ":".join([entry, *(other for other in re.split(f"[{separators}]", others) if other not in ("", entry))])


def environment(current: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The variables that put a process under Yali, given those that it would otherwise have."""
    if not PRELOAD.is_file():
        raise FileNotFoundError(f"{PRELOAD} is missing. Install yali-nccl again")
    if re.search(r"[:;$]", str(PRELOAD)):
        raise OSError(f"the dynamic linker cannot load from {PRELOAD.parent}, whose name has one of : ; $")
    # Yali must come before an NCCL that is preloaded too.
    if " " not in str(PRELOAD):
        return {"LD_PRELOAD": _in_front(str(PRELOAD), current.get("LD_PRELOAD", ""), ": ")}
    # A space would end an entry of LD_PRELOAD.
    return {
        "LD_PRELOAD": _in_front(PRELOAD.name, current.get("LD_PRELOAD", ""), ": "),
        "LD_LIBRARY_PATH": _in_front(str(PRELOAD.parent), current.get("LD_LIBRARY_PATH", ""), ":"),
    }
