"""The saves or the restores of one variant, their rates, and what the saves cost training."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

from hpcckpt.records.metadata import Node, Step, TracedStep
from hpcckpt.records.samples import NodeSample
from hpcckpt.storage.filesystems.mounts import Mount
from hpcckpt.storage.stages import Stage
from hpcckpt.text import GIB

_STANDARD_ERRORS = 3  # Neighbouring training steps are alike, so two would claim too much.


class TimedStep(NamedTuple):
    step: Step
    samples: Sequence[NodeSample]  # One for each of the hosts.
    hosts: Sequence[Node]


class Published(NamedTuple):
    """The GiB/s in a summary of mlpstorage's."""

    mean_of_rates: float | None
    bytes_over_time: float | None


@dataclass(frozen=True, kw_only=True)
class Timings:
    """Rates are in GiB/s. All that is derived is None, or empty, unless `is_complete`."""

    bytes_per_checkpoint: int
    seconds: Sequence[float] = ()
    is_complete: bool = False  # The phase is complete, and a read has been verified.
    timed: Sequence[TimedStep] = ()  # Empty in MLPerf's results.
    mount: Mount = field(default_factory=Mount)
    published: Published | None = None
    rehearsal_seconds: float | None = None  # Of the first step, which no rate includes.

    def without_samples(self) -> Self:
        return replace(self, timed=[each._replace(samples=()) for each in self.timed])

    @cached_property
    def steps(self) -> list[Step]:
        return [each.step for each in self.timed]

    @cached_property
    def rates(self) -> list[float]:
        """A rate for each checkpoint."""
        seconds = self.seconds if self.is_complete else ()
        return [self.bytes_per_checkpoint / GIB / time for time in seconds]

    @property
    def gib_per_s(self) -> float | None:
        """The headline rate: bytes over time, or for MLPerf's results their own mean of rates."""
        return self.published.mean_of_rates if self.published else self.bytes_over_time

    @cached_property
    def bytes_over_time(self) -> float | None:
        if self.rates:
            return self.bytes_per_checkpoint / GIB / statistics.fmean(self.seconds)
        return self.published.bytes_over_time if self.published else None

    @property
    def mean_of_rates(self) -> float | None:
        if self.published:
            return self.published.mean_of_rates
        return statistics.fmean(self.rates) if self.rates else None

    @property
    def median_rate(self) -> float | None:
        return statistics.median(self.rates) if self.rates else None

    @property
    def seconds_per_gib(self) -> list[float]:
        """For each checkpoint. These can be compared between runs of different sizes."""
        return [1 / rate for rate in self.rates if rate]

    @property
    def _complete_steps(self) -> list[Step]:
        return self.steps if self.is_complete else []

    @property
    def cpu_seconds_per_gib(self) -> float | None:
        if not (steps := self._complete_steps):
            return None
        return statistics.fmean(s.cpu_seconds for s in steps) / (self.bytes_per_checkpoint / GIB)

    @cached_property
    def stages(self) -> dict[str, float]:
        """Mean seconds, which sum to the mean step. Empty unless every step has recorded them."""
        steps = self._complete_steps
        if not all(step.stages for step in steps):
            return {}
        names = [stage.value for stage in Stage if any(stage in step.stages for step in steps)]
        return {name: statistics.fmean(s.stages.get(name, 0) for s in steps) for name in names}

    @property
    def cores(self) -> float | None:
        """The cores that all the ranks together may use."""
        return min((step.cores or 0 for step in self._complete_steps), default=0) or None

    @cached_property
    def cpu_share(self) -> float | None:
        """The share of those cores' time that the ranks used."""
        used = sum(step.cpu_seconds for step in self.steps)
        return min(1.0, used / (self.cores * sum(self.seconds))) if self.cores else None

    @cached_property
    def busy_share(self) -> float | None:
        """The share of those cores' time that any program used."""
        known = [step.busy_share for step in self._complete_steps if step.busy_share is not None]
        is_known = known and len(known) == len(self.seconds)
        return statistics.fmean(known, self.seconds) if is_known else None

    @property
    def o_direct(self) -> bool:
        steps = self._complete_steps
        return bool(steps) and all(step.direct_bytes >= step.moved_bytes > 0 for step in steps)


class TrainingLoss(NamedTuple):
    """The training time that each save took away, from the steps of the stand-in loop."""

    seconds: list[float]
    error_seconds: list[float]  # How far each may be off.
    step_seconds: float  # Of an undisturbed step.
    trace: list[TracedStep]  # The steps through the save whose loss is the median.


def training_loss(saves: Sequence[Step], asked_step_seconds: float) -> TrainingLoss:
    losses = [_loss(save) for save in saves]
    baselines = [save.training.baseline_step_seconds for save in saves if save.training]
    traces = [s.training.trace for s in sorted(saves, key=_loss) if s.training and s.training.trace]
    return TrainingLoss(
        seconds=[lost for lost, _ in losses],
        error_seconds=[error for _, error in losses],
        step_seconds=statistics.median(baselines or [asked_step_seconds]),
        trace=traces[len(traces) // 2] if traces else [],
    )


def _loss(save: Step) -> tuple[float, float]:
    """The seconds lost, and how far that may be off."""
    loop = save.training
    if loop is None:  # The engine holds no device state, so training would have had to wait.
        return save.seconds, 0.0
    lost = loop.seconds - loop.steps * loop.baseline_step_seconds
    # The steps through the save vary, and the baseline's own error counts for each of them.
    error = loop.baseline_deviation * math.sqrt(loop.steps + loop.steps**2 / loop.baseline_steps)
    return max(lost, save.blocking_seconds), _STANDARD_ERRORS * error
