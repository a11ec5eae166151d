"""A study's runs side by side, and its curves."""

from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.plan.study import describe
from hpcckpt.results.document.blocks import (
    Document,
    Rows,
    Section,
    Table,
    facts,
    paragraphs,
    without_empty_columns,
)
from hpcckpt.results.pages import run_facts, sections
from hpcckpt.results.pages.run_tables import rate_cell
from hpcckpt.results.worded.schema import Rates, Report, StudyReport
from hpcckpt.results.worded.sentences import words


def document(study: StudyReport, reports: Sequence[Report]) -> Document:
    names = [describe(run.varied) for run in study.runs]
    conclusions = [f"{c.name}, {c.phase}: {words(c.conclusion)}" for c in study.scaling]
    pictures = sections.scaling(study.scaling) or sections.side_by_side(names, reports)
    parts = [
        sections.targets([(describe(run.varied), t) for run in study.runs for t in run.targets]),
        *pictures[:1],
        Section("Runs", [Table(_rows(names, reports, True), _rows(names, reports, False))]),
        Section("Saturation", paragraphs(conclusions)),
        sections.findings(study.findings, "No findings."),
        *pictures[1:],
        *_machine([report for report in reports if report.machine]),
    ]
    varied = " and ".join(study.runs[0].varied) if study.runs else "nothing"
    lead = f"a study of {text.count(len(names), 'run')}, varying {varied}"
    return Document(study.headline, [lead], study.exit_code, parts)


def _rows(names: Sequence[str], reports: Sequence[Report], with_range: bool) -> Rows:
    def cells(rates: Rates) -> list[str]:
        return (
            [rate_cell(rates, with_range, with_share=False), rates.limited_by]
            if rates.is_sound
            else ["-", "-"]
        )

    rows = [["run", "engine", "write GiB/s", "limited by", "read GiB/s", "limited by", "cache", ""]]
    for name, report in zip(names, reports, strict=True):
        verdict = "" if report.valid else report.in_a_table
        shown = [
            result for result in report.results if result.write.is_sound or result.read.is_sound
        ]
        for result in shown:
            figures = [*cells(result.write), *cells(result.read), result.read.cache]
            rows.append([name, result.name, *figures, verdict])
        rows += [] if shown else [[name, *["-"] * 6, verdict]]
    return without_empty_columns(rows)


def _machine(started: Sequence[Report]) -> list[Section]:
    if not started:
        return []
    largest = max(reversed(started), key=lambda report: report.settings["nodes"])
    about = [("date", run_facts.when(started[0])), ("storage", largest.filesystem)]
    about += [*run_facts.of_machine(largest), ("largest run", largest.command)]
    return [Section("The machine", facts(about), on_page_only=True, is_folded=True)]
