"""How often to checkpoint: Young and Daly's first-order optimum."""

import math
import statistics

from hpcckpt.results.report import Interval, Result

# Kokolis et al., "Revisiting Reliability in Large-Scale Machine Learning Research Clusters",
# arXiv:2410.21680: two clusters of 8-GPU nodes.
_FAILURES_PER_THOUSAND_NODE_DAYS = (6.50, 2.34)
SOURCE = (
    "The intervals assume 6.50 to 2.34 failures per thousand node-days (Meta, arXiv:2410.21680); "
    "--mtbf sets your own."
)


def mtbfs(given: float, nodes: int) -> list[float]:
    return (
        [given] if given else [86_400_000 / (r * nodes) for r in _FAILURES_PER_THOUSAND_NODE_DAYS]
    )


def optimum(blocking: float, commit: float, restore: float, mtbf: float) -> Interval:
    """Time is lost to each save's stall, and at a failure to half an interval and a restore."""
    seconds = max(math.sqrt(2 * blocking * mtbf), commit)
    return Interval(mtbf, seconds, min(1.0, blocking / seconds + (seconds / 2 + restore) / mtbf))


def advise(result: Result, mtbf: float) -> Interval:
    times = (result.write.blocking_seconds, result.write.seconds, result.read.seconds)
    blocking, commit, restore = map(statistics.median, times)
    return optimum(blocking, commit, restore, mtbf)
