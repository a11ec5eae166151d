"""The gate of `history`: it compares each run of a workload with the earlier ones that passed."""

import enum
import itertools
import statistics
from collections import defaultdict
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.plan.plan import Phase
from hpcckpt.results.judged import significance
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun
from hpcckpt.results.judged.stalls import LEAST_WITH_STALLS
from hpcckpt.results.judged.verdict import Answer

FEWEST_EARLIER = 3
MOST_EARLIER = 30
ENOUGH_FOR_A_SPREAD = 5  # With fewer earlier runs, only what they have shown is ordinary.
# A rate is ordinary if the test finds no fall even at this many times its chance of a false alarm.
_ORDINARY_ALARMS = 2
# However much the runs vary, less than this share of the usual rate is never ordinary.
_LEAST_TYPICAL = 0.6


class Kind(enum.Enum):
    """What a rate is found to be. Its value is what the gate says of it."""

    WITHIN_THRESHOLD = "No regression."
    ORDINARY = "No regression: the earlier runs vary as much."
    REGRESSION = "REGRESSION."
    HALVED = "REGRESSION, with {stalls}."
    MAY_BE_CHANCE = "It may be a bad day. Another run or two would settle it."
    STALLED = "Stalled checkpoints lower it. Another run would tell if they recur."
    TOO_FEW = f"Needs {FEWEST_EARLIER} good earlier runs of this workload, and has {{earlier}}."
    TOO_FEW_ALONE = f"{TOO_FEW} Those that shared the file system with another run do not count."
    SHARED = "It shared the file system with another run. Repeat it alone."
    UNPROVEN = "The read is unproven. A cold read would settle it."
    SPREAD_UNKNOWN = (
        f"It may be a bad day. It takes {ENOUGH_FOR_A_SPREAD + 1} earlier runs to tell."
    )
    BASELINE_UNPROVEN = "The baseline's read is unproven. Name one whose read was cold."
    BASELINE_SHARED = "The baseline shared the file system with another run. Name another."


class Rate(NamedTuple):
    """One variant's write or read in one run."""

    gib_per_s: float
    typical_time: float  # For a GiB, without stalled checkpoints.
    run_dir: str
    gain_if_alone: float
    phase: JudgedPhase


_Key = tuple[str, Phase]  # A variant's name, and a phase.
_Run = dict[_Key, Rate]


class Judgement(NamedTuple):
    """What a gate finds of one rate of one run."""

    name: str
    phase: Phase
    kind: Kind
    rate: float
    earlier_rates: list[float]
    outdone_by: str = ""  # An earlier run so much faster that this one will not count as good.
    is_of_baseline: bool = False  # Then `earlier_rates` has only the baseline's.
    stalls: str = ""

    @property
    def answer(self) -> Answer:
        if self.kind in (Kind.WITHIN_THRESHOLD, Kind.ORDINARY):
            return Answer.PASS
        return Answer.FAIL if self.kind in (Kind.REGRESSION, Kind.HALVED) else Answer.CANNOT_TELL

    @property
    def share_of_usual(self) -> float:
        return self.rate / statistics.median(self.earlier_rates or [self.rate])

    def __str__(self) -> str:
        rate, earlier = text.rate(self.rate, self.kind is Kind.UNPROVEN), self.earlier_rates
        words = f"{self.name}, {self.phase}: {rate} GiB/s"
        if earlier:
            change, usual = self.share_of_usual - 1, text.figure(statistics.median(earlier))
            side = f"{abs(change):.0%} {'below' if change < 0 else 'above'}"
            spread = (
                f": {text.figure(min(earlier))} to {text.figure(max(earlier))}"
                if earlier[1:]
                else ""
            )
            reference = f"the usual {usual} ({text.count(len(earlier), 'earlier run')}{spread})"
            reference = f"the baseline's {usual}" if self.is_of_baseline else reference
            words += f", {side if abs(change) >= 0.005 else 'about'} {reference}"
        words += ". " + self.kind.value.format(earlier=len(earlier), stalls=self.stalls)
        if self.kind is Kind.TOO_FEW and self.outdone_by:
            words += (
                f" A run that is this far below {self.outdone_by} does not count as good. If that "
                "one was unusually fast, name a usual run with --baseline."
            )
        return words


class Gate:
    """Judges a workload's sound runs, which it must be given oldest first.

    It never learns from a run that it failed, or a fall would become the usual. A run that it
    doubted counts once a later one has shown that the fall did not last.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._good: dict[_Key, list[Rate]] = defaultdict(list)
        self._bad_in_a_row: list[_Run] = []
        self._doubted: list[_Run] = []
        self._runs_seen, self._has_seen_sharing = 0, False

    def judge(self, judged: JudgedRun) -> list[Judgement]:
        run = rates_of(judged)
        judgements = [self._judgement(key, run) for key in run]
        self._has_seen_sharing |= not judged.was_alone
        if judged.was_alone:  # One that shared the file system is no measure of the usual.
            answer = Answer.worst([judged.verdict.exit_code, *(each.answer for each in judgements)])
            self._learn(run, judgements, has_failed=answer is Answer.FAIL)
        self._runs_seen += 1
        return judgements

    def _judgement(self, key: _Key, run: _Run) -> Judgement:
        own, earlier = run[key], self._earlier(key)
        is_outdone = earlier and not is_moderate(own, earlier)
        fastest = max(earlier, key=lambda each: each.gib_per_s).run_dir if is_outdone else ""
        rates = [each.gib_per_s for each in earlier]
        found = Judgement(*key, self._kind(key, run), own.gib_per_s, rates, fastest)
        if stalls := own.phase.waits.failing_a_gate(found.share_of_usual):
            return found._replace(kind=Kind.HALVED, stalls=stalls)
        has_fallen = found.kind in (Kind.REGRESSION, Kind.MAY_BE_CHANCE, Kind.STALLED)
        alone = found.share_of_usual * own.gain_if_alone
        if has_fallen and own.gain_if_alone > 1 and alone >= 1 - self._threshold:
            return found._replace(kind=Kind.SHARED)
        is_short = found.kind is Kind.TOO_FEW and self._has_seen_sharing
        return found._replace(kind=Kind.TOO_FEW_ALONE) if is_short else found

    def _earlier(self, key: _Key) -> list[Rate]:
        return self._good[key][-MOST_EARLIER:]

    def _learn(self, run: _Run, judgements: list[Judgement], has_failed: bool) -> None:
        """Files the run as good, as doubted or as bad."""
        fallen = [j for j in judgements if j.share_of_usual < 1 - self._threshold]
        keys = [(each.name, each.phase) for each in fallen if each.kind is not Kind.ORDINARY]
        unexplained = [(run[key], self._earlier(key)) for key in keys]
        if has_failed or not all(_could_be_usual(*each, len(run)) for each in unexplained):
            self._bad_in_a_row = [*self._bad_in_a_row[-MOST_EARLIER:], run]
            if not has_failed and all(is_moderate(*each) for each in unexplained):
                self._doubted.append(run)
            return
        self._bad_in_a_row, good = [], [run]
        if not fallen:  # So the falls of the doubted runs did not last.
            good, self._doubted = [*self._doubted, run], []
        for key, rate in (each for one in good for each in one.items()):
            if not rate.phase.is_upper_bound:
                self._good[key].append(rate)

    def _kind(self, key: _Key, run: _Run) -> Kind:
        own, earlier = run[key], self._earlier(key)
        has_enough = len(earlier) >= FEWEST_EARLIER
        rates = [each.gib_per_s for each in earlier]
        is_lower = has_enough and own.gib_per_s < statistics.median(rates) * (1 - self._threshold)
        if is_lower and self._is_real_fall(key, run):
            return Kind.REGRESSION  # Also if unproven: a cache can only have helped.
        if own.phase.is_upper_bound:
            return Kind.UNPROVEN
        if not has_enough:
            return Kind.TOO_FEW
        if not is_lower:
            return Kind.WITHIN_THRESHOLD
        spread_is_known = own.gib_per_s >= min(rates) or self._runs_seen >= ENOUGH_FOR_A_SPREAD
        if spread_is_known and _could_be_usual(own, earlier, len(run)):
            return Kind.ORDINARY
        is_only_by_stalls = typical_share(own, earlier) >= 1 - self._threshold
        return Kind.STALLED if is_only_by_stalls else Kind.MAY_BE_CHANCE

    def _is_real_fall(self, key: _Key, run: _Run) -> bool:
        """Two tests can show a fall, and they share the chance of a false alarm.

        One takes this run by itself, without its stalled checkpoints. The other takes it together
        with the bad runs just before it, stalled checkpoints included.
        """
        own, earlier, comparisons = run[key], self._earlier(key), 2 * len(run)
        times = [each.typical_time for each in earlier]
        fall = significance.against_earlier(own.typical_time, times, comparisons)
        row = [1 / each[key].gib_per_s for each in (*self._bad_in_a_row, run) if key in each]
        if fall.is_a_fall_by(self._threshold) or not row[1:]:
            return fall.is_a_fall_by(self._threshold)
        times = [1 / each.gib_per_s for each in earlier]
        [fall] = significance.differences([row], times, comparisons, vary_alike=True)
        return fall.is_a_fall_by(self._threshold) and not _could_be_usual(own, earlier, len(run))


def typical_share(own: Rate, earlier: list[Rate]) -> float:
    """Its share of the usual rate, with stalled checkpoints left out on both sides."""
    return significance.typical([each.typical_time for each in earlier]) / own.typical_time


def is_moderate(own: Rate, earlier: list[Rate]) -> bool:
    """Whether its fall is small enough that noisy nights could explain it."""
    share = own.gib_per_s / statistics.median(each.gib_per_s for each in earlier)
    return share >= LEAST_WITH_STALLS and typical_share(own, earlier) >= _LEAST_TYPICAL


def _could_be_usual(own: Rate, earlier: list[Rate], comparisons: int) -> bool:
    """Whether a rate that has fallen lies within the earlier ones' spread, if they show one."""
    if not is_moderate(own, earlier):
        return False
    if len(earlier) < FEWEST_EARLIER or own.gib_per_s >= min(each.gib_per_s for each in earlier):
        return True
    times = [1 / each.gib_per_s for each in earlier]
    fall = significance.against_earlier(1 / own.gib_per_s, times, comparisons / _ORDINARY_ALARMS)
    return fall.low <= 1


def rates_of(run: JudgedRun) -> _Run:
    rates: _Run = {}
    for variant, name in itertools.product(run.variants, run.measured.phases):
        phase = variant.phase(name)
        own, gain = phase.timings.gib_per_s or 0, run.gain_if_alone(phase)
        typical = significance.typical(phase.timings.seconds_per_gib)
        rates[variant.name, name] = Rate(own, typical, run.run_dir, gain, phase)
    return rates
