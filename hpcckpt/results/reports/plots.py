"""The report's figures, as inline SVG."""

import io
from collections.abc import Sequence
from datetime import datetime

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hpcckpt import text
from hpcckpt.results.report import Rates, Report, Result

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
_BLUE, _ORANGE, _GREY, _RED = "#2563a8", "#e0902b", "#b4bac2", "#c23b32"
_MOST_NAMED = 24
_CLEAR = {"color": "white", "pad": 1}  # Behind a label, so that no line runs through it.
matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]


def figures(report: Report) -> dict[str, str]:
    """By caption. One with nothing to show is left out."""
    drawn = {}
    if report.featured and any(result.write.gib_per_s for result in report.results):
        drawn["Each checkpoint"] = _each_checkpoint(report)
        if len(report.results) > 1:
            drawn["Engines side by side"] = _engines(report)
        if any(result.write.step_trace for result in report.results):
            drawn["Training steps through a save"] = _training_steps(report)
        drawn[f"Each node ({report.featured.name})"] = _nodes(report.featured)
    if any(launch.start_time and launch.end_time for launch in report.launches):
        drawn["Timeline"] = _timeline(report)
    return {caption: svg[svg.index("<svg") :] for caption, svg in drawn.items()}


def scaling(reports: Sequence[Report]) -> str:
    figure, panels = _panels(3.2)
    for phase, axes in panels.items():
        series: dict[str, list[tuple[int, float]]] = {}
        for report in reports:
            nodes = report.settings["nodes" if phase == "write" else "read_nodes"]
            for result in report.results:
                if rate := getattr(result, phase).gib_per_s:
                    series.setdefault(result.name, []).append((nodes, rate))
        for name, points in series.items():
            axes.plot(*zip(*sorted(points), strict=True), marker="o", label=name)
        axes.set(xlabel="nodes", ylabel="GiB/s", ylim=(0, axes.get_ylim()[1] * 1.05))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure, panels["write"])
    return _svg(figure)


def _panels(height: float, share_y: bool = False) -> tuple[Figure, dict[str, Axes]]:
    figure = Figure(figsize=(9.5, height), layout="constrained")
    panels = dict(zip(("write", "read"), figure.subplots(1, 2, sharey=share_y), strict=True))
    for phase, axes in panels.items():
        axes.set_title(phase.capitalize())
    return figure, panels


def _legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _svg(figure: Figure) -> str:
    out = io.StringIO()
    nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(out, format="svg", metadata=nothing)
    return out.getvalue()


def _each_checkpoint(report: Report) -> str:
    figure, panels = _panels(2.8 + 0.05 * len(report.results))
    for phase, axes in panels.items():
        for result in report.results:
            rates: Rates = getattr(result, phase)
            seconds = rates.seconds if rates.gib_per_s else []
            first = len(result.write.seconds) - len(seconds) + 1
            each = [result.bytes_per_checkpoint / text.GIB / time for time in seconds]
            marker = "o" if len(each) <= 50 else ""
            axes.plot(range(first, first + len(each)), each, marker=marker, ms=4, label=result.name)
        axes.set(xlabel="checkpoint", ylabel="GiB/s", ylim=(0, axes.get_ylim()[1] * 1.08))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    _legend(figure, panels["write"])
    return _svg(figure)


def _engines(report: Report) -> str:
    figure, panels = _panels(1.0 + 0.32 * len(report.results), share_y=True)
    for phase, axes in panels.items():
        for row, result in enumerate(report.results):
            rates: Rates = getattr(result, phase)
            if rates.gib_per_s and rates.min_gib_per_s and rates.max_gib_per_s:
                axes.barh(row, rates.gib_per_s, color=_GREY if result.is_ceiling else _BLUE)
                axes.plot([rates.min_gib_per_s, rates.max_gib_per_s], [row, row], color="black")
                share = f", {rates.share_of_raw:.0%}" if rates.share_of_raw else ""
                label, end = f"{text.figure(rates.gib_per_s)}{share}", (rates.max_gib_per_s, row)
                axes.annotate(
                    label, end, (5, 0), textcoords="offset points", va="center", bbox=_CLEAR
                )
                if result.is_ceiling:
                    axes.axvline(rates.gib_per_s, color="black", linestyle=":", linewidth=0.8)
        axes.set(xlabel="GiB/s (line: range)", xlim=(0, axes.get_xlim()[1] * 1.25))
    panels["write"].set_yticks(range(len(report.results)), [r.name for r in report.results])
    panels["write"].invert_yaxis()
    return _svg(figure)


def _training_steps(report: Report) -> str:
    """Of a sweep, only the advised variant and the first of each engine."""
    firsts = {result.engine: result for result in reversed(report.results)}
    figure = Figure(figsize=(9.5, 3.0), layout="constrained")
    axes = figure.subplots()
    for index, result in enumerate(report.results):
        is_shown = result is report.featured or result is firsts[result.engine]
        if is_shown and (trace := result.write.step_trace):
            ends, seconds = zip(*trace, strict=True)
            axes.plot(ends, seconds, ".-", ds="steps-pre", color=f"C{index}", label=result.name)
    axes.axvline(0, color="black", linestyle=":", linewidth=0.8)
    axes.set(xlabel="seconds from the start of the save", ylabel="seconds for a step")
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    _legend(figure, axes)
    return _svg(figure)


def _nodes(result: Result) -> str:
    most = max(len(result.write.node_seconds), len(result.read.node_seconds))
    figure, panels = _panels(1.0 + 0.22 * most if most <= _MOST_NAMED else 2.8)
    for phase, axes in panels.items():
        rates: Rates = getattr(result, phase)
        hosts = [host for host, _ in rates.node_seconds]
        seconds = [time for _, time in rates.node_seconds]
        colours = [_RED if host in rates.slow_nodes else _BLUE for host in hosts]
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
                axes.text(0.04, 0.95, named, color=_RED, transform=axes.transAxes, va="top")
    return _svg(figure)


def _timeline(report: Report) -> str:
    launches = [each for each in report.launches if each.start_time and each.end_time][-12:]
    figure = Figure(figsize=(9.5, 1.2 + 0.3 * len(launches)), layout="constrained")
    axes = figure.subplots()
    origin = min(each.start_time for each in launches if each.start_time)
    labelled = set()

    def span(
        row: int, start: datetime | None, end: datetime | None, name: str, colour: str
    ) -> None:
        if start and end and end > start:
            left, width = (start - origin).total_seconds(), (end - start).total_seconds()
            axes.barh(row, width, left=left, color=colour, label=None if name in labelled else name)
            labelled.add(name)

    for row, launch in enumerate(launches):
        if row:
            span(row, launches[row - 1].end_time, launch.start_time, "gap (queue)", _GREY)
        span(row, launch.start_time, launch.io_start_time or launch.end_time, "start-up", _ORANGE)
        span(row, launch.io_start_time, launch.end_time, "I/O, with making and verifying", _BLUE)
    axes.set_yticks(range(len(launches)), [f"{each.name} ({each.status})" for each in launches])
    axes.invert_yaxis()
    axes.set_xlabel("seconds")
    _legend(figure, axes)
    return _svg(figure)
