"""What one of the doctor's checks has found."""

from dataclasses import dataclass, field
from typing import Any, Literal

Facts = dict[str, Any]


@dataclass
class Finding:
    """A note is about something optional or merely slow. Only a problem fails the doctor."""

    check: str
    status: Literal["ok", "note", "problem"]
    summary: str
    remedy: str = ""
    facts: Facts = field(default_factory=dict)
