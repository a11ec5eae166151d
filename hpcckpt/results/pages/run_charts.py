"""The charts of a run's page that the browser draws. Each function gives one block, or none."""

import itertools
import statistics
from collections.abc import Sequence
from datetime import datetime

from hpcckpt import text
from hpcckpt.plan.plan import PHASES, Phase
from hpcckpt.results.document.blocks import Bar, Bars, Block, HeatMaps, TimeCharts
from hpcckpt.results.document.charts import Band, HeatMap, Line, TimeChart
from hpcckpt.results.document.colours import DARK, GREY, PALE, colour_of
from hpcckpt.results.judged.run import JudgedPhase, JudgedRun, JudgedVariant
from hpcckpt.results.measured.run import LaunchSummary
from hpcckpt.storage.filesystems.striping import target_name
from hpcckpt.storage.stages import Stage

_MOST_LAUNCHES, _MOST_BANDS, _MOST_NAMED_CELLS = 12, 200, 2000
# Stages get shades and stripes, since colours stand for engines.
_STRIPES = "repeating-linear-gradient(45deg, {0} 0 3px, #fff 3px 5px)"
_STAGE_LOOKS: dict[str, str] = {
    Stage.COPY: _STRIPES.format(GREY),
    Stage.CREATE: _STRIPES.format(DARK),
    Stage.TRANSFER: DARK,
    Stage.FSYNC: "#7a848f",
    Stage.WAIT: PALE,
    Stage.COMMIT: GREY,
}


def timeline(run: JudgedRun) -> list[Block]:
    charts = {}
    for phase in PHASES:
        if chart := _time_chart(run, phase):
            is_bound = any(each.phase(phase).is_upper_bound for each in run.variants)
            bound = " (at most: not proven cold)" if is_bound else ""
            charts[f"{phase.capitalize()}, GiB/s{bound}"] = chart
    return [TimeCharts(charts)] if charts else []


def _time_chart(run: JudgedRun, name: Phase) -> TimeChart | None:
    """The variants of an engine share its colour."""
    phases = [(variant.engine, variant.phase(name)) for variant in run.variants]
    drawn = [(engine, phase.timeline) for engine, phase in phases if phase.timeline]
    if not drawn:
        return None
    origin = min(each.start_time for _, each in drawn)
    lines = [
        Line(e, colour_of(e), _between(origin, t.start_time), t.seconds_per_point, t.gib_per_s)
        for e, t in drawn
    ]
    stalls = sorted((s for _, p in phases for s in p.waits.stalls), key=lambda s: -s.seconds)
    bands = [
        Band(_between(origin, s.start_time), s.seconds, f"stall of {text.duration(s.seconds)}")
        for s in stalls[:_MOST_BANDS]
    ]
    target = getattr(run.asked.settings, f"min_{name}") / text.GIB
    return TimeChart(lines, bands, target, f"From {origin:%Y-%m-%d} {text.time_of_day(origin)}.")


def nodes(variant: JudgedVariant) -> list[Block]:
    """The cells are in the order of the nodes' names, so that a slow rack shows as a patch."""

    def heat(phase: JudgedPhase) -> HeatMap:
        seconds, listed = phase.nodes.of_all, phase.nodes.means
        usual = statistics.median_low(seconds) or 1e-6
        names = [host for host, _ in sorted(listed)] if len(listed) == len(seconds) else []
        slowest = _slowest(listed[0].host, listed[0].seconds / usual, phase.nodes.slow)
        caption = f"{text.count(len(seconds), 'node')}, usually {text.duration(usual)}. {slowest}"
        return HeatMap([each / usual for each in seconds], names, caption)

    phases = {name.capitalize(): variant.phase(name) for name in PHASES}
    charts = {title: heat(phase) for title, phase in phases.items() if phase.nodes.of_all[1:]}
    return [HeatMaps(charts)] if charts else []


def targets(variant: JudgedVariant) -> list[Block]:
    def heat(phase: JudgedPhase) -> HeatMap:
        ratios = {target_name(index): ratio for index, ratio in phase.targets.ratios.items()}
        worst = max(ratios, key=ratios.__getitem__)
        slowest = _slowest(worst, ratios[worst], list(map(target_name, phase.targets.slow)))
        names = list(ratios) if len(ratios) <= _MOST_NAMED_CELLS else []
        return HeatMap(list(ratios.values()), names, f"{text.count(len(ratios), 'OST')}. {slowest}")

    phases = {name.capitalize(): variant.phase(name) for name in PHASES}
    charts = {title: heat(phase) for title, phase in phases.items() if phase.targets.ratios}
    return [HeatMaps(charts)] if charts else []


def _slowest(name: str, ratio: float, slow: Sequence[str]) -> str:
    found = f"Slow beyond chance: {text.some(slow, 6)}." if slow else "None was found to be slow."
    return f"The slowest, {name}, took {ratio:.1f} times as long. {found}"


def engines(run: JudgedRun) -> list[Block]:
    charts = {
        f"{name.capitalize()}, GiB/s": [
            Bar(variant.name, {variant.engine: rate}, variant.phase(name).shown(rate))
            for variant in run.variants
            if (rate := variant.phase(name).timings.gib_per_s)
        ]
        for name in PHASES
    }
    return [Bars(charts, {variant.engine: colour_of(variant.engine) for variant in run.variants})]


def stages(run: JudgedRun) -> list[Block]:
    charts = {
        f"{name.capitalize()}, mean time": [
            Bar(variant.name, seconds, text.duration(sum(seconds.values())))
            for variant in run.variants
            if (seconds := variant.phase(name).timings.stages)
        ]
        for name in PHASES
    }
    return [Bars(charts, _STAGE_LOOKS, has_legend=True)] if any(charts.values()) else []


def launches(summaries: Sequence[LaunchSummary]) -> list[Block]:
    looks = {"gap (queue)": PALE, "start-up": GREY, "I/O, with making and verifying": DARK}
    ended, bars = [each for each in summaries if each.start_time and each.end_time], []
    for before, launch in zip([None, *ended], ended, strict=False):
        io_start = launch.io_start_time or launch.end_time
        times = [before.end_time if before else None, launch.start_time, io_start, launch.end_time]
        seconds = list(itertools.starmap(_between, itertools.pairwise(times)))
        parts = dict(zip(looks, seconds, strict=True))
        bars.append(Bar(f"{launch.name} ({launch.status})", parts, text.duration(sum(seconds))))
    return [Bars({"": bars[-_MOST_LAUNCHES:]}, looks, has_legend=True)] if bars else []


def _between(start: datetime | None, end: datetime | None) -> float:
    return max(0.0, (end - start).total_seconds()) if start and end else 0.0
