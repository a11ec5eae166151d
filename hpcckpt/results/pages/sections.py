"""The sections that the pages of a study and of a comparison share."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

from hpcckpt import text
from hpcckpt.results.document.blocks import Figure, Section, Table, facts, paragraphs
from hpcckpt.results.judged.scaling import Curve
from hpcckpt.results.worded.schema import Finding, Report

if TYPE_CHECKING:
    import matplotlib.figure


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
