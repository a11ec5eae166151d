"""A stand-in training loop, which runs before, through and after a save."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from hpcckpt.engines.engine import TrainingWork
from hpcckpt.plan.estimates import LEAST_BASELINE_STEPS, LONGEST_BASELINE_SECONDS
from hpcckpt.ranks.world import World
from hpcckpt.records.metadata import TracedStep, TrainingSteps

_CALIBRATION_ROUNDS = 8
_NEAR_ENOUGH = 0.05
_MOST_GROWTH = 30  # A round's largest factor. A tiny step is mostly the cost of its dispatch.
_MOST_TRACED = 60


class Steps(NamedTuple):
    """Consecutive training steps. The times are by `time.perf_counter`."""

    start: float
    ends: list[float]
    cpu_seconds: float

    @property
    def seconds(self) -> list[float]:
        return [end - start for start, end in itertools.pairwise([self.start, *self.ends])]


class TrainingLoop:
    """All ranks must make each call. They meet after each step, as in an all-reduce."""

    def __init__(self, world: World, work: TrainingWork, step_seconds: float) -> None:
        """Calibrates the amount of work that takes `step_seconds` while all ranks run it."""
        self._world, self._work, self._step_seconds, self._units = world, work, step_seconds, 1
        for _ in range(_CALIBRATION_ROUNDS):
            seconds = world.comm.bcast(statistics.median(self.undisturbed(3).seconds))
            if abs(seconds / step_seconds - 1) < _NEAR_ENOUGH:
                break
            self._units = max(1, round(self._units * min(step_seconds / seconds, _MOST_GROWTH)))

    def undisturbed(self, count: int = LEAST_BASELINE_STEPS) -> Steps:
        self.until(lambda: True)  # The first may compile, and finds the caches cold.
        numbers = itertools.count(1)
        return self.until(lambda: next(numbers) >= count)

    def baseline_steps_after(self, through: Steps) -> int:
        """About as many steps as ran through the save, since each adds the baseline's error."""
        most = math.ceil(LONGEST_BASELINE_SECONDS / self._step_seconds)
        return max(LEAST_BASELINE_STEPS, min(len(through.ends), most))

    def until(self, is_done: Callable[[], bool], since: Steps | None = None) -> Steps:
        """Runs steps until every rank is done. The first counts from `since`, if that is given."""
        start, _, cpu_at_start = since or no_steps_yet()
        ends: list[float] = []
        while True:
            self._work(self._units)
            all_are_done = self._world.all_true(is_done())
            ends.append(time.perf_counter())
            if all_are_done:
                return Steps(start, ends, time.process_time() - cpu_at_start)


def no_steps_yet() -> Steps:
    return Steps(time.perf_counter(), [], time.process_time())


def summarise(before: Steps, through: Steps, after: Steps, with_trace: bool) -> TrainingSteps:
    baseline = before.seconds + after.seconds
    trace = []
    for part in (before, through, after) if with_trace else ():
        steps = [
            TracedStep(round(end - through.start, 4), round(seconds, 4))
            for end, seconds in zip(part.ends, part.seconds, strict=True)
        ]
        trace += _thinned(steps)
    return TrainingSteps(
        steps=len(through.ends),
        seconds=through.ends[-1] - through.start,
        baseline_steps=len(baseline),
        baseline_step_seconds=statistics.fmean(baseline),
        baseline_deviation=statistics.stdev(baseline),
        trace=trace,
    )


def cpu_of_the_save(before: Steps, through: Steps, after: Steps) -> float:
    """This rank's CPU seconds during the save, less those of as many undisturbed steps."""
    of_a_step = (before.cpu_seconds + after.cpu_seconds) / (len(before.ends) + len(after.ends))
    return max(0.0, through.cpu_seconds - len(through.ends) * of_a_step)


def _thinned(steps: list[TracedStep]) -> list[TracedStep]:
    """Keeps the slowest of every few steps, so that a stall stays in view."""
    few = math.ceil(len(steps) / _MOST_TRACED)
    groups = (steps[first : first + few] for first in range(0, len(steps), few))
    return [max(group, key=lambda step: step.seconds) for group in groups]
