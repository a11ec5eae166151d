"""What `study`, `compare` and `history` show: sections, for a terminal or for a page."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from hpcckpt import text
from hpcckpt.plan.study import describe
from hpcckpt.results.advice.compare import Comparison, shown
from hpcckpt.results.advice.scaling import Curve
from hpcckpt.results.report import Finding, Report
from hpcckpt.results.reports import facts
from hpcckpt.results.reports.tables import Rows, rate_cell
from hpcckpt.results.study import StudyReport
from hpcckpt.results.trend import Trend, Workload

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TRENDS, _MOST_CHANGES = 12, 10


class Section(NamedTuple):
    heading: str  # Only a page shows it.
    table: Rows | None = None
    lines: Sequence[str] = ()
    draw: "Callable[[], Figure] | None" = None  # Only a page calls it.
    on_page_only: bool = False


class Overview(NamedTuple):
    title: str
    lead: str
    exit_code: int
    sections: list[Section]

    def as_text(self) -> str:
        parts = [f"{self.title}: {self.lead}"]
        for section in self.sections:
            if section.table and not section.on_page_only:
                parts.append(text.table(section.table))
            if section.lines and not section.on_page_only:
                parts.append("\n".join(text.wrapped(line, "  ") for line in section.lines))
        return "\n\n".join(parts)

    def as_html(self) -> str:
        from hpcckpt.results.reports.drawing import as_svg
        from hpcckpt.results.reports.page import template

        return template("overview.html.j2").render(overview=self, as_svg=as_svg)


def of_study(study: StudyReport, reports: Sequence[Report]) -> Overview:
    names = [describe(run.varied) for run in study.runs]
    rows = [["run", "engine", "write GiB/s", "limited by", "read GiB/s", "limited by", "cache", ""]]
    for name, report in zip(names, reports, strict=True):
        for result in report.results if report.is_sound else ():
            write, read = result.write, result.read
            cells = [rate_cell(write), write.limited_by, rate_cell(read), read.limited_by]
            rows.append([name, result.name, *cells, read.cache, report.verdict])
        rows += [] if report.is_sound else [[name, *["-"] * 6, report.verdict]]
    conclusions = [f"{c.name}, {c.phase}: {c.conclusion}." for c in study.scaling]
    sections = [Section("Runs", rows), Section("Saturation", lines=conclusions)]
    sections += _scaling(study.scaling) or _side_by_side(names, reports)
    sections.append(Section("Findings", lines=_findings(study.findings)))
    started = [report for report in reports if report.machine]
    for largest in sorted(started, key=lambda report: report.settings["nodes"])[-1:]:
        about = [("date", facts.when(started[0])), ("storage", largest.filesystem)]
        about += [*facts.of_machine(largest), ("largest run", largest.command)]
        lines = [f"{label}: {fact}" for label, fact in about]
        sections.append(Section("The machine", lines=lines, on_page_only=True))
    varied = " and ".join(study.runs[0].varied) if study.runs else "nothing"
    lead = f"a study of {text.count(len(names), 'run')}, varying {varied}"
    return Overview(study.verdict, lead, study.exit_code, sections)


def of_comparison(
    comparison: Comparison, reports: Sequence[Report], curves: list[Curve]
) -> Overview:
    runs = [["run", "verdict", "date", "folder"]] + [
        [str(number), report.verdict, facts.when(report), name]
        for number, (name, report) in enumerate(zip(comparison.runs, reports, strict=True), 1)
    ]
    rates = [["phase", "engine", "run", "GiB/s", "against run 1", "typical (range)", ""]]
    for row in sorted(comparison.rows, key=lambda row: row.phase != "write"):
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        typical = f"{row.typical_ratio:.2f} ({row.low:.2f}-{row.high:.2f})" if row.high else ""
        rate = text.rate(row.gib_per_s, row.is_upper_bound)
        rates.append([row.phase, row.name, str(row.run), rate, ratio, typical, row.remark])
    names = [f"run {row[0]}" for row in runs[1:]]
    differing = [
        [key, *(shown(key, v) for v in values)] for key, values in comparison.differences.items()
    ]
    sections = [Section("Runs", runs), Section("Rates", rates, comparison.notes)]
    sections += _scaling(curves) or _side_by_side(names, reports)
    if differing:
        sections.append(Section("What differs", [["differs", *names], *differing]))
    else:
        sections.append(Section("What differs", lines=["Settings and versions are the same."]))
    findings = _findings(comparison.findings) if comparison.findings else []
    sections.append(Section("Findings", lines=findings))
    answers = [f"FAIL: {each}" for each in comparison.problems]
    answers += [f"NO PASS: {each}" for each in comparison.doubts]
    sections.append(Section("Verdict", lines=answers))
    lead = f"{text.count(len(reports), 'run')}, against the first"
    return Overview("Comparison", lead, comparison.exit_code, sections)


def of_trend(trend: Trend, workloads: Sequence[Workload]) -> Overview:
    numbers = {entry.run_dir: n for n, each in enumerate(workloads, 1) for entry, _ in each.runs}
    rows = [["date", "run", "label", "workload", "engine", "write GiB/s", "read GiB/s", ""]]
    for entry in trend.runs:
        number = numbers.get(entry.run_dir)
        date = text.date(entry.start_time) if entry.start_time else "not started"
        about = [
            date,
            os.path.relpath(entry.run_dir, trend.folder),
            entry.label,
            str(number or "-"),
        ]
        remarks = [] if entry.valid else [entry.verdict]
        remarks += ["REGRESSION"] if entry.regression else []
        remarks += [] if entry.was_alone else ["overlapped"]
        remarks += [f"changed: {text.some(list(entry.changes), 3)}"] if entry.changes else []
        for result in entry.results:
            rates = [
                r.in_words(r.gib_per_s if number else None) for r in (result.write, result.read)
            ]
            rows.append([*about, result.name, *rates, "; ".join(remarks)])
            about, remarks = [""] * len(about), []
    names = [f"Workload {number}: {each.name}" for number, each in enumerate(workloads, 1)]
    sections = [Section("The newest run", lines=trend.judgement, on_page_only=True)]
    sections += map(_trend_section, names, workloads[:_MOST_TRENDS])
    sections.append(Section("Runs", rows, names))
    sections.append(Section("Runs that cannot be read", lines=trend.unreadable))
    sections.append(Section("", lines=trend.judgement))
    lead = f"{text.count(len(trend.runs), 'run')} below {trend.folder}"
    return Overview("History", lead, trend.exit_code, sections)


def _trend_section(heading: str, workload: Workload) -> Section:
    changed = [entry for entry, _ in workload.runs if entry.changes][-_MOST_CHANGES:]
    lines = []
    for number, entry in enumerate(changed, 1):
        changes = [
            f"{key} from {shown(key, old)} to {shown(key, new)}"
            for key, (old, new) in entry.changes.items()
        ]
        lines.append(f"Mark {number}: {text.some(changes, 6)}.")

    def draw() -> "Figure":
        from hpcckpt.results.reports import overview_plots

        return overview_plots.trend([entry for entry, _ in workload.runs], changed)

    return Section(heading, lines=lines, draw=draw, on_page_only=True)


def _scaling(curves: Sequence[Curve]) -> list[Section]:
    def section(heading: str, figure: str) -> Section:
        def draw() -> "Figure":
            from hpcckpt.results.reports import overview_plots

            return overview_plots.scaling(curves, figure)

        return Section(heading, draw=draw)

    rows = [["engine", "phase", "nodes", "GiB/s", "for each node", "efficiency"]] + [
        [
            c.name,
            c.phase,
            f"{p.nodes:,}",
            text.rate(p.gib_per_s, p.is_upper_bound),
            text.rate(p.gib_per_s_per_node, p.is_upper_bound),
            f"{p.efficiency:.0%}",
        ]
        for c in curves
        for p in c.points
    ]
    sections = [
        section("Rate against nodes", "gib_per_s"),
        section("Rate of each node", "gib_per_s_per_node"),
        Section("Efficiency, against the smallest run", rows, on_page_only=True),
    ]
    return sections if curves else []


def _side_by_side(names: Sequence[str], reports: Sequence[Report]) -> list[Section]:
    def draw() -> "Figure":
        from hpcckpt.results.reports import overview_plots

        return overview_plots.runs_side_by_side(names, reports)

    return [Section("Side by side", draw=draw)] if any(r.is_sound for r in reports) else []


def _findings(findings: Sequence[Finding]) -> list[str]:
    """Every error, and the first warning of each kind."""
    lines = [f"error {each.check}: {each.message}" for each in findings if each.severity == "error"]
    warnings: dict[str, list[str]] = {}
    for each in findings:
        if each.severity == "warning":
            warnings.setdefault(each.check, []).append(each.message)
    for check, (first, *others) in warnings.items():
        more = f" ({len(others):,} more like it are in the runs' own reports.)" if others else ""
        lines.append(f"warning {check}: {first}{more}")
    return lines or ["No findings."]
