"""history --baseline catches a slow decline, and accepts a new level."""

import shutil
from dataclasses import replace

import pytest

from hpcckpt.results.compared.baseline import against_baselines
from hpcckpt.results.compared.nightly import Gate, Kind
from hpcckpt.results.judged.verdict import Answer
from tests.results.test_gates import night, nightly_study
from tests.results.test_stall_gate import frozen, steady, unproven
from tests.support import hpcckpt, rendered

QUIET, NOISY = [1, 1.02, 0.98, 1.01, 0.99, 1], [1, 1.2, 0.85, 1.15, 0.9, 1.1]
BRIEF = "checkpoints=3"


def shared(run):
    return replace(run, measured=replace(run.measured, overlaps={"other": 5.0}))


def gate(*baselines):
    return hpcckpt("history runs", *(word for run in baselines for word in ("--baseline", run)))


@pytest.mark.parametrize(
    ("base", "nights", "run", "kind"),
    [
        (steady(), [], steady(1.05), Kind.WITHIN_THRESHOLD),
        (steady(), [], steady(1.3), Kind.SPREAD_UNKNOWN),
        (steady(), [], steady(2), Kind.REGRESSION),
        (steady(), QUIET, steady(1.3), Kind.REGRESSION),
        (steady(), [*QUIET, 1.3, 1.3], steady(1.3), Kind.REGRESSION),
        (steady(), NOISY, steady(1.3), Kind.ORDINARY),
        (steady(), NOISY, steady(1.8), Kind.MAY_BE_CHANCE),
        (steady(), QUIET, unproven(steady()), Kind.UNPROVEN),
        (steady(), QUIET, unproven(steady(1.3)), Kind.REGRESSION),
        (steady(), QUIET, shared(steady(1.3)), Kind.SHARED),
        (steady(), [], frozen(15, phase="read"), Kind.HALVED),
        (steady(), QUIET, frozen(9, phase="read"), Kind.STALLED),
        (frozen(9, phase="read"), QUIET, steady(1.3), Kind.REGRESSION),
        (unproven(steady()), QUIET, steady(2), Kind.BASELINE_UNPROVEN),
        (shared(steady()), QUIET, steady(), Kind.BASELINE_SHARED),
    ],
)
def test_a_read_against_its_baseline(base, nights, run, kind):
    _, read = against_baselines(run, [base], list(map(steady, nights)), 0.1)
    assert read.kind is kind


def test_it_catches_a_decline_that_the_neighbours_hide():
    runs = [steady(1.004**day * QUIET[day % 6]) for day in range(60)]
    nightly = Gate(0.1)
    assert {each.answer for run in runs[:3] for each in nightly.judge(run)} == {Answer.CANNOT_TELL}
    assert {each.answer for run in runs[3:] for each in nightly.judge(run)} == {Answer.PASS}
    found = against_baselines(runs[-1], runs[:1], runs[:-1], 0.1)
    assert {each.kind for each in found} == {Kind.REGRESSION}


@pytest.mark.parametrize("change", [{"seconds": 4.0}, {"source": "mgs:/new"}])
def test_naming_a_run_of_a_new_level_lets_the_gate_pass_again(change):
    old, *_ = [night(2 * each, BRIEF) for each in QUIET[:4]]
    new, newest = night(settings=BRIEF, **change), night(settings=BRIEF, **change)
    hpcckpt("history runs --threshold 10%").expect(1, "with --baseline")
    gate(old).expect(1)
    gate(newest).expect(3, "its own baseline")
    gate(shutil.move(new, "outside")).expect(0, "the threshold is 10%", "about the baseline's")
    night(settings=BRIEF, **change | {"seconds": 9.0})
    assert gate("outside").expect(1, "below the baseline's").text.count("REGRESSION.") == 2


def test_each_workload_has_its_own_baseline():
    small, large = night(2.0, BRIEF), night(8.0, f"{BRIEF} nodes=4")
    night(2.0, BRIEF), night(8.0, f"{BRIEF} nodes=4")
    gate(small, large).expect(0)
    gate(small).expect(3, "No baseline is like it")


def test_a_study_stands_for_its_runs():
    first = nightly_study("a", 2.0, "engine=orbax,raw --checkpoints 3").parent
    nightly_study("b", 8.0, "engine=orbax,raw --checkpoints 3")
    assert [
        run["regression"]
        for run in hpcckpt(f"history runs --json --baseline {first}").expect(1).json["runs"]
    ] == [False, False, True, False]
    shutil.rmtree(next(first.glob("01-*")))
    gate(first).expect(1, "Name each of its other runs")


def test_a_baseline_that_cannot_serve_passes_no_gate():
    unfit = {
        night(2.0, f"{BRIEF} nodes=4"): "No new run is like the baseline",
        night(2.0, f"{BRIEF} engine=raw"): "No new run is like the baseline",
        night(2.0, f"{BRIEF} engine=orbax,raw"): "lacks the baseline's raw",
        night(2.0, BRIEF, warm=[0]): "is invalid",
    }
    good = night(2.0, BRIEF)
    unfit = {shutil.move(run, run.name): words for run, words in unfit.items()}
    night(2.0, BRIEF)
    for run, words in unfit.items():
        gate(good, run).expect(1, words)
    gate(good, rendered("--site slurm")).expect(3, "is unfinished")
    gate("nowhere").expect(2, "--baseline")
    gate("").expect(2, "--baseline: it is empty")
