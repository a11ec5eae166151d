"""How often to checkpoint: Young and Daly's first-order optimum."""

import math
import statistics

import msgspec

from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.run import Variant

# Kokolis et al., "Revisiting Reliability in Large-Scale Machine Learning Research Clusters",
# arXiv:2410.21680: two clusters of 8-GPU nodes.
FAILURES_PER_THOUSAND_NODE_DAYS = (6.50, 2.34)


class Interval(msgspec.Struct, frozen=True):
    mtbf_seconds: float
    seconds: float
    lost_share: float
    steps: int | None = None  # Under --train-step.


def mtbfs(asked: Asked) -> list[float]:
    """The user's own, or else the two ends of a published range, the shorter first."""
    if asked.settings.mtbf:
        return [asked.settings.mtbf]
    return [86_400_000 / (rate * asked.settings.nodes) for rate in FAILURES_PER_THOUSAND_NODE_DAYS]


def optimum(
    cost: float, commit: float, restore: float, mtbf: float, step: float | None = None
) -> Interval:
    """Each save costs training time. A failure costs the work since the last commit, and a restore.

    That work is half an interval on average, and what was done while that save was in flight.
    """
    seconds = max(math.sqrt(2 * cost * mtbf), commit)
    lost_share = min(1.0, cost / seconds + (seconds / 2 + commit + restore) / mtbf)
    return Interval(mtbf, seconds, lost_share, max(1, round(seconds / step)) if step else None)


def advise(variant: Variant, asked: Asked) -> list[Interval]:
    """Intervals, if they were asked for and the training time that a save takes is known.

    A background save takes more training time than it blocks for, so it needs --train-step.
    """
    training, spec = variant.training, variant.spec
    if not (training or (asked.settings.mtbf and not spec.saves_in_background)):
        return []
    lost = training.seconds if training else variant.write.seconds
    cost, commit, restore = map(
        statistics.median, (lost, variant.write.seconds, variant.read.seconds)
    )
    step = training.step_seconds if training else None
    return [optimum(cost, commit, restore, mtbf, step) for mtbf in mtbfs(asked)]
