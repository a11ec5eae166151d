"""The plots that Matplotlib draws: those of several runs, and the training steps of one."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from hpcckpt import text
from hpcckpt.plan.plan import PHASES, Phase
from hpcckpt.results.compared.scaling import Curve
from hpcckpt.results.document.colours import RED, colour_of
from hpcckpt.results.judged.run import JudgedRun, JudgedVariant

_STYLE = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 9,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "legend.frameon": False,
}
matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]

_MARKERS, _DASHES = "osD^vPX*", ("-", "--", "-.", ":")
_MOST_IN_A_LEGEND, _MOST_WITH_MARKERS = 16, 60
_WIDE_RANGE = 16  # From this ratio of node counts, the axes are logarithmic.
# In inches. The margins are fixed, since working them out takes longer than all the drawing.
_WIDTH, _PANEL_HEIGHT, _ABOVE, _BELOW, _LEGEND_ROW = 9.5, 2.2, 0.3, 0.5, 0.22


def scaling(curves: Sequence[Curve], per_node: bool) -> Figure:
    """The rate against the nodes. The error bars span the checkpoints."""
    phases = [phase for phase in PHASES if any(curve.phase == phase for curve in curves)]
    unproven = [c.name for c in curves if any(point.is_upper_bound for point in c.points)]
    figure, by_phase = _panels(phases, unproven)
    styles = _line_styles({curve.name: curve.engine for curve in curves})
    for phase, axes in by_phase.items():
        own = [curve for curve in curves if curve.phase == phase]
        tops = []
        for curve in own:
            nodes = [point.nodes for point in curve.points]
            shares = [1 / count if per_node else 1 for count in nodes]
            pairs = list(zip(curve.points, shares, strict=True))
            rates = [point.gib_per_s * share for point, share in pairs]
            below = [max(0, (p.gib_per_s - p.min_gib_per_s) * share) for p, share in pairs]
            above = [max(0, (p.max_gib_per_s - p.gib_per_s) * share) for p, share in pairs]
            style = styles[curve.name]
            axes.errorbar(nodes, rates, [below, above], capsize=3, label=curve.name, **style)
            ideal = [curve.points[0].gib_per_s_per_node * p.nodes * share for p, share in pairs]
            axes.plot(nodes, ideal, color=style["color"], linestyle=(0, (1, 3)), linewidth=1)
            if curve.saturation_nodes and not per_node:
                at = nodes.index(curve.saturation_nodes)
                axes.plot(nodes[at], rates[at], "o", ms=12, mfc="none", mec=RED, label="saturated")
            tops.append(max(rate + more for rate, more in zip(rates, above, strict=True)))
        counts = sorted({point.nodes for curve in own for point in curve.points})
        axes.plot([], [], color="black", linestyle=(0, (1, 3)), linewidth=1, label="ideal")
        _node_axes(axes, counts, max(tops), per_node)
    return _with_legend(figure)


def _node_axes(axes: Axes, counts: list[int], top: float, per_node: bool) -> None:
    is_wide = counts[-1] >= _WIDE_RANGE * counts[0]
    if is_wide:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    if is_wide and not per_node:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.set_ylim(top=3 * top)
    else:
        axes.set_ylim(0, 1.3 * top)
    ticks = counts[:: math.ceil(len(counts) / 8)]
    axes.set_xticks(ticks, [f"{count:,}" for count in ticks])
    axes.set(xlabel="nodes", ylabel="GiB/s of each node" if per_node else "GiB/s")


def side_by_side(named: Sequence[tuple[str, JudgedVariant]]) -> Figure:
    """A bar for each variant."""
    figure, by_phase = _panels(PHASES, height=1.0 + 0.32 * len(named), share_y=True)
    figure.set_layout_engine("constrained")  # The names may be of any length.
    clear = {"color": "white", "pad": 1}  # Behind a label, so that no line runs through it.
    for name, axes in by_phase.items():
        for row, (_, variant) in enumerate(named):
            phase = variant.phase(name)
            if not (rate := phase.timings.bytes_over_time):
                continue
            each = phase.timings.rates or [rate]
            axes.barh(row, rate, color=colour_of(variant.engine))
            axes.plot([min(each), max(each)], [row, row], color="black")
            label = phase.shown(rate) + (
                f", {phase.share_of_raw:.0%}" if phase.share_of_raw else ""
            )
            at = (max(each), row)
            axes.annotate(label, at, (5, 0), textcoords="offset points", va="center", bbox=clear)
        axes.set(xlabel="GiB/s (line: range)", xlim=(0, axes.get_xlim()[1] * 1.25))
    by_phase["write"].set_yticks(range(len(named)), [name for name, _ in named])
    by_phase["write"].invert_yaxis()
    return figure


def trend(runs: Sequence[JudgedRun], changed: Sequence[JudgedRun]) -> Figure:
    """The rates over the dates, with a numbered mark at each of the `changed` runs."""
    dated = [(run.measured.start_time, variant) for run in runs for variant in run.variants]
    figure, by_phase = _panels(PHASES, sorted({v.name for _, v in dated if v.read.is_upper_bound}))
    for phase, axes in by_phase.items():
        for name, style in _line_styles({v.name: v.engine for _, v in dated}).items():
            points = [(at, v.phase(phase).timings.gib_per_s) for at, v in dated if v.name == name]
            style |= {"marker": "", "linewidth": 0.8} if len(points) > _MOST_WITH_MARKERS else {}
            axes.plot(*zip(*points, strict=True), label=name, **style)
        axes.set(ylabel="GiB/s", ylim=(0, axes.get_ylim()[1] * 1.15))
        for number, run in enumerate(changed, 1):
            day = dates.date2num(run.measured.start_time)  # type: ignore[no-untyped-call]
            axes.axvline(day, color="black", linestyle=":", linewidth=0.8)
            axes.text(day, 0.98, f" {number}", transform=axes.get_xaxis_transform(), va="top")
        locator = dates.AutoDateLocator(minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]
    return _with_legend(figure)


def training_steps(run: JudgedRun) -> Figure:
    """The steps' times through a save, for the featured variant and the first of each engine."""
    figure, by_phase = _panels(["write"])
    axes, firsts = by_phase["write"], {each.engine: each for each in reversed(run.variants)}
    styles = _line_styles({each.name: each.engine for each in run.variants})
    for each in run.variants:
        loss, is_shown = each.measured.training, each is run.featured or each is firsts[each.engine]
        if is_shown and loss and loss.trace:
            ends, seconds = zip(*loss.trace, strict=True)
            axes.plot(ends, seconds, drawstyle="steps-pre", label=each.name, **styles[each.name])
    axes.axvline(0, color="black", linestyle=":", linewidth=0.8)
    axes.set(title="", xlabel="seconds from the start of the save", ylabel="seconds for a step")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    return _with_legend(figure)


def _panels(
    phases: Sequence[Phase],
    unproven: Sequence[str] = (),
    height: float = _PANEL_HEIGHT,
    share_y: bool = False,
) -> tuple[Figure, dict[Phase, Axes]]:
    """A panel for each phase. `unproven` names the lines whose reads were not proven cold."""
    figure = Figure(figsize=(_WIDTH, height))
    [row] = figure.subplots(1, len(phases), sharey=share_y, squeeze=False)
    by_phase = dict(zip(phases, row, strict=True))
    bounds = f" (upper bounds, not proven cold: {text.some(unproven, 2)})" if unproven else ""
    for phase, axes in by_phase.items():
        axes.set_title("Write" if phase == "write" else f"Read{bounds}", y=1)
    return figure, by_phase


def _line_styles(engines: dict[str, str]) -> dict[str, dict[str, Any]]:
    """A style for each name, from its engine. Lines of one engine differ in marker and dashes."""
    styles = {}
    for index, (name, engine) in enumerate(engines.items()):
        turn = list(engines.values())[:index].count(engine)
        styles[name] = {
            "color": colour_of(engine),
            "marker": _MARKERS[turn % len(_MARKERS)],
            "linestyle": _DASHES[(turn + turn // len(_MARKERS)) % len(_DASHES)],
            "markersize": 4,
        }
    return styles


def _with_legend(figure: Figure) -> Figure:
    """It also adds the margins to the figure's height."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    below = _BELOW
    if 0 < len(entries) <= _MOST_IN_A_LEGEND:
        columns = max(1, min(6, 120 // (max(map(len, entries)) + 6)))
        figure.legend(entries.values(), entries, loc="lower center", ncols=columns)
        below += 0.1 + _LEGEND_ROW * math.ceil(len(entries) / columns)
    figure.set_figheight(height := figure.get_figheight() + _ABOVE + below)
    figure.subplots_adjust(0.08, below / height, 0.99, 1 - _ABOVE / height, wspace=0.2)
    return figure
