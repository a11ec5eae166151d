"""How a rate grows with the number of nodes, and where it stops growing."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from hpcckpt import text
from hpcckpt.plan.plan import PHASES, Phase
from hpcckpt.results.judged import significance
from hpcckpt.results.judged.cures import too_noisy
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun

# More nodes count as useless if they add less than this share of the rate. Where they are less than
# twice as many, it is this share of what they ideally would add.
_WORTHWHILE = 0.25


class Point(msgspec.Struct, frozen=True):
    nodes: int
    gib_per_s: float
    min_gib_per_s: float
    max_gib_per_s: float
    gib_per_s_per_node: float
    efficiency: float  # Its rate for each node, over the smallest run's.
    is_upper_bound: bool  # Of a read that is not proven cold.
    run_dir: str


class Curve(msgspec.Struct, frozen=True):
    engine: str
    name: str  # The variant's, and whatever else sets these runs apart from others.
    variant: str
    phase: Phase
    points: list[Point]
    saturation_nodes: int | None  # More nodes than this were shown to add little.
    conclusion: str


class _Key(NamedTuple):
    engine: str
    variant: str
    phase: Phase
    group: str
    mount: str


class _OnCurve(NamedTuple):
    run: JudgedRun
    phase: JudgedPhase


def curves(grouped: Sequence[tuple[str, JudgedRun]]) -> list[Curve]:
    """One curve for each group of runs on one file system. Of equal sizes, the last counts."""
    by_curve: dict[_Key, dict[int, _OnCurve]] = {}
    for (group, run), phase in itertools.product(grouped, PHASES):
        for variant in run.variants if (nodes := _nodes_on_curve(run, phase)) else ():
            if run.is_sound(variant.phase(phase)):
                key = _Key(variant.measured.engine, variant.name, phase, group, run.measured.mount)
                by_curve.setdefault(key, {})[nodes] = _OnCurve(run, variant.phase(phase))
    mounts = {(key.group, key.mount) for key in by_curve}
    on_several = {group for group, count in Counter(g for g, _ in mounts).items() if count > 1}
    variants = list(dict.fromkeys((key.variant, key.group, key.mount) for key in by_curve))
    return [
        _curve(key, dict(sorted(by_curve[key].items())), key.group in on_several)
        for key in sorted(by_curve, key=lambda k: variants.index((k.variant, k.group, k.mount)))
        if len(by_curve[key]) > 1
    ]


def _nodes_on_curve(run: JudgedRun, phase: Phase) -> int:
    """Zero for a run that is left out, since it shared the file system or had other node counts."""
    launch = run.measured.write if phase == "write" else run.measured.read
    is_as_planned = launch and launch.nodes == run.asked.entry.jobs[PHASES.index(phase)].hosts
    return launch.nodes if launch and is_as_planned and run.was_alone else 0


def _curve(key: _Key, by_nodes: dict[int, _OnCurve], names_mount: bool) -> Curve:
    nodes, conclusion = _saturation(by_nodes)
    causes = {count: each.phase.cause for count, each in by_nodes.items()}
    if held_up := [f"{n:,}" for n, cause in causes.items() if cause and cause.limit == "slow-node"]:
        conclusion += f" Slow nodes bend this curve, at {text.some(held_up)} nodes."
    name = " ".join(filter(None, [key.variant, key.group, f"on {key.mount}" * names_mount]))
    return Curve(key.engine, name, key.variant, key.phase, _points(by_nodes), nodes, conclusion)


def _points(by_nodes: dict[int, _OnCurve]) -> list[Point]:
    points: list[Point] = []
    for nodes, (run, phase) in by_nodes.items():
        rate = phase.timings.bytes_over_time or 0
        efficiency = rate / nodes / points[0].gib_per_s_per_node if points else 1.0
        each = phase.timings.rates or [rate]
        figures = rate, min(each), max(each), rate / nodes, efficiency
        points.append(Point(nodes, *figures, phase.is_upper_bound, run.run_dir))
    return points


def _saturation(by_nodes: dict[int, _OnCurve]) -> tuple[int | None, str]:
    """The node count by which the rate has saturated, if it has, and a sentence on that."""
    counts = list(by_nodes)
    times = {nodes: each.phase.timings.seconds_per_gib for nodes, each in by_nodes.items()}
    if not all(times.values()):
        return None, "cannot tell, without the times of the single checkpoints."
    if any(each.phase.is_upper_bound for each in by_nodes.values()):
        return None, "cannot tell, since a read that is not cold is only an upper bound."
    comparisons = len(counts) * (len(counts) - 1) // 2
    typical = {nodes: significance.typical(own) for nodes, own in times.items()}

    def worthwhile(fewer: int, more: int) -> float:
        return 1 + _WORTHWHILE * min(1, more / fewer - 1)

    def adds_little(fewer: int, more: int) -> bool:
        if typical[fewer] / typical[more] >= worthwhile(fewer, more):
            return False  # The test could only agree, and it is slow.
        gain = significance.difference(times[fewer], times[more], comparisons)
        return gain.high < worthwhile(fewer, more)

    for index, nodes in enumerate(counts[:-1]):
        if all(adds_little(nodes, more) for more in reversed(counts[index + 1 :])):
            rate = text.figure(by_nodes[nodes].phase.timings.bytes_over_time)
            return nodes, f"saturated by {text.count(nodes, 'node')}, at {rate} GiB/s."
    fewer, more = counts[-2:]
    gain = significance.difference(times[fewer], times[more], comparisons)
    words = f"a typical checkpoint was {gain.ratio:.2f} times as fast "
    words += f"on {more:,} nodes as on {fewer:,}."
    if gain.low > worthwhile(fewer, more):
        return None, f"no saturation was reached: {words}"
    needed = gain.needed(worthwhile(fewer, more))
    return None, f"{words} {too_noisy('show saturation', needed, by_nodes[more].run.asked)}"
