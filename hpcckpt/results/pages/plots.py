"""The plots, which Matplotlib draws."""

from collections.abc import Sequence

from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from hpcckpt.plan.plan import PHASES
from hpcckpt.results.document.colours import RED, colour_of
from hpcckpt.results.document.drawing import (
    CLEAR,
    line_styles,
    mark_upper_bounds,
    panels,
    with_legend,
)
from hpcckpt.results.judged.scaling import Curve
from hpcckpt.results.worded.schema import HistoryRun, Rates, Result

_WIDE_RANGE = 16  # From this ratio of node counts, the axes are logarithmic.
_MOST_WITH_MARKERS = 60


def scaling(curves: Sequence[Curve], is_whole: bool) -> Figure:
    """Of the whole rate, or else of each node's. The error bars span the checkpoints."""
    figure, by_phase = panels([p for p in PHASES if any(curve.phase == p for curve in curves)])
    mark_upper_bounds(by_phase, [c.name for c in curves if c.has_upper_bounds])
    engines = {curve.name: curve.engine for curve in curves}
    styles = dict(zip(engines, line_styles(list(engines.values())), strict=True))
    for phase, axes in by_phase.items():
        own = [curve for curve in curves if curve.phase == phase]
        tops = []
        for curve in own:
            nodes = [point.nodes for point in curve.points]
            shares = [1 if is_whole else 1 / count for count in nodes]
            pairs = list(zip(curve.points, shares, strict=True))
            rates = [point.gib_per_s * share for point, share in pairs]
            below = [max(0, (p.gib_per_s - p.min_gib_per_s) * share) for p, share in pairs]
            above = [max(0, (p.max_gib_per_s - p.gib_per_s) * share) for p, share in pairs]
            style = styles[curve.name]
            axes.errorbar(nodes, rates, [below, above], capsize=3, label=curve.name, **style)
            ideal = [curve.points[0].gib_per_s_per_node * p.nodes * share for p, share in pairs]
            axes.plot(nodes, ideal, color=style["color"], linestyle=(0, (1, 3)), linewidth=1)
            if curve.saturation_nodes and is_whole:
                at = nodes.index(curve.saturation_nodes)
                axes.plot(nodes[at], rates[at], "o", ms=12, mfc="none", mec=RED, label="saturated")
            tops.append(max(rate + more for rate, more in zip(rates, above, strict=True)))
        counts = sorted({point.nodes for curve in own for point in curve.points})
        axes.plot([], [], color="black", linestyle=(0, (1, 3)), linewidth=1, label="ideal")
        _node_axes(axes, counts, max(tops), is_whole)
    return with_legend(figure)


def _node_axes(axes: Axes, counts: list[int], top: float, is_whole: bool) -> None:
    is_wide = counts[-1] >= _WIDE_RANGE * counts[0]
    if is_wide:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    if is_wide and is_whole:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.set_ylim(top=3 * top)
    else:
        axes.set_ylim(0, 1.3 * top)
    ticks = counts[:: -(-len(counts) // 8)]
    axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
    axes.set(xlabel="nodes", ylabel="GiB/s" if is_whole else "GiB/s of each node")


def side_by_side(named: Sequence[tuple[str, Result]]) -> Figure:
    """A bar for each result."""
    figure, by_phase = panels(height=1.0 + 0.32 * len(named), share_y=True)
    figure.set_layout_engine("constrained")  # The names may be of any length.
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


def trend(entries: Sequence[HistoryRun], changed: Sequence[HistoryRun]) -> Figure:
    figure, by_phase = panels()
    engines = {result.name: result.engine for entry in entries for result in entry.results}
    unproven = {r.name for entry in entries for r in entry.results if r.read.is_upper_bound}
    mark_upper_bounds(by_phase, sorted(unproven))
    for phase, axes in by_phase.items():
        for name, style in zip(engines, line_styles(list(engines.values())), strict=True):
            points = [
                (entry.start_time, getattr(result, phase).gib_per_s)
                for entry in entries
                for result in entry.results
                if result.name == name
            ]
            style |= {"marker": "", "linewidth": 0.8} if len(points) > _MOST_WITH_MARKERS else {}
            axes.plot(*zip(*points, strict=True), label=name, **style)
        axes.set(ylabel="GiB/s", ylim=(0, axes.get_ylim()[1] * 1.15))
        for number, entry in enumerate(changed, 1):
            day = dates.date2num(entry.start_time)  # type: ignore[no-untyped-call]
            axes.axvline(day, color="black", linestyle=":", linewidth=0.8)
            axes.text(day, 0.98, f" {number}", transform=axes.get_xaxis_transform(), va="top")
        locator = dates.AutoDateLocator(minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    return with_legend(figure)


def training_steps(results: Sequence[Result], featured: Result) -> Figure:
    """Of a sweep, only the featured variant and the first of each engine."""
    figure, by_phase = panels(["write"])
    axes, firsts = by_phase["write"], {result.engine: result for result in reversed(results)}
    for result, style in zip(results, line_styles([r.engine for r in results]), strict=True):
        is_shown = result is featured or result is firsts[result.engine]
        if is_shown and result.write.step_trace:
            ends, seconds = zip(*result.write.step_trace, strict=True)
            axes.plot(ends, seconds, drawstyle="steps-pre", label=result.name, **style)
    axes.axvline(0, color="black", linestyle=":", linewidth=0.8)
    axes.set_title("")
    axes.set(xlabel="seconds from the start of the save", ylabel="seconds for a step")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    return with_legend(figure)
