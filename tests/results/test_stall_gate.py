"""Recorded stalls that halve a rate fail both gates."""

from dataclasses import replace

import pytest

from hpcckpt.results.compared.comparison import GivenRun, compare
from hpcckpt.results.compared.nightly import Gate, Kind
from hpcckpt.results.judged.cold import ColdVerdict
from hpcckpt.results.judged.stalls import Stall, Waits
from hpcckpt.results.judged.verdict import Answer
from tests.results.test_significance import report_of, result
from tests.synthetic import START

STEADY = [2.0, 2.02, 1.98, 2.01, 1.99]
NAMED = "1 stall (15 s in checkpoint 3 at 2026-01-01 00:00 UTC)"


def with_phase(run, name, **changes):
    first, *others = run.variants
    first = replace(first, **{name: replace(first.phase(name), **changes)})
    return replace(run, variants=[first, *others])


def steady(slowdown=1.0):
    times = [each * slowdown for each in STEADY]
    return report_of(result("orbax", times, times))


def frozen(seconds, is_recorded=True, phase="write"):
    times = [each + seconds * (number == 3) for number, each in enumerate(STEADY, 1)]
    run = report_of(result("orbax", *([times, STEADY] if phase == "write" else [STEADY, times])))
    stalls = [Stall(START, seconds, 3, ["x0"], seconds)] if is_recorded else []
    return with_phase(run, phase, waits=Waits(stalls, are_known=True))


def unproven(run):
    return with_phase(run, "read", cold=ColdVerdict("unproven", ""))


@pytest.mark.parametrize(
    ("base", "run", "threshold", "answer"),
    [
        (steady(), frozen(15), 0.1, Answer.FAIL),
        (steady(), frozen(15), 0.9, Answer.FAIL),
        (steady(), frozen(15), None, Answer.PASS),
        (steady(), frozen(15, is_recorded=False), 0.1, Answer.CANNOT_TELL),
        (steady(), frozen(9), 0.1, Answer.CANNOT_TELL),
        (steady(), unproven(frozen(15, phase="read")), 0.1, Answer.FAIL),
        (unproven(steady()), frozen(15, phase="read"), 0.1, Answer.CANNOT_TELL),
    ],
)
def test_compare(base, run, threshold, answer):
    found = compare([GivenRun(base), GivenRun(run)], threshold)
    assert found.exit_code is answer
    assert any(NAMED in each for each in found.problems) == (answer is Answer.FAIL)


@pytest.mark.parametrize(
    ("run", "kind"),
    [(frozen(15), Kind.HALVED), (frozen(15, False), Kind.STALLED), (frozen(9), Kind.STALLED)],
)
def test_history(run, kind):
    gate = Gate(0.1)
    for slowdown in (1, 1.02, 0.98):
        gate.judge(steady(slowdown))
    write, read = gate.judge(run)
    assert (write.kind, read.kind) == (kind, Kind.WITHIN_THRESHOLD)
    assert (write.answer is Answer.FAIL) == (NAMED in str(write)) == (kind is Kind.HALVED)
