"""Which storage targets held a phase up. It is the test of slow nodes, applied to targets."""

import statistics
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from hpcckpt.records.samples import TargetUse
from hpcckpt.results.judged import significance
from hpcckpt.results.judged.slow_nodes import LEAST_COST, SLOW, slow_ones
from hpcckpt.results.measured.timings import TimedStep

_LIKE_SHARE = 0.25  # A use with less than this of the usual bytes is mostly fixed costs.
# For each target, the time that each node took with it. Only those of one step can be compared.
_StepTimes = dict[int, dict[str, float]]


class TargetTimes(NamedTuple):
    ratios: Mapping[int, float] = {}  # Of each target's typical time to the others'.
    slow: Sequence[int] = ()  # Slowest first.
    # Slow too, but only along with one node or with each other, so that any may be the cause.
    confounded: Sequence[int] = ()
    cost_seconds: float = 0  # What the slow ones added to a step.


def target_times(timed: Sequence[TimedStep], tests_of_each_target: int) -> TargetTimes:
    of_steps = [times for times in map(_times, timed) if len(times) > 1]
    steps = [
        {target: statistics.median_low(by_node.values()) for target, by_node in times.items()}
        for times in of_steps
    ]
    relative: dict[int, list[float]] = {}
    for step in steps:
        usual = statistics.median_low(step.values())
        for target, time in step.items():
            relative.setdefault(target, []).append(time / usual)
    ratios = {target: significance.typical(relative[target]) for target in sorted(relative)}
    found = slow_ones(steps, len(ratios) * tests_of_each_target)
    suspects = [target for target, difference in found.items() if difference.is_longer]
    inseparable: set[int] = set()
    if any(use.request_seconds is None for e in timed for s in e.samples for use in s.targets):
        suspects, inseparable = _without_neighbours(suspects, of_steps)
    slow = [t for t in suspects if t not in inseparable and _is_apart_from_its_nodes(t, of_steps)]
    confounded = [target for target in suspects if target not in slow]
    cost = statistics.fmean(_cost(each, set(slow)) for each in timed) if slow else 0
    return TargetTimes(ratios, slow if cost >= LEAST_COST else (), confounded, cost)


def _times(timed: TimedStep) -> _StepTimes:
    """The requests' seconds for a GiB, if every client counted them. Else the ranks' seconds."""
    pairs = zip(timed.hosts, timed.samples, strict=True)
    uses = [(node.host, use) for node, sample in pairs for use in sample.targets]
    if not uses:
        return {}
    least = max(1, _LIKE_SHARE * statistics.median(use.bytes for _, use in uses))
    are_counted = all(use.request_seconds is not None for _, use in uses)
    times: _StepTimes = {}
    for host, use in uses:
        if use.bytes >= least:
            time = (use.request_seconds or 0) / use.bytes * 2**30 if are_counted else use.seconds
            times.setdefault(use.target, {})[host] = max(time, 1e-6)
    return times


def _usual_time(times: _StepTimes) -> float:
    return statistics.median_low(t for by_node in times.values() for t in by_node.values())


def _without_neighbours(
    suspects: Sequence[int], steps: Sequence[_StepTimes]
) -> tuple[list[int], set[int]]:
    """Clears the targets that only seem slow because they share files with a slow one.

    A rank's time counts for every target of its file. A suspect is cleared if it was ever fast, or
    if it was used only together with another that was also slow without it. It returns the
    remaining suspects, and those of them that were only ever used together.
    """
    uses: dict[int, set[tuple[int, str]]] = {target: set() for target in suspects}
    were_fast = set()
    for number, times in enumerate(steps):
        usual = _usual_time(times)
        for target in uses.keys() & times.keys():
            uses[target] |= {(number, host) for host in times[target]}
            were_fast |= {target} if min(times[target].values()) < SLOW * usual else set()
    others = [uses[target] for target in suspects if target not in were_fast]
    left = [t for t in suspects if t not in were_fast and not any(uses[t] < o for o in others)]
    return left, {target for target in left if others.count(uses[target]) > 1}


def _is_apart_from_its_nodes(target: int, steps: Sequence[_StepTimes]) -> bool:
    """Whether no node can be to blame: several found it slow, or its one was faster elsewhere."""
    best: dict[str, float] = {}
    own: list[tuple[str, float]] = []
    for times in steps:
        usual = _usual_time(times)
        for index, by_node in times.items():
            for host, time in by_node.items():
                if index == target:
                    own.append((host, time / usual))
                else:
                    best[host] = min(best.get(host, time / usual), time / usual)
    is_apart = [host in best and ratio >= SLOW * best[host] for host, ratio in own]
    return len({host for host, _ in own}) > 1 or 2 * sum(is_apart) > len(is_apart)


def _cost(timed: TimedStep, slow: Set[int]) -> float:
    """The seconds that the ranks on other targets waited for these."""
    uses = [use for sample in timed.samples for use in sample.targets]
    own = [use for use in uses if use.target in slow]
    if not own:
        return 0
    times = {use.seconds for use in own}  # The other stripes of those ranks' files have them too.
    longest, others = max(times), [use.seconds for use in uses if use.seconds not in times]
    if others:
        return max(0, longest - max(others))
    # Every rank used them. Their requests' excess over an even share of the time stands for it.
    return longest * max(0, _share(own, uses, "request_seconds") - _share(own, uses, "bytes"))


def _share(part: Sequence[TargetUse], whole: Sequence[TargetUse], field: str) -> float:
    own, total = (sum(getattr(use, field) or 0 for use in uses) for uses in (part, whole))
    return own / total if total else 0
