"""Turns the jobs' recent calls into a timeline in Chrome's trace format, which Perfetto opens."""

from collections.abc import Iterator
from itertools import count
from typing import Any

Event = dict[str, Any]


def _phases(call: dict[str, Any]) -> Iterator[tuple[str, float, float]]:
    peer = "" if call["peer"] is None else f" for rank {call['peer']}"
    yield f"waiting{peer}", call["start"], call["met"]
    yield "moving data", call["met"], call["end"]


def _still_waiting(wait: dict[str, Any], now: float) -> dict[str, Any]:
    peer = wait["for"][0] if len(wait["for"]) == 1 and wait["for"] != ["store"] else None
    return {
        **wait,
        "call": f"{wait['call']}, not ended",
        "start": now - wait["seconds"] * 1e6,
        "met": now,
        "end": now,
        "peer": peer,
    }


def _rows(calls: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """Calls that overlap cannot share a row."""
    rows: list[list[dict[str, Any]]] = []
    for call in sorted(calls, key=lambda call: call["start"]):
        if (row := next((row for row in rows if row[-1]["end"] <= call["start"]), None)) is None:
            rows.append(row := [])
        row.append(call)
    return rows


def _slices(call: dict[str, Any], place: Event) -> Iterator[Event]:
    def part(name: str, start: float, end: float) -> Event:
        return {
            "ph": "X",
            "name": name,
            "ts": round(start, 3),
            "dur": round(round(end, 3) - round(start, 3), 3),
            **place,
        }

    yield part(call["call"], call["start"], call["end"]) | {"args": {"peer": call["peer"]}}
    yield from (part(name, start, end) for name, start, end in _phases(call) if end > start)


def timeline(jobs: list[dict[str, Any]]) -> dict[str, Any]:
    """A process for each rank, and in it rows for each of its groups. Times are those of CLOCK_MONOTONIC."""
    events: list[Event] = []
    numbers = count(1)
    for job in jobs:
        processes: dict[int, int] = {}
        for group in job["groups"]:
            members = [rank["rank"] for rank in group["ranks"]]
            for rank in group["ranks"]:
                if rank["rank"] not in processes:
                    place = {"pid": processes.setdefault(rank["rank"], next(numbers))}
                    name = f"rank {rank['rank']} (pid {rank['pid']})"
                    events.append({"ph": "M", "name": "process_name", "args": {"name": name}, **place})
                calls = rank["history"] + [_still_waiting(wait, job["now"]) for wait in rank["waits"]]
                for track in sorted({call["track"] for call in calls}):
                    for row in _rows([call for call in calls if call["track"] == track]):
                        place = {"pid": processes[rank["rank"]], "tid": next(numbers)}
                        name = f"{track} of {members}"
                        events.append({"ph": "M", "name": "thread_name", "args": {"name": name}, **place})
                        events += [event for call in row for event in _slices(call, place)]
    return {"traceEvents": events, "displayTimeUnit": "ns"}
