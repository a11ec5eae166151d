"""The sections that several pages share."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from hpcckpt import text
from hpcckpt.results.compared.scaling import Curve
from hpcckpt.results.document.blocks import Plot, Section, Table, facts, paragraphs
from hpcckpt.results.judged.findings import Finding
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.targets import Target, targets_of

_ANSWERS = {False: "MISSED", None: "cannot tell", True: "met"}  # By `is_met`, the worst first.


def plot(draw: Callable[[ModuleType], Any]) -> Plot:
    """`draw` is given the module `plots`, which is slow to import and of no use to a terminal."""
    return Plot(lambda: draw(importlib.import_module("hpcckpt.results.pages.plots")))


def rate_plots(
    curves: Sequence[Curve], names: Sequence[str], runs: Sequence[JudgedRun]
) -> list[Section]:
    """The scaling curves, or if there are none, a bar for each rate of the sound runs."""
    if not curves:
        sound = [(name, run) for name, run in zip(names, runs, strict=True) if run.verdict.is_sound]
        bars = [(f"{name}: {each.name}", each) for name, run in sound for each in run.variants]
        drawn = plot(lambda plots: plots.side_by_side(bars))
        return [Section("Side by side", [drawn])] if bars else []
    rows = [["engine", "phase", "nodes", "GiB/s", "for each node", "efficiency"]]
    for curve in curves:
        for point in curve.points:
            rates = (point.gib_per_s, point.gib_per_s_per_node)
            cells = [f"{point.nodes:,}", *(text.rate(rate, point.is_upper_bound) for rate in rates)]
            rows.append([curve.name, curve.phase, *cells, f"{point.efficiency:.0%}"])
    return [
        Section("Rate against nodes", [plot(lambda plots: plots.scaling(curves, False))]),
        Section("Rate of each node", [plot(lambda plots: plots.scaling(curves, True))]),
        Section("Efficiency, against the smallest run", [Table(rows)], on_page_only=True),
    ]


def targets(runs: Sequence[tuple[str, JudgedRun]]) -> Section:
    """A line for each target, with the worst figures first. A lone run needs no name."""
    by_setting: dict[str, list[tuple[str, Target]]] = {}
    for name, run in runs:
        for each in targets_of(run):
            by_setting.setdefault(each.setting, []).append((name or each.variant, each))
    lines, order = [], list(_ANSWERS)
    for setting, own in by_setting.items():
        sign = -1 if setting == "max_stall" else 1
        own.sort(key=lambda pair: (order.index(pair[1].is_met), sign * (pair[1].measured or 0)))
        figures = list(dict.fromkeys(_figure_of(each) for _, each in own))
        if len(figures) > 1:
            figures = [f"{_figure_of(each)} ({name})" for name, each in own]
        worst = own[0][1]
        kind = "no stall over" if sign < 0 else f"{setting.removeprefix('min_')} at least"
        limit = f"{kind} {text.figure(worst.limit)} {worst.unit}"
        measured = "" if figures == ["none"] else f": {text.some(figures, 2)}"
        lines.append((_ANSWERS[worst.is_met], limit + measured))
    return Section("", facts(lines))


def _figure_of(target: Target) -> str:
    if target.measured is None:
        return "unknown"
    return f"{text.figure(target.measured)} {target.unit}" if target.measured else "none"


def findings(found: Sequence[Finding], if_none: str = "") -> Section:
    """Every error, and the first warning of each kind."""
    lines = [("error", str(each)) for each in found if each.severity == "error"]
    warnings: dict[str, list[Finding]] = {}
    for each in found:
        if each.severity == "warning":
            warnings.setdefault(each.check, []).append(each)
    for first, *others in warnings.values():
        more = f" ({len(others):,} more like it.)" if others else ""
        lines.append(("warning", f"{first}{more}"))
    return Section("Findings", facts(lines) or paragraphs([if_none]))
