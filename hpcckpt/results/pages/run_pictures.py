"""The pictures that a run's page leads with: its timeline, and its nodes and targets."""

import statistics
from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.plan.plan import PHASES, Phase
from hpcckpt.results.document.blocks import Band, HeatMap, HeatMaps, Line, OverTime, TimeChart
from hpcckpt.results.document.colours import colour_of
from hpcckpt.results.judged.run import JudgedPhase, JudgedVariant
from hpcckpt.results.judged.timeline import Timeline
from hpcckpt.results.worded.schema import Rates, Report
from hpcckpt.storage.filesystems.striping import target_name

_MOST_BANDS, _MOST_NAMED_CELLS = 200, 2000


def timeline(report: Report) -> list[OverTime]:
    charts = {}
    for phase in PHASES:
        if chart := _time_chart(report, phase):
            is_bound = phase == "read" and any(each.read.is_upper_bound for each in report.results)
            charts[f"{phase.capitalize()}, GiB/s" + " (at most: not proven cold)" * is_bound] = (
                chart
            )
    return [OverTime(charts)] if charts else []


def _time_chart(report: Report, phase: Phase) -> TimeChart | None:
    """The variants of an engine share its colour."""
    rates: list[tuple[str, Rates]] = [(r.engine, getattr(r, phase)) for r in report.results]
    drawn = [(engine, r.timeline) for engine, r in rates if isinstance(r.timeline, Timeline)]
    if not drawn:
        return None
    origin = min(each.start_time for _, each in drawn)
    lines = [
        Line(
            engine,
            colour_of(engine),
            (each.start_time - origin).total_seconds(),
            each.seconds_per_point,
            each.gib_per_s,
        )
        for engine, each in drawn
    ]
    stalls = sorted((s for _, r in rates for s in r.stalls or ()), key=lambda s: -s.seconds)
    bands = [
        Band(
            (stall.start_time - origin).total_seconds(),
            stall.seconds,
            f"stall of {text.duration(stall.seconds)}" if stall is stalls[0] else "",
        )
        for stall in stalls[:_MOST_BANDS]
    ]
    target = next((each.limit for each in report.targets if each.setting == f"min_{phase}"), 0)
    return TimeChart(lines, bands, target, f"From {origin:%Y-%m-%d} {text.time_of_day(origin)}.")


def nodes(variant: JudgedVariant) -> list[HeatMaps]:
    """In the order of their names, so that a slow rack is a patch."""

    def heat(phase: JudgedPhase) -> HeatMap:
        seconds, listed = phase.nodes.of_all, phase.nodes.means
        usual = statistics.median_low(seconds) or 1e-6
        names = [host for host, _ in sorted(listed)] if len(listed) == len(seconds) else []
        slowest = _slowest(listed[0].host, listed[0].seconds / usual, phase.nodes.slow)
        caption = f"{text.count(len(seconds), 'node')}, usually {text.duration(usual)}. {slowest}"
        return HeatMap([each / usual for each in seconds], names, caption)

    phases = {name: variant.phase(name) for name in PHASES}
    charts = {name.capitalize(): heat(p) for name, p in phases.items() if p.nodes.of_all[1:]}
    return [HeatMaps(charts)] if charts else []


def targets(variant: JudgedVariant) -> list[HeatMaps]:
    def heat(phase: JudgedPhase) -> HeatMap:
        ratios = {target_name(index): ratio for index, ratio in phase.targets.ratios.items()}
        worst = max(ratios, key=ratios.__getitem__)
        slowest = _slowest(worst, ratios[worst], list(map(target_name, phase.targets.slow)))
        names = list(ratios) if len(ratios) <= _MOST_NAMED_CELLS else []
        return HeatMap(list(ratios.values()), names, f"{text.count(len(ratios), 'OST')}. {slowest}")

    phases = {name: variant.phase(name) for name in PHASES}
    charts = {name.capitalize(): heat(p) for name, p in phases.items() if p.targets.ratios}
    return [HeatMaps(charts)] if charts else []


def _slowest(name: str, ratio: float, slow: Sequence[str]) -> str:
    found = f"Slow beyond chance: {text.some(slow, 6)}." if slow else "None was found to be slow."
    return f"The slowest, {name}, took {ratio:.1f} times as long. {found}"
