"""The sections that several pages share."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from hpcckpt import text
from hpcckpt.results.document.blocks import Figure, Section, Table, facts, paragraphs
from hpcckpt.results.judged.scaling import Curve
from hpcckpt.results.worded.schema import Finding, Report, Target

if TYPE_CHECKING:
    import matplotlib.figure

_ANSWERS = {False: (0, "MISSED"), None: (1, "cannot tell"), True: (2, "met")}  # The worst first.


def figure(draw: "Callable[[ModuleType], matplotlib.figure.Figure]") -> Figure:
    """`draw` is given the module `plots`, which is slow to import and of no use to a terminal."""

    def with_plots() -> "matplotlib.figure.Figure":
        from hpcckpt.results.pages import plots

        return draw(plots)

    return Figure(with_plots)


def scaling(curves: Sequence[Curve]) -> list[Section]:
    rows = [["engine", "phase", "nodes", "GiB/s", "for each node", "efficiency"]]
    for curve in curves:
        for point in curve.points:
            rates = (point.gib_per_s, point.gib_per_s_per_node)
            cells = [text.rate(rate, point.is_upper_bound) for rate in rates]
            rows.append(
                [curve.name, curve.phase, f"{point.nodes:,}", *cells, f"{point.efficiency:.0%}"]
            )
    sections = [
        Section("Rate against nodes", [figure(lambda plots: plots.scaling(curves, True))]),
        Section("Rate of each node", [figure(lambda plots: plots.scaling(curves, False))]),
        Section("Efficiency, against the smallest run", [Table(rows)], on_page_only=True),
    ]
    return sections if curves else []


def side_by_side(names: Sequence[str], reports: Sequence[Report]) -> list[Section]:
    named = [
        (f"{name}: {result.name}", result)
        for name, report in zip(names, reports, strict=True)
        if report.is_sound
        for result in report.results
    ]
    drawn = figure(lambda plots: plots.side_by_side(named))
    return [Section("Side by side", [drawn])] if named else []


def targets(named: Sequence[tuple[str, Target]]) -> Section:
    """A line for each target, with the worst figures first, each under its name."""
    lines = []
    for setting in dict.fromkeys(each.setting for _, each in named):
        own = [(name, each) for name, each in named if each.setting == setting]
        sign = -1 if setting == "max_stall" else 1
        own.sort(key=lambda pair: (_ANSWERS[pair[1].is_met][0], sign * (pair[1].measured or 0)))
        figures = list(dict.fromkeys(_figure_of(each) for _, each in own))
        if len(figures) > 1:
            figures = [f"{_figure_of(each)} ({name})" for name, each in own]
        worst = own[0][1]
        kind = "no stall over" if sign < 0 else f"{setting.removeprefix('min_')} at least"
        limit = f"{kind} {text.figure(worst.limit)} {worst.unit}"
        lines.append((_ANSWERS[worst.is_met][1], f"{limit}: {text.some(figures, 2)}"))
    return Section("", facts(lines))


def _figure_of(target: Target) -> str:
    if target.measured is None:
        return "unknown"
    return f"{text.figure(target.measured)} {target.unit}" if target.measured else "none"


def findings(found: Sequence[Finding], if_none: str = "") -> Section:
    """Every error, and the first warning of each kind."""
    lines = [("error", f"{f.check}: {f.message}") for f in found if f.severity == "error"]
    warnings: dict[str, list[str]] = {}
    for each in found:
        if each.severity == "warning":
            warnings.setdefault(each.check, []).append(each.message)
    for check, (first, *others) in warnings.items():
        more = f" ({len(others):,} more like it.)" if others else ""
        lines.append(("warning", f"{check}: {first}{more}"))
    return Section("Findings", facts(lines) or paragraphs([if_none]))
