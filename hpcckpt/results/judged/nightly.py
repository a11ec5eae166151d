"""The gate of `history`: each run of a workload is held against the earlier ones that it passed."""

import enum
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from hpcckpt.plan.plan import Phase
from hpcckpt.results.judged import significance
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun
from hpcckpt.results.judged.stall_gate import LEAST_WITH_STALLS, halving_stalls
from hpcckpt.results.judged.statements import Statement
from hpcckpt.results.judged.verdict import Answer

FEWEST_EARLIER = 3
MOST_EARLIER = 30
ENOUGH_FOR_A_SPREAD = 5  # With fewer earlier runs, only what they have shown is ordinary.
# The ordinary range is the test's own, with this many times its chance of a false alarm.
_ORDINARY_ALARMS = 2
# However much the runs vary, less than this share of the usual rate is never ordinary.
_LEAST_TYPICAL = 0.6


class Kind(enum.Enum):
    """What a rate is found to be. Its value is the template for that."""

    WITHIN_THRESHOLD = "No regression."
    ORDINARY = "No regression: the earlier runs vary as much."
    REGRESSION = "REGRESSION."
    HALVED = "REGRESSION, with {stalls}."
    MAY_BE_CHANCE = "It may be a bad day. Another run or two would settle it."
    STALLED = "Stalled checkpoints lower it. Another run would tell if they recur."
    TOO_FEW = "Needs {fewest} good earlier runs of this workload, and has {earlier}."
    TOO_FEW_ALONE = f"{TOO_FEW} Those that shared the file system with another run do not count."
    SHARED = "It shared the file system with another run. Repeat it alone."
    UNPROVEN = "The read is unproven. A cold read would settle it."
    SPREAD_UNKNOWN = "It may be a bad day. It takes {for_spread} earlier runs to tell."
    BASELINE_UNPROVEN = "The baseline's read is unproven. Name one whose read was cold."
    BASELINE_SHARED = "The baseline shared the file system with another run. Name another."


class Measured(NamedTuple):
    rate: float
    typical_time: float  # For a GiB, without stalled checkpoints.
    is_upper_bound: bool
    run_dir: str
    gain_if_alone: float
    phase: JudgedPhase


_Key = tuple[str, Phase]  # A variant's name, and a phase.
_Run = dict[_Key, Measured]


class Judgement(NamedTuple):
    """Of one rate of one run."""

    name: str
    phase: Phase
    kind: Kind
    rate: float
    earlier_rates: list[float]
    outdone_by: str = ""  # An earlier run so much faster that this one will not count as good.
    baseline: str = ""  # If it is held against this run alone.
    stalls: Statement | None = None

    @property
    def answer(self) -> Answer:
        if self.kind in (Kind.WITHIN_THRESHOLD, Kind.ORDINARY):
            return Answer.PASS
        return Answer.FAIL if self.kind in (Kind.REGRESSION, Kind.HALVED) else Answer.CANNOT_TELL

    @property
    def share_of_usual(self) -> float:
        return self.rate / statistics.median(self.earlier_rates or [self.rate])

    @property
    def statement(self) -> Statement:
        earlier, change = self.earlier_rates or [self.rate], self.share_of_usual - 1
        words = (
            "{name}, {phase}: " + "at most " * (self.kind is Kind.UNPROVEN) + "{rate:figure} GiB/s"
        )
        if self.earlier_rates:
            side = ", {change:.0%} " + ("below" if change < 0 else "above")
            words += side if abs(change) >= 0.005 else ", about"
            usual = " the usual {usual:figure} ({earlier:count earlier run}: "
            usual += "{least:figure} to {most:figure})"
            words += " the baseline's {usual:figure}" if self.baseline else usual
        words += f". {self.kind.value}"
        if self.kind is Kind.TOO_FEW and self.outdone_by:
            words += (
                " A run that is this far below {outdone_by} does not count as good. If that one "
                "was unusually fast, name a usual run with --baseline."
            )
        return Statement(
            words,
            **self._asdict(),
            change=abs(change),
            usual=statistics.median(earlier),
            least=min(earlier),
            most=max(earlier),
            earlier=len(self.earlier_rates),
            fewest=FEWEST_EARLIER,
            for_spread=ENOUGH_FOR_A_SPREAD + 1,
        )


class Gate:
    """Give it a workload's sound runs, oldest first.

    It never learns from a run that it failed, or a fall would become the usual. A run that it
    doubted counts once a later one has shown that the fall did not last.
    """

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._good: dict[_Key, list[Measured]] = defaultdict(list)
        self._bad_in_a_row: list[_Run] = []
        self._doubted: list[_Run] = []
        self._runs_seen, self._has_seen_sharing = 0, False

    def judge(self, judged: JudgedRun) -> list[Judgement]:
        run = dict(rates_of(judged))
        judgements = [self._judgement(key, run) for key in run]
        judgements = [self._unless_shared(each, run[each.name, each.phase]) for each in judgements]
        self._has_seen_sharing |= not judged.was_alone
        if judged.was_alone:  # One that shared the file system is no measure of the usual.
            answer = Answer.worst([judged.verdict.exit_code, *(each.answer for each in judgements)])
            self._learn(run, judgements, has_failed=answer is Answer.FAIL)
        self._runs_seen += 1
        return judgements

    def _unless_shared(self, found: Judgement, own: Measured) -> Judgement:
        has_fallen = found.kind in (Kind.REGRESSION, Kind.MAY_BE_CHANCE, Kind.STALLED)
        alone = found.share_of_usual * own.gain_if_alone
        if has_fallen and own.gain_if_alone > 1 and alone >= 1 - self._threshold:
            return found._replace(kind=Kind.SHARED)
        is_short = found.kind is Kind.TOO_FEW and self._has_seen_sharing
        return found._replace(kind=Kind.TOO_FEW_ALONE) if is_short else found

    def _judgement(self, key: _Key, run: _Run) -> Judgement:
        own, earlier = run[key], self._earlier(key)
        is_outdone = earlier and not is_moderate(own, earlier)
        fastest = max(earlier, key=lambda each: each.rate).run_dir if is_outdone else ""
        found = Judgement(*key, self._kind(key, run), own.rate, [e.rate for e in earlier], fastest)
        stalls = halving_stalls(own.phase, found.share_of_usual)
        return found._replace(kind=Kind.HALVED, stalls=stalls) if stalls else found

    def _earlier(self, key: _Key) -> list[Measured]:
        return self._good[key][-MOST_EARLIER:]

    def _learn(self, run: _Run, judgements: list[Judgement], has_failed: bool) -> None:
        fallen = [j for j in judgements if j.share_of_usual < 1 - self._threshold]
        keys = [(each.name, each.phase) for each in fallen if each.kind is not Kind.ORDINARY]
        if has_failed or not all(_could_be_usual(run[k], self._earlier(k), len(run)) for k in keys):
            self._bad_in_a_row = [*self._bad_in_a_row[-MOST_EARLIER:], run]
            if not has_failed and all(is_moderate(run[k], self._earlier(k)) for k in keys):
                self._doubted.append(run)
            return
        for good in [run] if fallen else [*self._doubted, run]:
            for key, measured in good.items():
                self._good[key] += [] if measured.is_upper_bound else [measured]
        self._bad_in_a_row, self._doubted = [], self._doubted if fallen else []

    def _kind(self, key: _Key, run: _Run) -> Kind:
        own, earlier = run[key], self._earlier(key)
        has_enough = len(earlier) >= FEWEST_EARLIER
        rates = [each.rate for each in earlier]
        is_lower = has_enough and own.rate < statistics.median(rates) * (1 - self._threshold)
        if is_lower and self._is_real_fall(key, run):
            return Kind.REGRESSION  # Also if unproven: a cache can only have helped.
        if own.is_upper_bound:
            return Kind.UNPROVEN
        if not has_enough:
            return Kind.TOO_FEW
        if not is_lower:
            return Kind.WITHIN_THRESHOLD
        is_known = own.rate >= min(rates) or self._runs_seen >= ENOUGH_FOR_A_SPREAD
        if is_known and _could_be_usual(own, earlier, len(run)):
            return Kind.ORDINARY
        is_typical = typical_share(own, earlier) < 1 - self._threshold
        return Kind.MAY_BE_CHANCE if is_typical else Kind.STALLED

    def _is_real_fall(self, key: _Key, run: _Run) -> bool:
        """There are two ways to show it, which share the chance of a false alarm.

        A run by itself is judged without its stalled checkpoints. Bad runs in a row are judged
        together, with them.
        """
        own, earlier, comparisons = run[key], self._earlier(key), 2 * len(run)
        times = [each.typical_time for each in earlier]
        fall = significance.against_earlier(own.typical_time, times, comparisons)
        row = [1 / each[key].rate for each in (*self._bad_in_a_row, run) if key in each]
        if fall.is_a_fall_by(self._threshold) or not row[1:]:
            return fall.is_a_fall_by(self._threshold)
        times = [1 / each.rate for each in earlier]
        [fall] = significance.differences([row], times, comparisons, vary_alike=True)
        return fall.is_a_fall_by(self._threshold) and not _could_be_usual(own, earlier, len(run))


def typical_share(own: Measured, earlier: list[Measured]) -> float:
    """Of the usual rate, with stalled checkpoints left out on both sides."""
    return significance.typical([each.typical_time for each in earlier]) / own.typical_time


def is_moderate(own: Measured, earlier: list[Measured]) -> bool:
    share = own.rate / statistics.median(each.rate for each in earlier)
    return share >= LEAST_WITH_STALLS and typical_share(own, earlier) >= _LEAST_TYPICAL


def _could_be_usual(own: Measured, earlier: list[Measured], comparisons: int) -> bool:
    """Whether a rate that has fallen lies within the earlier ones' spread, if they show one."""
    if not is_moderate(own, earlier):
        return False
    if len(earlier) < FEWEST_EARLIER or own.rate >= min(each.rate for each in earlier):
        return True
    times = [1 / each.rate for each in earlier]
    fall = significance.against_earlier(1 / own.rate, times, comparisons / _ORDINARY_ALARMS)
    return fall.low <= 1


def rates_of(run: JudgedRun) -> Iterator[tuple[_Key, Measured]]:
    for variant in run.variants:
        for name in run.measured.phases:
            phase = variant.phase(name)
            typical = significance.typical(phase.timings.seconds_per_gib)
            measured = Measured(
                phase.timings.headline or 0,
                typical,
                phase.is_upper_bound,
                run.run_dir,
                run.gain_if_alone(phase),
                phase,
            )
            yield (variant.name, name), measured
