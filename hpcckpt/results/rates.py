"""From timed steps to rates."""

import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from hpcckpt.records.metadata import Node, Step
from hpcckpt.records.samples import NodeSample
from hpcckpt.results.report import NodeSeconds, Rates
from hpcckpt.text import GIB

SLOW_NODE = 1.25  # Times the median node's seconds.
_NODES_LISTED = 100
R = TypeVar("R", bound=Rates)


class TimedStep(NamedTuple):
    step: Step
    samples: Sequence[NodeSample]
    hosts: Sequence[Node]


def with_rates(rates: R, nbytes: int, seconds: Sequence[float]) -> R:
    each = [nbytes / GIB / time for time in seconds]
    rates.gib_per_s = rates.bytes_over_time_gib_per_s = nbytes / GIB / statistics.fmean(seconds)
    rates.mean_of_rates_gib_per_s = statistics.fmean(each)
    rates.median_gib_per_s = statistics.median(each)
    rates.min_gib_per_s, rates.max_gib_per_s = min(each), max(each)
    return rates


def measure(rates: R, timed: Sequence[TimedStep], complete: bool) -> R:
    steps = [each.step for each in timed]
    rates.seconds = [step.seconds for step in steps]
    rates.blocking_seconds = [step.blocking_seconds for step in steps]
    if not (complete and steps):
        return rates
    with_rates(rates, steps[0].logical_bytes, rates.seconds)
    rates.cpu_seconds_per_gib = sum(s.cpu_seconds for s in steps) / sum(
        s.logical_bytes / GIB for s in steps
    )
    rates.o_direct = all(step.direct_bytes >= step.moved_bytes > 0 for step in steps)

    totals: dict[str, float] = {}
    counts: Counter[str] = Counter()
    for each in timed:
        for node, sample in zip(each.hosts, each.samples, strict=True):
            if sample.moved_bytes:
                totals[node.host] = totals.get(node.host, 0) + sample.seconds
                counts[node.host] += 1
    means = [NodeSeconds(host, totals[host] / counts[host]) for host in totals]
    means.sort(key=lambda node: node.seconds, reverse=True)
    typical = means[len(means) // 2].seconds if means else 0
    rates.slow_nodes = [host for host, seconds in means if seconds > SLOW_NODE * typical]
    rates.node_seconds = _sample(means)
    return rates


def _sample(nodes: list[NodeSeconds]) -> list[NodeSeconds]:
    """Evenly spaced ranks, from the slowest node to the fastest."""
    if len(nodes) <= _NODES_LISTED:
        return nodes
    return [nodes[n * (len(nodes) - 1) // (_NODES_LISTED - 1)] for n in range(_NODES_LISTED)]
