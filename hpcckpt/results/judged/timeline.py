"""One variant's rate over wall-clock time."""

import itertools
from collections.abc import Iterator, Sequence
from datetime import datetime

import msgspec

from hpcckpt.records.metadata import Step
from hpcckpt.results.judged.stalls import Stall
from hpcckpt.text import GIB

_MOST_POINTS = 400
_SHORTEST_POINT = 0.05


class Timeline(msgspec.Struct, frozen=True):
    start_time: datetime
    seconds_per_point: float
    # None where neither a step nor a stall was under way. Like the headline rate, it leaves out
    # the time in which the state is made or verified.
    gib_per_s: list[float | None]
    source: str


def timeline_of(steps: Sequence[Step], stalls: Sequence[Stall]) -> Timeline | None:
    """A step whose progress was not recorded has its mean rate throughout."""
    if not steps:
        return None
    origin = min([step.start_time for step in steps] + [each.start_time for each in stalls])
    stalled = [((each.start_time - origin).total_seconds(), each.seconds) for each in stalls]
    parts = [
        part
        for step in steps
        for part in _parts(step, (step.start_time - origin).total_seconds(), stalled)
    ]
    parts += [(*time, 0) for time, s in zip(stalled, stalls, strict=True) if not s.timed_seconds]
    span = max(start + length for start, length, _ in parts)
    count = max(1, min(_MOST_POINTS, int(span / _SHORTEST_POINT)))
    width, seconds, nbytes = span / count, [0.0] * count, [0.0] * count
    for start, length, moved in parts:
        for point in range(int(start / width), min(count, int((start + length) / width) + 1)):
            shared = min(start + length, (point + 1) * width) - max(start, point * width)
            seconds[point] += shared
            nbytes[point] += moved * shared / length
    rates = [
        float(f"{moved / GIB / time:.4g}") if time > width * 1e-6 else None
        for moved, time in zip(nbytes, seconds, strict=True)
    ]
    sources = {step.progress.source for step in steps if step.progress}
    return Timeline(origin, width, rates, "node" if "node" in sources else "engine")


def _parts(
    step: Step, start: float, stalled: Sequence[tuple[float, float]]
) -> Iterator[tuple[float, float, float]]:
    """Splits a step into parts, each with its start, its length and its bytes.

    Bytes are counted when a call returns. So they are spread back over the time in which none were
    counted, as far as the last stall.
    """
    shares = [0, *(step.progress.shares if step.progress else ()), 1]
    length, since = step.seconds / len(shares[1:]), start
    own = [(at, seconds) for at, seconds in stalled if -seconds < at - start < step.seconds]
    for index, (before, after) in enumerate(itertools.pairwise(shares), 1):
        end = start + index * length
        is_stalled = any(at <= end - length / 2 < at + seconds for at, seconds in own)
        if after > before or is_stalled or index == len(shares[1:]):
            yield since, end - since, (after - before) * step.logical_bytes
            since = end
