"""How often the advice is wrong, in seeded simulations of the commands' own code."""

import numpy as np
import pytest

from hpcckpt.plan.division import DivisionEntry
from hpcckpt.records.metadata import Node
from hpcckpt.records.samples import NodeSample
from hpcckpt.results.compared.comparison import GivenRun, compare
from hpcckpt.results.compared.nightly import Gate
from hpcckpt.results.judged import significance
from hpcckpt.results.judged.cold import ColdVerdict
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.judged.slow_nodes import node_times
from hpcckpt.results.judged.tuning import rank
from hpcckpt.results.judged.verdict import Answer, Verdict
from hpcckpt.results.measured.asked import Asked, asked_by
from hpcckpt.results.measured.run import MeasuredRun, Variant
from hpcckpt.results.measured.timings import TimedStep, Timings, TrainingLoss
from tests.support import plan_of


@pytest.fixture
def times():
    """Draws times with this spread. A tenth of the draws have one checkpoint that stalls."""
    random = np.random.default_rng(14)

    def draw(count, spread, median=2.0):
        drawn = median * random.lognormal(0, spread, count)
        drawn[0] *= 5 if random.random() < 0.1 else 1
        return drawn.tolist()

    return draw


def result(name, saves, restores, losses=()):
    write, read = (
        Timings(bytes_per_checkpoint=2**30, seconds=each, is_complete=True)
        for each in (saves, restores)
    )
    training = TrainingLoss(losses, [], 0.1, []) if losses else None
    return Variant(engine="orbax", name=name, write=write, read=read, training=training)


def report_of(variant):
    write = JudgedPhase(variant.write)
    read = JudgedPhase(variant.read, cold=ColdVerdict("cold", ""))
    measured = MeasuredRun(run_dir="run", variants=[variant])
    asked = Asked(entry=DivisionEntry("", "", (), 0, 0, "", ""), description="")
    return JudgedRun(measured, asked, [JudgedVariant(variant, write, read)], Verdict([], True))


def gate_fails(base, new):
    """It also holds that no measured fall over the threshold passes."""
    comparison = compare([GivenRun(report_of(each)) for each in (base, new)], 0.1)
    has_fallen = any(row.ratio and row.ratio < 0.9 for row in comparison.rows)
    assert not (has_fallen and comparison.exit_code == 0)
    return comparison.exit_code == 1


@pytest.mark.parametrize(("count", "spread"), [(3, 0.2), (5, 0.1), (10, 0.2)])
@pytest.mark.slow
def test_a_gate_passes_like_runs(times, count, spread):
    def run():
        return result("orbax", times(count, spread), times(count, spread))

    assert sum(gate_fails(run(), run()) for _ in range(200)) <= 0.05 * 200


def nights(random, between, within, slowdowns):
    """The gate's answer each morning, for runs of five checkpoints with these two spreads."""

    def times(slowdown):
        return (slowdown * random.lognormal(0, between) * random.lognormal(0, within, 5)).tolist()

    gate = Gate(0.1)
    runs = (report_of(result("orbax", times(each), times(each))) for each in slowdowns)
    return [Answer.worst(each.answer for each in gate.judge(run)) for run in runs]


@pytest.mark.parametrize(("between", "within"), [(0, 0.2), (0.1, 0.2), (0.15, 0.1)])
@pytest.mark.slow
def test_like_nights_seldom_fail_and_seldom_cannot_tell(between, within):
    random = np.random.default_rng(21)
    sixth = [nights(random, between, within, [1] * 6)[-1] for _ in range(200)]
    later = [code for _ in range(10) for code in nights(random, between, within, [1] * 46)[6:]]
    for codes in (sixth, later):
        assert codes.count(1) < 0.05 * len(codes) and codes.count(3) < 0.1 * len(codes)


@pytest.mark.slow
def test_a_fall_to_half_stays_red_for_thirty_nights():
    random = np.random.default_rng(21)
    for _ in range(5):
        assert nights(random, 0.05, 0.1, [1] * 10 + [2] * 30)[10:] == [1] * 30


@pytest.mark.slow
def test_a_gate_catches_a_fall_of_30_percent_in_one_phase(times):
    def run(save):
        return result("orbax", times(10, 0.1, save), times(10, 0.1))

    assert sum(gate_fails(run(2.0), run(2.0 / 0.7)) for _ in range(200)) >= 0.95 * 200


@pytest.mark.parametrize(
    ("variants", "count", "has_loop"), [(7, 3, False), (7, 5, True), (7, 10, False), (64, 5, True)]
)
@pytest.mark.slow
def test_tune_keeps_the_settings_among_identical_variants(times, variants, count, has_loop):
    asked = asked_by(plan_of("site=slurm", "mtbf=24h"), MeasuredRun(run_dir="", variants=[]))
    names = ["orbax", *(f"orbax {n}" for n in range(1, variants))]

    def advises_change():
        losses = [times(count, 0.2, 0.5) if has_loop else () for _ in names]
        pairs = zip(names, losses, strict=True)
        results = [
            result(name, times(count, 0.15), times(count, 0.15), lost) for name, lost in pairs
        ]
        return rank(results, asked).advises_change

    assert sum(advises_change() for _ in range(120)) <= 0.05 * 120


def test_one_stalled_save_does_not_hide_a_difference(times):
    faster, slower = times(10, 0.05, 2.1), times(10, 0.05, 6.1)
    faster[3] = 60.0
    assert significance.difference(faster, slower, comparisons=7).is_shorter


def test_the_checkpoints_that_it_asks_for_do_tell(times):
    told = []
    for _ in range(150):
        first = significance.difference(times(5, 0.15, 2.4), times(5, 0.15))
        if not first.is_real:
            count = first.needed()
            told.append(
                significance.difference(times(count, 0.15, 2.4), times(count, 0.15)).is_real
            )
    assert len(told) > 50 and sum(told) > 0.75 * len(told)


@pytest.mark.parametrize("nodes", [2, 8, 300])
def test_like_nodes_are_not_called_slow(times, nodes):
    hosts = [Node(f"x{n}", "", 1) for n in range(nodes)]

    def has_slow_nodes():
        by_step = zip(*(times(5, 0.2) for _ in hosts), strict=True)
        steps = [TimedStep(None, [NodeSample(t, 1, 0) for t in each], hosts) for each in by_step]
        return bool(node_times(steps, tests_of_each_node=1).slow)

    assert sum(has_slow_nodes() for _ in range(100)) <= 5
