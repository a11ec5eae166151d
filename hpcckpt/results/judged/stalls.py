"""Which of the nodes' waits for storage were stalls.

Bytes are counted only when a call returns, so on slow storage a healthy call is a long wait too.
Such waits recur in every step. A stall is one that is far longer than is usual in the run.
"""

import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from hpcckpt import text
from hpcckpt.config.settings import SHORTEST_STALL
from hpcckpt.records.samples import Wait
from hpcckpt.results.measured.timings import TimedStep

LEAST_WITH_STALLS = (
    0.5  # A rate with stalls that is under this share of its reference fails a gate.
)
_TIMES_THE_USUAL = 3
# Between steps the ranks list and delete each other's files. A healthy CephFS holds that for 5 s.
_SHORTEST_BETWEEN_STEPS = 10.0


class Stall(msgspec.Struct, frozen=True):
    start_time: datetime
    seconds: float
    checkpoint: int
    nodes: Sequence[str]
    timed_seconds: float  # The part inside a timed step. The rest has lowered no rate.


class Waits(NamedTuple):
    """The waits for storage in one variant's saves, or in its restores."""

    stalls: Sequence[Stall] = ()
    longest_other: float = 0  # The longest wait that is not known to be a stall.
    are_known: bool = False  # Every step recorded its waits.

    @property
    def longest_stall(self) -> float:
        return max((each.seconds for each in self.stalls), default=0)

    def failing_a_gate(self, share: float) -> str:
        """Describes the stalls if they fail a gate. `share` is the rate over the reference rate.

        The statistical test leaves out the slowest checkpoints, and so cannot see a freeze. A
        recorded stall needs no test, since it is known to have happened.
        """
        timed = sorted((s for s in self.stalls if s.timed_seconds), key=lambda s: -s.seconds)
        if not timed or share >= LEAST_WITH_STALLS:
            return ""
        listed = [
            f"{text.duration(s.seconds)} in checkpoint {s.checkpoint} at {text.date(s.start_time)}"
            for s in timed
        ]
        return f"{text.count(len(timed), 'stall')} ({text.some(listed)})"


def judge_waits(timed: Sequence[TimedStep]) -> Waits:
    are_known = bool(timed) and all(e.step.progress and e.step.progress.has_waits for e in timed)
    waiting = [each for each in timed if any(sample.waits for sample in each.samples)]
    usual = {is_timed: _usual_wait(waiting, len(timed), is_timed) for is_timed in (True, False)}
    stalls, longest_other = list[Stall](), 0.0
    for each in waiting:
        stalled = []
        for node, sample in zip(each.hosts, each.samples, strict=True):
            for wait in sample.waits:
                if _is_stall(wait, sample.waits, usual[_is_timed(wait)]):
                    stalled.append((wait, node.host))
                else:
                    longest_other = max(longest_other, wait.seconds)
        stalls += _joined(sorted(stalled), each)
    return Waits(stalls, longest_other, are_known)


def _is_timed(wait: Wait) -> bool:
    return wait.start + wait.seconds / 2 > 0


def _usual_wait(waiting: Sequence[TimedStep], steps: int, is_timed: bool) -> float | None:
    """How long a node's longest wait usually is, in a step or between two. None with one step."""

    def of_step(timed: TimedStep) -> float:
        longest = [
            max((w.seconds for w in sample.waits if _is_timed(w) == is_timed), default=0)
            for sample in timed.samples
            if sample.moved_bytes
        ]
        # Only rank 0's node commits and deletes, so its waits may be usual by themselves.
        return max(statistics.median_low(longest), longest[0]) if longest else 0

    if steps < 2:
        return None
    return statistics.median_low([*map(of_step, waiting), *[0] * (steps - len(waiting))])


def _is_stall(wait: Wait, of_node: Sequence[Wait], usual: float | None) -> bool:
    if not _is_timed(wait):
        return wait.seconds >= max(_SHORTEST_BETWEEN_STEPS, _TIMES_THE_USUAL * (usual or 0))
    if usual is None:  # Then the bytes must have flowed before it and after it.
        others = max((each.seconds for each in of_node if each is not wait), default=0)
        return 0 < wait.done < 1 and wait.seconds >= max(SHORTEST_STALL, _TIMES_THE_USUAL * others)
    return wait.seconds >= max(SHORTEST_STALL, _TIMES_THE_USUAL * usual)


def _joined(waits: Sequence[tuple[Wait, str]], timed: TimedStep) -> Iterator[Stall]:
    """Joins the waits that overlap into one stall. They must be sorted by their starts."""
    step, index = timed.step, 0
    while index < len(waits):
        start = end = waits[index][0].start
        hosts = set()
        while index < len(waits) and waits[index][0].start <= end:
            wait, host = waits[index]
            end, index = max(end, wait.start + wait.seconds), index + 1
            hosts.add(host)
        inside = max(0, min(end, step.seconds) - max(start, 0))
        began = step.start_time + timedelta(seconds=start)
        yield Stall(began, round(end - start, 2), step.checkpoint, sorted(hosts), round(inside, 2))
