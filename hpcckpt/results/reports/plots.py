"""The figures of one run."""

from collections.abc import Sequence
from datetime import datetime

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hpcckpt import text
from hpcckpt.results.report import Rates, Report, Result
from hpcckpt.results.reports.drawing import (
    CLEAR,
    GREY,
    RED,
    blank,
    colour_of,
    line_styles,
    mark_upper_bounds,
    panels,
    with_legend,
)
from hpcckpt.storage.stages import Stage

_MOST_NAMED = 24
# Shades and patterns, since colours stand for engines.
_STAGE_LOOKS = {
    Stage.COPY: ("#dde1e6", "///"),
    Stage.CREATE: ("#8d96a0", "xxx"),
    Stage.TRANSFER: ("#39424c", ""),
    Stage.FSYNC: ("#8d96a0", ""),
    Stage.WAIT: ("#dde1e6", ""),
    Stage.COMMIT: ("#b4bac2", "..."),
}


def figures(report: Report) -> dict[str, Figure]:
    """By caption. One with nothing to show is left out."""
    drawn, results, featured = {}, report.results, report.featured
    if featured and any(result.write.gib_per_s for result in results):
        drawn["Each checkpoint"] = _each_checkpoint(results)
        if len(results) > 1:
            drawn["Engines side by side"] = side_by_side([(r.name, r) for r in results])
        if any(result.write.stages for result in results):
            drawn["Where the time went"] = _stages(results)
        if any(result.write.step_trace for result in results):
            drawn["Training steps through a save"] = _training_steps(report)
        if max(len(featured.write.node_seconds), len(featured.read.node_seconds)) > 1:
            drawn[f"Each node ({featured.name})"] = _nodes(featured)
    if any(launch.start_time and launch.end_time for launch in report.launches):
        drawn["Timeline"] = _timeline(report)
    return drawn


def _each_checkpoint(results: list[Result]) -> Figure:
    figure, by_phase = panels(2.8 + 0.03 * len(results))
    mark_upper_bounds(by_phase["read"], [r.name for r in results if r.read.is_upper_bound])
    for phase, axes in by_phase.items():
        for result, style in zip(results, line_styles([r.engine for r in results]), strict=True):
            rates: Rates = getattr(result, phase)
            seconds = rates.seconds if rates.gib_per_s else []
            first = len(result.write.seconds) - len(seconds) + 1
            each = [result.bytes_per_checkpoint / text.GIB / time for time in seconds]
            style |= {"marker": ""} if len(each) > 50 else {}
            axes.plot(range(first, first + len(each)), each, label=result.name, **style)
        axes.set(xlabel="checkpoint", ylabel="GiB/s", ylim=(0, axes.get_ylim()[1] * 1.08))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return with_legend(figure)


def side_by_side(named: Sequence[tuple[str, Result]]) -> Figure:
    """A bar for each result."""
    figure, by_phase = panels(1.0 + 0.32 * len(named), share_y=True)
    for phase, axes in by_phase.items():
        for row, (_, result) in enumerate(named):
            rates: Rates = getattr(result, phase)
            if not (rate := rates.bytes_over_time_gib_per_s):
                continue
            least, most = rates.min_gib_per_s, rates.max_gib_per_s or rate
            axes.barh(row, rate, color=colour_of(result.engine))
            axes.plot([least or most, most], [row, row], color="black")
            share = f", {rates.share_of_raw:.0%}" if rates.share_of_raw else ""
            label = f"{rates.in_words(rate)}{share}"
            axes.annotate(
                label, (most, row), (5, 0), textcoords="offset points", va="center", bbox=CLEAR
            )
        axes.set(xlabel="GiB/s (line: range)", xlim=(0, axes.get_xlim()[1] * 1.25))
    by_phase["write"].set_yticks(range(len(named)), [name for name, _ in named])
    by_phase["write"].invert_yaxis()
    return figure


def _stages(results: list[Result]) -> Figure:
    figure, by_phase = panels(1.3 + 0.32 * len(results), share_y=True)
    for phase, axes in by_phase.items():
        left = [0.0] * len(results)
        for stage, (shade, hatch) in _STAGE_LOOKS.items():
            seconds = [getattr(result, phase).stages.get(stage, 0) for result in results]
            if any(seconds):
                rows = range(len(results))
                axes.barh(rows, seconds, left=left, color=shade, hatch=hatch, label=stage.value)
                left = [sum(pair) for pair in zip(left, seconds, strict=True)]
        axes.set_xlabel("mean seconds")
    by_phase["write"].set_yticks(range(len(results)), [result.name for result in results])
    by_phase["write"].invert_yaxis()
    return with_legend(figure)


def _training_steps(report: Report) -> Figure:
    """Of a sweep, only the advised variant and the first of each engine."""
    results, figure = report.results, blank(3.0)
    firsts = {result.engine: result for result in reversed(results)}
    axes = figure.subplots()
    for result, style in zip(results, line_styles([r.engine for r in results]), strict=True):
        is_shown = result is report.featured or result is firsts[result.engine]
        if is_shown and result.write.step_trace:
            ends, seconds = zip(*result.write.step_trace, strict=True)
            axes.plot(ends, seconds, drawstyle="steps-pre", label=result.name, **style)
    axes.axvline(0, color="black", linestyle=":", linewidth=0.8)
    axes.set(xlabel="seconds from the start of the save", ylabel="seconds for a step")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    return with_legend(figure)


def _nodes(result: Result) -> Figure:
    most = max(len(result.write.node_seconds), len(result.read.node_seconds))
    figure, by_phase = panels(1.0 + 0.22 * most if most <= _MOST_NAMED else 2.8)
    for phase, axes in by_phase.items():
        rates: Rates = getattr(result, phase)
        hosts = [host for host, _ in rates.node_seconds]
        seconds = [time for _, time in rates.node_seconds]
        colours = [RED if host in rates.slow_nodes else colour_of(result.engine) for host in hosts]
        if len(hosts) <= _MOST_NAMED:
            axes.barh(range(len(hosts)), seconds, color=colours, tick_label=hosts or None)
            axes.invert_yaxis()
            axes.set_xlabel("mean seconds until its own data had moved")
        else:
            width = 100 / len(hosts)
            left = [index * width for index in range(len(hosts))]
            axes.bar(left, seconds, width, color=colours, align="edge")
            axes.set(xlabel="% of nodes, slowest first", ylabel="mean seconds")
            if rates.slow_nodes:
                named = f"slow: {text.some(rates.slow_nodes, 3)}"
                axes.text(0.04, 0.95, named, color=RED, transform=axes.transAxes, va="top")
    return figure


def _timeline(report: Report) -> Figure:
    launches = [each for each in report.launches if each.start_time and each.end_time][-12:]
    figure = blank(1.2 + 0.3 * len(launches))
    axes = figure.subplots()
    origin = min(each.start_time for each in launches if each.start_time)

    def span(row: int, start: datetime | None, end: datetime | None, name: str, shade: str) -> None:
        if start and end and end > start:
            left, width = (start - origin).total_seconds(), (end - start).total_seconds()
            axes.barh(row, width, left=left, color=shade, label=name)

    for row, launch in enumerate(launches):
        io_start = launch.io_start_time
        if row:
            span(row, launches[row - 1].end_time, launch.start_time, "gap (queue)", "#dde1e6")
        span(row, launch.start_time, io_start or launch.end_time, "start-up", GREY)
        span(row, io_start, launch.end_time, "I/O, with making and verifying", "#39424c")
    axes.set_yticks(range(len(launches)), [f"{each.name} ({each.status})" for each in launches])
    axes.invert_yaxis()
    axes.set_xlabel("seconds")
    return with_legend(figure)
