"""From timed steps to rates."""

import statistics
from collections.abc import Sequence
from typing import TypeVar

from hpcckpt.records.metadata import Step
from hpcckpt.results.nodes import TimedStep, add_nodes
from hpcckpt.results.report import Rates
from hpcckpt.storage.stages import Stage
from hpcckpt.text import GIB

R = TypeVar("R", bound=Rates)


def with_rates(rates: R, nbytes: int, seconds: Sequence[float]) -> R:
    each = [nbytes / GIB / time for time in seconds]
    rates.gib_per_s = rates.bytes_over_time_gib_per_s = nbytes / GIB / statistics.fmean(seconds)
    rates.mean_of_rates_gib_per_s = statistics.fmean(each)
    rates.median_gib_per_s = statistics.median(each)
    rates.min_gib_per_s, rates.max_gib_per_s = min(each), max(each)
    return rates


def measure(rates: R, timed: Sequence[TimedStep], complete: bool, variants: int) -> R:
    steps = [each.step for each in timed]
    rates.seconds = [step.seconds for step in steps]
    rates.blocking_seconds = [step.blocking_seconds for step in steps]
    if not (complete and steps):
        return rates
    with_rates(rates, steps[0].logical_bytes, rates.seconds)
    rates.cpu_seconds_per_gib = sum(s.cpu_seconds for s in steps) / sum(
        s.logical_bytes / GIB for s in steps
    )
    _add_stages_and_cores(rates, steps)
    rates.o_direct = all(step.direct_bytes >= step.moved_bytes > 0 for step in steps)
    add_nodes(rates, timed, tests_of_each_node=2 * variants)
    return rates


def _add_stages_and_cores(rates: Rates, steps: Sequence[Step]) -> None:
    """The first release recorded neither."""
    if all(step.stages for step in steps):
        names = [stage.value for stage in Stage if any(stage in step.stages for step in steps)]
        rates.stages = {n: statistics.fmean(step.stages.get(n, 0) for step in steps) for n in names}
    if cores := min(step.cores or 0 for step in steps):
        used = sum(step.cpu_seconds for step in steps)
        rates.cores, rates.cpu_share = cores, min(1.0, used / (cores * sum(rates.seconds)))
    busy = [step.busy_share for step in steps if step.busy_share is not None]
    if len(busy) == len(steps):
        rates.busy_share = statistics.fmean(busy, rates.seconds)
