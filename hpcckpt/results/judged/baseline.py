"""The gate of `history --baseline`: a run is held against one that the user has named.

Two runs differ by their nights as well as by their checkpoints. So the test is given the ratios of
neighbouring nights, which show that spread even while the level drifts, or after it has changed.
"""

import itertools
from collections.abc import Iterator, Sequence

from hpcckpt.results.judged import nightly, significance
from hpcckpt.results.judged.nightly import Judgement, Kind, Measured
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.stall_gate import halving_stalls

# The ratios of neighbours are not independent, so the test is surer of their spread than it should
# be. In simulations, this many times the comparisons keep false alarms under 5%.
_CAUTION = 3
_ORDINARY_ALARMS = 4  # The ordinary range is the test's own, with this many times the alarms.


def against_baselines(
    run: JudgedRun, baselines: Sequence[JudgedRun], earlier: Sequence[JudgedRun], threshold: float
) -> Iterator[Judgement]:
    """`earlier` are the run's sound forerunners, oldest first, at whatever level."""
    alone = [each for each in earlier if each.was_alone][-nightly.MOST_EARLIER :]
    nights = [dict(nightly.rates_of(each)) for each in alone]
    rates = dict(nightly.rates_of(run))
    comparisons = 2 * len(rates) * len(baselines)  # The nightly gate has its share too.
    for baseline in baselines:
        for key, base in nightly.rates_of(baseline):
            if own := rates.get(key):
                like = [each[key] for each in nights if key in each]
                cold = [each for each in like if not each.is_upper_bound]
                kind = _kind(own, base, cold, threshold, comparisons)
                found = Judgement(*key, kind, own.rate, [base.rate], baseline=baseline.run_dir)
                stalls = halving_stalls(own.phase, found.share_of_usual)
                if stalls and not base.is_upper_bound:
                    found = found._replace(kind=Kind.HALVED, stalls=stalls)
                yield found


def _kind(
    own: Measured, base: Measured, nights: list[Measured], threshold: float, comparisons: int
) -> Kind:
    if base.is_upper_bound:
        return Kind.BASELINE_UNPROVEN
    # Slow checkpoints in the baseline lower its rate, and must not hide a fall of the others.
    typical, least = nightly.typical_share(own, [base]), 1 - threshold
    share = min(own.rate / base.rate, typical)
    if share < least <= share * own.gain_if_alone:
        return Kind.SHARED
    if typical < least and _is_real_fall(own, base, nights, threshold, comparisons):
        return Kind.REGRESSION
    if own.is_upper_bound:
        return Kind.UNPROVEN
    if share >= least:
        is_clear = base.gain_if_alone == 1 or share / base.gain_if_alone >= least
        return Kind.WITHIN_THRESHOLD if is_clear else Kind.BASELINE_SHARED
    if len(nights) <= nightly.ENOUGH_FOR_A_SPREAD:
        return Kind.SPREAD_UNKNOWN
    times = [1 / each.rate for each in nights]
    fall = _across_nights(1 / share, times, comparisons / _ORDINARY_ALARMS)
    if fall.low <= 1 and nightly.is_moderate(own, [base]):
        return Kind.ORDINARY if base.gain_if_alone == 1 else Kind.BASELINE_SHARED
    return Kind.MAY_BE_CHANCE if typical < least else Kind.STALLED


def _is_real_fall(
    own: Measured, base: Measured, nights: list[Measured], threshold: float, comparisons: int
) -> bool:
    """Until the nights show a spread, the checkpoints can prove a fall that is never ordinary."""
    if len(nights) <= nightly.FEWEST_EARLIER:
        times, base_times = (each.phase.timings.seconds_per_gib for each in (own, base))
        fall = significance.difference(times, base_times, comparisons)
        return fall.is_a_fall_by(threshold) and not nightly.is_moderate(own, [base])
    ratio, times = own.typical_time / base.typical_time, [each.typical_time for each in nights]
    return _across_nights(ratio, times, _CAUTION * comparisons).is_a_fall_by(threshold)


def _across_nights(ratio: float, times: list[float], comparisons: float) -> significance.Difference:
    """Of a ratio of two nights' times, which is taken to vary as that of neighbours does."""
    steps = [after / before for before, after in itertools.pairwise(times)]
    # Each is taken both ways, which centres them on 1: a drift is not to be expected, but caught.
    return significance.against_earlier(ratio, [*steps, *(1 / s for s in steps)], comparisons)
