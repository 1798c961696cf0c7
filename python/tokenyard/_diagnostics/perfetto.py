"""Ranks' calls in the Trace Event format."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from tokenyard._diagnostics.profile import Call

_LANES = 8  # TY_MAX_LANES: no more calls can overlap


def _offsets(calls: Sequence[Sequence[Call]]) -> list[float]:
    """Ranks share no clock, but a call's waits end everywhere at once, when the last rank comes."""
    met = [{call.number: call.start + call.late for call in own} for own in calls]
    first = next((times for times in met if times), {})
    return [
        statistics.median([times[n] - first[n] for n in times.keys() & first.keys()] or [0.0])
        for times in met
    ]


def _slices(call: Call, offset: float, origin: float) -> Iterator[dict[str, Any]]:
    """Only the lengths of a call's parts are known, so they are drawn at its end."""

    def part(name: str, start: float, end: float, **details: object) -> dict[str, Any]:
        # In the order that gave the origin: at a GPU's times, a float's steps are 0.24 us.
        times = (max(time, call.start) - offset - origin for time in (start, end))
        first, last = (round(time * 1e9) for time in times)
        return {"ph": "X", "name": name, "ts": first / 1e3, "dur": (last - first) / 1e3,
                "args": details}  # fmt: skip

    moved = call.end - call.moving
    yield part(call.kind, call.start, call.end, number=call.number)
    if call.latest is not None:
        yield part(f"wait for rank {call.latest}", moved - call.late, moved)
    yield part("move rows", moved, call.end, bytes=call.bytes)


def events(calls: Sequence[Sequence[Call]], island_of: Sequence[int]) -> Iterator[dict[str, Any]]:
    """An island is a process. A rank has a track for each of its calls that overlap."""
    offsets = _offsets(calls)
    starts = [c.start - offset for own, offset in zip(calls, offsets, strict=True) for c in own]
    origin = min(starts, default=0.0)
    for island in sorted(set(island_of)):
        name = {"name": f"island {island}"}
        yield {"ph": "M", "name": "process_name", "pid": island + 1, "args": name}
    for rank, own in enumerate(calls):
        ends: list[float] = []
        for call in sorted(own, key=lambda call: call.start):
            track = next((i for i, end in enumerate(ends) if end <= call.start), len(ends))
            place = {"pid": island_of[rank] + 1, "tid": len(calls) + 1 + rank * _LANES + track}
            if track == len(ends):
                name = {"name": f"rank {rank}{', overlapping' * (track > 0)}"}
                yield {"ph": "M", "name": "thread_name", "args": name} | place
                ends.append(0.0)
            ends[track] = call.end
            for event in _slices(call, offsets[rank], origin):
                yield event | place
