"""What a run was asked to reach, each beside its figure."""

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


def targets_of(run: JudgedRun) -> list[Target]:
    return [*_rates(run), *_stalls(run)]


def _rates(run: JudgedRun) -> Iterator[Target]:
    """A read that is not proven cold can miss a target, and never meets one."""
    for name in PHASES:
        least = getattr(run.asked.settings, f"min_{name}") / GIB
        for variant in run.variants if least else ():
            phase = variant.phase(name)
            rate = phase.timings.headline
            answer = Answer.PASS if rate and not phase.is_upper_bound else Answer.CANNOT_TELL
            answer = Answer.FAIL if rate and rate < least else answer
            yield Target(f"min_{name}", variant.name, least, rate, "GiB/s", answer)


def _stalls(run: JudgedRun) -> Iterator[Target]:
    """A longer wait that may not have been a stall neither meets the target nor misses it."""
    most = run.asked.settings.max_stall
    for variant in run.variants if most else ():
        longest = max((phase.longest_stall for phase in variant.phases), default=0)
        is_known = bool(run.measured.read) and all(
            p.has_timeline and p.longest_other_wait <= most for p in variant.phases
        )
        answer = Answer.FAIL if longest > most else Answer.PASS if is_known else Answer.CANNOT_TELL
        measured = None if answer is Answer.CANNOT_TELL else longest
        yield Target("max_stall", variant.name, most, measured, "s", answer)
