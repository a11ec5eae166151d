"""A run with all that has been concluded from it. judge.py makes one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from hpcckpt.engines.spec import Limit
from hpcckpt.plan.plan import Phase
from hpcckpt.results.judged.cold import ColdVerdict
from hpcckpt.results.judged.interval import Interval
from hpcckpt.results.judged.slow_nodes import NodeTimes
from hpcckpt.results.judged.slow_targets import TargetTimes
from hpcckpt.results.judged.stalls import Stall
from hpcckpt.results.judged.statements import Statement
from hpcckpt.results.judged.verdict import Verdict
from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.run import MeasuredRun, Variant
from hpcckpt.results.measured.timings import Timings

_NEGLIGIBLE_GAIN = 1.02


@dataclass(frozen=True)
class Cause:
    limit: Limit
    evidence: Statement


@dataclass(frozen=True)
class JudgedPhase:
    """One variant's write, or its read."""

    timings: Timings
    nodes: NodeTimes
    cold: ColdVerdict | None = None  # Of a read.
    cold_cure: Statement | None = None
    cause: Cause | None = None
    share_of_raw: float | None = None
    stalls: Sequence[Stall] = ()
    has_timeline: bool = False  # So its stalls are known.
    longest_other_wait: float = 0  # For storage, which is not known to be a stall.
    targets: TargetTimes = field(default_factory=TargetTimes)

    @property
    def cache(self) -> str:
        return self.cold.cache if self.cold else ""

    @property
    def longest_stall(self) -> float:
        """In seconds, or 0 if there was none."""
        return max((each.seconds for each in self.stalls), default=0)

    @property
    def is_upper_bound(self) -> bool:
        """Whether the storage itself may be slower than its rates."""
        return self.cache in ("warm", "unproven")


@dataclass(frozen=True)
class JudgedVariant:
    measured: Variant
    write: JudgedPhase
    read: JudgedPhase
    in_loop: JudgedPhase | None = None
    intervals: Sequence[Interval] = ()

    @property
    def name(self) -> str:
        return self.measured.name

    def phase(self, name: Phase) -> JudgedPhase:
        return self.write if name == "write" else self.read

    @property
    def phases(self) -> list[JudgedPhase]:
        """Those that have been timed."""
        return [
            each for each in (self.write, self.read, self.in_loop) if each and each.timings.seconds
        ]


class Placing(msgspec.Struct, frozen=True):
    name: str
    seconds: float  # Of a save and a restore: the median, then the range.
    fastest: float
    slowest: float
    remark: Statement  # Against the user's own settings.
    lost_share: float | None = None  # Of the training time, at its best interval.


class Tuning(msgspec.Struct, frozen=True):
    ranking: list[Placing]
    winner: str  # The user's own settings, unless a variant is really better.
    conclusion: Statement
    orbax_code: str
    maxtext_settings: Statement
    advises_change: bool
    maxtext_command: Statement | None = None  # If the run was given as MaxText's.


@dataclass(frozen=True)
class JudgedRun:
    measured: MeasuredRun
    asked: Asked
    variants: Sequence[JudgedVariant]
    verdict: Verdict
    tuning: Tuning | None = None
    caveats: Sequence[Statement] = ()
    background: Sequence[Statement] = ()

    @property
    def run_dir(self) -> str:
        return self.measured.run_dir

    @property
    def was_alone(self) -> bool:
        """Whether no run is known to have shared its file system for long enough to matter."""
        phases = [each for variant in self.variants for each in (variant.write, variant.read)]
        return all(self.gain_if_alone(each) < _NEGLIGIBLE_GAIN for each in phases)

    def gain_if_alone(self, phase: JudgedPhase) -> float:
        """The most times as fast that it could have been, if sharing had stopped it altogether."""
        shared, total = sum(self.measured.overlaps.values()), sum(phase.timings.seconds)
        if not shared:
            return 1
        return total / (total - shared) if shared < total else math.inf

    def holds(self, phase: JudgedPhase) -> bool:
        """Whether its rate stands. A read that was not cold enough spoils only its own."""
        is_too_warm = phase.cache == "warm" or (
            phase.is_upper_bound and self.asked.settings.require_cold
        )
        others = [each for each in self.verdict.findings if each.check != "cold_read"]
        is_sound = self.verdict._replace(findings=others).is_sound
        return is_sound and not is_too_warm and bool(phase.timings.bytes_over_time)

    def reads(self, cache: str) -> list[JudgedVariant]:
        """The variants whose complete read was so."""
        return [each for each in self.variants if self.measured.read and each.read.cache == cache]

    @property
    def featured(self) -> JudgedVariant | None:
        """The one shown in detail: a sweep's winner, or the first that training could use."""
        winner = self.tuning.winner if self.tuning else None
        return min(
            self.variants, key=lambda v: (v.name != winner, v.measured.is_ceiling), default=None
        )
