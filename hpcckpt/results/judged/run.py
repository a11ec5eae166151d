"""A run with all that has been concluded from it. Every page and export is made from this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.engines.spec import Limit
from hpcckpt.plan.plan import Phase
from hpcckpt.results.judged.cold import ColdVerdict
from hpcckpt.results.judged.cures import Advice
from hpcckpt.results.judged.interval import Interval
from hpcckpt.results.judged.slow_nodes import NodeTimes
from hpcckpt.results.judged.slow_targets import TargetTimes
from hpcckpt.results.judged.stalls import Waits
from hpcckpt.results.judged.timeline import Timeline, timeline_of
from hpcckpt.results.judged.tuning import Tuning
from hpcckpt.results.judged.verdict import Verdict
from hpcckpt.results.measured.asked import Asked
from hpcckpt.results.measured.run import MeasuredRun, Variant
from hpcckpt.results.measured.timings import Timings
from hpcckpt.storage.filesystems.striping import describe

_NEGLIGIBLE_GAIN = 1.02


class Cause(NamedTuple):
    """What limited a rate, with the evidence and what to try."""

    limit: Limit
    why: Advice


@dataclass(frozen=True)
class JudgedPhase:
    """One variant's saves, or its restores."""

    timings: Timings
    nodes: NodeTimes = field(default_factory=NodeTimes)
    targets: TargetTimes = field(default_factory=TargetTimes)
    waits: Waits = field(default_factory=Waits)
    share_of_raw: float | None = None
    cause: Cause | None = None  # Only a sound run of hpcckpt's has one.
    cold: ColdVerdict | None = None  # Only restores have one.
    cold_cure: Advice = field(default_factory=Advice)

    @property
    def cache(self) -> str:
        return self.cold.cache if self.cold else ""

    @property
    def is_upper_bound(self) -> bool:
        """Whether a cache may have helped, so that the storage may be slower than these rates."""
        return self.cache in ("warm", "unproven")

    @cached_property
    def timeline(self) -> Timeline | None:
        return timeline_of(self.timings.steps, self.waits.stalls)

    def shown(self, rate: float | None) -> str:
        """One of its rates as text, with "at most" if it is an upper bound."""
        return text.rate(rate, self.is_upper_bound)


@dataclass(frozen=True)
class JudgedVariant:
    measured: Variant
    write: JudgedPhase
    read: JudgedPhase
    in_loop: JudgedPhase | None = None  # The restores inside the write job.
    intervals: Sequence[Interval] = ()

    @property
    def name(self) -> str:
        return self.measured.name

    @property
    def engine(self) -> str:
        return self.measured.engine

    def phase(self, name: Phase) -> JudgedPhase:
        return self.write if name == "write" else self.read

    @property
    def named_phases(self) -> dict[str, JudgedPhase]:
        """By their names in tables and exports. A write with no times is left out."""
        write = {"write": self.write} if self.write.timings.seconds else {}
        in_loop = {"restore in loop": self.in_loop} if self.in_loop else {}
        return write | {"read": self.read} | in_loop

    @property
    def phases(self) -> list[JudgedPhase]:
        """Those that have been timed."""
        return [each for each in self.named_phases.values() if each.timings.seconds]


@dataclass(frozen=True)
class JudgedRun:
    measured: MeasuredRun
    asked: Asked
    variants: Sequence[JudgedVariant]
    verdict: Verdict
    tuning: Tuning | None = None

    @property
    def run_dir(self) -> str:
        return self.measured.run_dir

    @property
    def featured(self) -> JudgedVariant | None:
        """The variant shown in detail: a sweep's winner, or the first that training could use."""
        winner = self.tuning.winner if self.tuning else None
        return min(
            self.variants, key=lambda v: (v.name != winner, v.measured.is_ceiling), default=None
        )

    def with_read(self, cache: str) -> list[JudgedVariant]:
        """The variants whose read is complete, and is "cold", "warm" or "unproven" as given."""
        return [each for each in self.variants if self.measured.read and each.read.cache == cache]

    def is_sound(self, phase: JudgedPhase) -> bool:
        """Whether this phase's rate can be trusted. A warm read spoils only its own rate."""
        is_too_warm = phase.cache == "warm" or (
            phase.is_upper_bound and self.asked.settings.require_cold
        )
        others = [each for each in self.verdict.findings if each.check != "cold_read"]
        is_sound = self.verdict._replace(findings=others).is_sound
        return is_sound and not is_too_warm and bool(phase.timings.bytes_over_time)

    @property
    def was_alone(self) -> bool:
        """Whether no run is known to have shared its file system for long enough to matter."""
        phases = [each for variant in self.variants for each in (variant.write, variant.read)]
        return all(self.gain_if_alone(each) < _NEGLIGIBLE_GAIN for each in phases)

    def gain_if_alone(self, phase: JudgedPhase) -> float:
        """At most how many times as fast the phase would have been without the other runs.

        It assumes the worst: that the phase made no progress while it shared the file system.
        """
        shared, total = sum(self.measured.overlaps.values()), sum(phase.timings.seconds)
        if not shared:
            return 1
        return total / (total - shared) if shared < total else math.inf

    def verified(self, restores: JudgedPhase) -> bool | None:
        """Whether every restored byte was verified. None where that cannot be done."""
        measured = self.measured
        if measured.mlperf or measured.checksummed_share not in (None, 1):
            return None
        return None if self.verdict.has("absent_chunks") else restores.timings.is_complete

    def what_was_checked(self, restores: JudgedPhase) -> str:
        share = self.measured.checksummed_share
        if self.measured.mlperf or not restores.timings.is_complete:
            return ""
        if share is None:
            return "every byte is what was written."
        chunks = "every chunk was there and decoded"
        if self.verdict.has("absent_chunks"):
            chunks = "every chunk that is there decoded"
        if share == 1:
            return f"{chunks}, and passed its checksum."
        if share:
            covered = text.percent(share)
            return f"{chunks}. Checksums cover {covered}; the other values cannot be verified."
        return f"{chunks}. The checkpoint has no checksums, so its values cannot be verified."

    @property
    def location(self) -> str:
        """The file system, the checkpoint folder and its striping, in one line."""
        storage, layout = self.measured.storage, self.measured.folder_layout
        striping = f" ({describe(layout)})" if layout else ""
        folder = self.asked.settings.checkpoint_folder
        return f"{storage.type} at {folder}{striping}" if storage else ""


def headline(verdict: Verdict, runs: Sequence[JudgedRun]) -> str:
    """The verdict on these runs, with what a reader must know before any figure."""
    words = verdict.validity if any(r.measured.mlperf for r in runs) else verdict.outcome.heading
    if verdict.valid and verdict.uses_hpc_exemption:
        words += " under the HPC exemption"
    if verdict.is_sound and any(run.with_read("unproven") for run in runs):
        words += " (the read is unproven, so its rate is an upper bound)"
    return words
