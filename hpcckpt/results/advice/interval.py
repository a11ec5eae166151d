"""How often to checkpoint: Young and Daly's first-order optimum."""

import math
import statistics
from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.results.report import Interval, Result

# Kokolis et al., "Revisiting Reliability in Large-Scale Machine Learning Research Clusters",
# arXiv:2410.21680: two clusters of 8-GPU nodes.
_FAILURES_PER_THOUSAND_NODE_DAYS = (6.50, 2.34)
SOURCE = (
    "Intervals assume 6.50 to 2.34 failures per thousand node-days (Meta, arXiv:2410.21680); "
    "--mtbf sets your own."
)


def mtbfs(given: float, nodes: int) -> list[float]:
    return (
        [given] if given else [86_400_000 / (r * nodes) for r in _FAILURES_PER_THOUSAND_NODE_DAYS]
    )


def optimum(
    cost: float, commit: float, restore: float, mtbf: float, step: float | None = None
) -> Interval:
    """Each save costs training time. A failure costs the work since the last commit, and a restore.

    That work is half an interval on average, and what was done while that save was in flight.
    """
    seconds = max(math.sqrt(2 * cost * mtbf), commit)
    lost_share = min(1.0, cost / seconds + (seconds / 2 + commit + restore) / mtbf)
    return Interval(mtbf, seconds, lost_share, max(1, round(seconds / step)) if step else None)


def advise(result: Result, mtbf: float) -> Interval:
    times = (result.write.cost_seconds, result.write.seconds, result.read.seconds)
    cost, commit, restore = map(statistics.median, times)
    return optimum(cost, commit, restore, mtbf, result.write.train_step_seconds)


def sentence(intervals: Sequence[Interval]) -> str:
    """Of one interval, or of the two ends of a range."""

    def span(words: list[str]) -> str:
        return " to ".join(dict.fromkeys(words))

    every = span([text.duration(each.seconds) for each in intervals])
    if steps := [f"{int(float(f'{each.steps:.2g}')):,}" for each in intervals if each.steps]:
        every += f" ({span(steps)} steps)"
    lost = span([text.percent(each.lost_share) for each in intervals])
    return f"save every {every}. Saves and failures then take {lost} of the training time."
