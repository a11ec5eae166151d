"""The targets of a run (--min-write, --min-read and --max-stall), each beside its figure."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from hpcckpt.plan.plan import PHASES
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.verdict import Answer
from hpcckpt.text import GIB


class Target(NamedTuple):
    setting: str
    variant: str
    limit: float
    measured: float | None
    unit: Literal["GiB/s", "s"]
    answer: Answer

    @property
    def is_met(self) -> bool | None:
        return None if self.answer is Answer.CANNOT_TELL else self.answer is Answer.PASS


def targets_of(run: JudgedRun) -> list[Target]:
    """A run that is not sound neither meets a target nor misses it."""
    targets = targets_by_figures(run)
    if run.verdict.is_sound:
        return targets
    return [each._replace(answer=Answer.CANNOT_TELL) for each in targets]


def targets_by_figures(run: JudgedRun) -> list[Target]:
    """For the checks, which run before it is known whether the run is sound."""
    return [*_rates(run), *_stalls(run)]


def _rates(run: JudgedRun) -> Iterator[Target]:
    """A read that is not proven cold can miss a target, and never meets one."""
    for name in PHASES:
        least = getattr(run.asked.settings, f"min_{name}") / GIB
        for variant in run.variants if least else ():
            phase = variant.phase(name)
            rate = phase.timings.gib_per_s
            answer = Answer.PASS if rate and not phase.is_upper_bound else Answer.CANNOT_TELL
            answer = Answer.FAIL if rate and rate < least else answer
            yield Target(f"min_{name}", variant.name, least, rate, "GiB/s", answer)


def _stalls(run: JudgedRun) -> Iterator[Target]:
    """A longer wait that may not have been a stall neither meets the target nor misses it."""
    most = run.asked.settings.max_stall
    for variant in run.variants if most else ():
        waits = [phase.waits for phase in variant.phases]
        longest = max((each.longest_stall for each in waits), default=0)
        is_known = run.measured.read and all(w.are_known and w.longest_other <= most for w in waits)
        answer = Answer.FAIL if longest > most else Answer.PASS if is_known else Answer.CANNOT_TELL
        measured = None if answer is Answer.CANNOT_TELL else longest
        yield Target("max_stall", variant.name, most, measured, "s", answer)
