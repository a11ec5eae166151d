"""The gate of `history --baseline`: it compares a run with one that the user has named.

Two runs differ because the storage varies from night to night, and not only from checkpoint to
checkpoint. The ratios of neighbouring nights measure that, even while the level drifts. So the test
compares the run's ratio to its baseline with those.
"""

import itertools
from collections.abc import Sequence

from hpcckpt.results.compared import nightly
from hpcckpt.results.compared.nightly import Judgement, Kind, Rate
from hpcckpt.results.judged import significance
from hpcckpt.results.judged.run import JudgedRun

# The ratios of neighbours are not independent, so the test is surer of their spread than it should
# be. In simulations, this many times the comparisons keep false alarms under 5%.
_CAUTION = 3
# A rate is ordinary if the test finds no fall even at this many times its chance of a false alarm.
_ORDINARY_ALARMS = 4


def against_baselines(
    run: JudgedRun, baselines: Sequence[JudgedRun], earlier: Sequence[JudgedRun], threshold: float
) -> list[Judgement]:
    """`earlier` are its workload's sound runs, oldest first, whether they passed or not."""
    alone = [each for each in earlier if each.was_alone][-nightly.MOST_EARLIER :]
    nights, rates, judgements = list(map(nightly.rates_of, alone)), nightly.rates_of(run), []
    comparisons = 2 * len(rates) * len(baselines)  # The nightly gate has its share too.
    for baseline in baselines:
        for key, base in nightly.rates_of(baseline).items():
            if own := rates.get(key):
                like = [each[key] for each in nights if key in each]
                cold = [each for each in like if not each.phase.is_upper_bound]
                kind = _kind(own, base, cold, threshold, comparisons)
                found = Judgement(*key, kind, own.gib_per_s, [base.gib_per_s], is_of_baseline=True)
                stalls = own.phase.waits.failing_a_gate(found.share_of_usual)
                if stalls and not base.phase.is_upper_bound:
                    found = found._replace(kind=Kind.HALVED, stalls=stalls)
                judgements.append(found)
    return judgements


def _kind(own: Rate, base: Rate, nights: list[Rate], threshold: float, comparisons: int) -> Kind:
    if base.phase.is_upper_bound:
        return Kind.BASELINE_UNPROVEN
    # Slow checkpoints in the baseline lower its rate, and must not hide a fall of the others.
    typical, least = nightly.typical_share(own, [base]), 1 - threshold
    share = min(own.gib_per_s / base.gib_per_s, typical)
    if share < least <= share * own.gain_if_alone:
        return Kind.SHARED
    if typical < least and _is_real_fall(own, base, nights, threshold, comparisons):
        return Kind.REGRESSION
    if own.phase.is_upper_bound:
        return Kind.UNPROVEN
    if share >= least:
        is_clear = base.gain_if_alone == 1 or share / base.gain_if_alone >= least
        return Kind.WITHIN_THRESHOLD if is_clear else Kind.BASELINE_SHARED
    if len(nights) <= nightly.ENOUGH_FOR_A_SPREAD:
        return Kind.SPREAD_UNKNOWN
    times = [1 / each.gib_per_s for each in nights]
    fall = _across_nights(1 / share, times, comparisons / _ORDINARY_ALARMS)
    if fall.low <= 1 and nightly.is_moderate(own, [base]):
        return Kind.ORDINARY if base.gain_if_alone == 1 else Kind.BASELINE_SHARED
    return Kind.MAY_BE_CHANCE if typical < least else Kind.STALLED


def _is_real_fall(
    own: Rate, base: Rate, nights: list[Rate], threshold: float, comparisons: int
) -> bool:
    """With too few nights to show a spread, only a large fall counts, tested on its checkpoints."""
    if len(nights) <= nightly.FEWEST_EARLIER:
        times, base_times = (each.phase.timings.seconds_per_gib for each in (own, base))
        fall = significance.difference(times, base_times, comparisons)
        return fall.is_a_fall_by(threshold) and not nightly.is_moderate(own, [base])
    ratio, times = own.typical_time / base.typical_time, [each.typical_time for each in nights]
    return _across_nights(ratio, times, _CAUTION * comparisons).is_a_fall_by(threshold)


def _across_nights(ratio: float, times: list[float], comparisons: float) -> significance.Difference:
    """Tests a ratio of two nights' times against the ratios of neighbouring nights."""
    steps = [after / before for before, after in itertools.pairwise(times)]
    # Each is taken both ways, which centres them on 1: a drift is not to be expected, but caught.
    return significance.against_earlier(ratio, [*steps, *(1 / s for s in steps)], comparisons)
