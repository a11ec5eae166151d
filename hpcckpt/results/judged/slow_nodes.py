"""Each node's part in a phase, and which nodes held it up."""

import array
import statistics
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple, TypeVar

from hpcckpt.results.judged import significance
from hpcckpt.results.measured.timings import TimedStep

SLOW = 1.25  # Times the other nodes' seconds.
LEAST_COST = 0.1  # Seconds of each step. Less is within the jitter of a barrier.
_WORTH_A_DOUBT = 2.0  # A node that seems this slow is named even if the test cannot tell.
_LIKE_SHARE = 0.85  # A node that moved less than this of the most had an easier task.
# A node with less than this of the slowest one's delay was done long before, and held nothing up.
_SHARE_OF_THE_DELAY = 0.5
_SLOW_IN_ANY_CASE = 3.0  # It would hold up the next run, without the slowest one.
_NODES_LISTED = 100
Name = TypeVar("Name")  # Of a node, or of a target.


class NodeSeconds(NamedTuple):
    host: str
    seconds: float  # The mean over the checkpoints, until its own data had moved.


class NodeTimes(NamedTuple):
    means: Sequence[NodeSeconds] = ()  # Slowest first; a sample, if there are many.
    slow: Sequence[str] = ()
    slowest: str = ""  # If `slow` is empty, a node that seems slow, which may be chance.
    ratio: float = 1  # Its time over the other nodes'.
    cost_seconds: float = 0  # What these nodes added to a step.
    checkpoints_needed: int = 0  # To tell whether a node that seems slow really is.
    of_all: Sequence[float] = ()  # Every node's mean seconds, in the order of their names.


def node_times(
    timed: Sequence[TimedStep], tests_of_each_node: int, slow_targets: Set[int] = frozenset()
) -> NodeTimes:
    """A node is not tested in a step in which it used one of the slow targets."""
    seconds: dict[str, list[float]] = {}
    for each in timed:
        for node, sample in zip(each.hosts, each.samples, strict=True):
            if sample.moved_bytes:
                seconds.setdefault(node.host, []).append(sample.seconds)
    means = [NodeSeconds(host, sum(own) / len(own)) for host, own in seconds.items()]
    of_all = array.array("f", [mean.seconds for mean in sorted(means)])
    means.sort(key=lambda node: node.seconds, reverse=True)

    steps = [peers for each in timed if len(peers := _peers(each, slow_targets)) > 1]
    found = slow_ones(steps, len(means) * tests_of_each_node)
    delays = {host: each.ratio - 1 for host, each in found.items() if each.is_longer}
    least = min(_SHARE_OF_THE_DELAY * max(delays.values(), default=0), _SLOW_IN_ANY_CASE - 1)
    slow = [host for host, delay in delays.items() if delay >= least]
    doubtful = [host for host, difference in found.items() if difference.ratio >= _WORTH_A_DOUBT]
    hosts = slow or doubtful[:1]
    if not hosts or (cost := _cost(steps, set(hosts))) < LEAST_COST:
        return NodeTimes(_sample(means), of_all=of_all)
    slowest = found[hosts[0]]
    needed = 0 if slow else slowest.needed()
    return NodeTimes(_sample(means), slow, hosts[0], slowest.ratio, cost, needed, of_all)


def _peers(timed: TimedStep, slow_targets: Set[int]) -> dict[str, float]:
    """The seconds of the nodes that can be compared, since they moved about as many bytes."""
    least = _LIKE_SHARE * max(sample.moved_bytes for sample in timed.samples)
    pairs = zip(timed.hosts, timed.samples, strict=True)
    return {
        node.host: sample.seconds
        for node, sample in pairs
        if sample.moved_bytes >= least
        and not (slow_targets and any(use.target in slow_targets for use in sample.targets))
    }


def slow_ones(
    steps: Sequence[Mapping[Name, float]], comparisons: int
) -> dict[Name, significance.Difference]:
    """Tests those that seem slow against the others in the same step. The slowest comes first."""
    relative: dict[Name, list[float]] = {}
    for peers in steps:
        # For a node in the slower half, this is the median of the others.
        others = statistics.median(sorted(peers.values())[:-1])
        for host, seconds in peers.items():
            relative.setdefault(host, []).append(max(seconds, 1e-6) / max(others, 1e-6))
    by_count: dict[int, list[Name]] = {}  # A relaunch may have run on other nodes.
    for host, own in relative.items():
        if max(own) >= SLOW and significance.typical(own) >= SLOW:
            by_count.setdefault(len(own), []).append(host)
    found: dict[Name, significance.Difference] = {}
    for count, hosts in by_count.items():
        rows = [relative[host] for host in hosts]
        found.update(
            zip(hosts, significance.differences(rows, [1.0] * count, comparisons), strict=True)
        )
    return dict(sorted(found.items(), key=lambda item: -item[1].ratio))


def _cost(steps: list[dict[str, float]], slow: set[str]) -> float:
    """The mean seconds that the other nodes waited for these."""
    waits = []
    for peers in steps:
        others = [seconds for host, seconds in peers.items() if host not in slow]
        waits.append(max(peers.values()) - max(others) if others else 0.0)
    return statistics.fmean(waits)


def _sample(nodes: list[NodeSeconds]) -> list[NodeSeconds]:
    """An evenly spaced sample of the sorted nodes, with the slowest and the fastest in it."""
    if len(nodes) <= _NODES_LISTED:
        return nodes
    return [nodes[n * (len(nodes) - 1) // (_NODES_LISTED - 1)] for n in range(_NODES_LISTED)]
