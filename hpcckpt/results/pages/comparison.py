"""What `compare` shows."""

from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.results.document.blocks import Document, Rows, Section, Table, paragraphs
from hpcckpt.results.judged.differences import shown
from hpcckpt.results.pages import run_facts, sections
from hpcckpt.results.worded.schema import ComparisonReport, Report
from hpcckpt.results.worded.sentences import words


def document(comparison: ComparisonReport, reports: Sequence[Report]) -> Document:
    names = [f"run {number}" for number in range(1, len(reports) + 1)]
    runs = [["run", "verdict", "date", "folder"]] + [
        [str(number), report.verdict, run_facts.when(report), report.run_dir]
        for number, report in enumerate(reports, 1)
    ]
    differing = [
        [k, *(shown(k, v) for v in values)] for k, values in comparison.differences.items()
    ]
    answers = [f"FAIL: {each}" for each in comparison.problems]
    answers += [f"NO PASS: {each}" for each in comparison.doubts]
    parts = [
        Section("Runs", [Table(runs)]),
        Section("Rates", [Table(_rate_rows(comparison)), *paragraphs(comparison.notes)]),
        *(sections.scaling(comparison.scaling) or sections.side_by_side(names, reports)),
        Section(
            "What differs",
            [Table([["differs", *names], *differing])]
            if differing
            else paragraphs(["Settings and versions are the same."]),
        ),
        sections.findings(comparison.findings),
        Section("Verdict", paragraphs(answers)),
    ]
    lead = f"{text.count(len(reports), 'run')}, against the first"
    return Document("Comparison", [lead], comparison.exit_code, parts)


def _rate_rows(comparison: ComparisonReport) -> Rows:
    rows = [["phase", "engine", "run", "GiB/s", "ratio", "typical (range)", ""]]
    for row in sorted(comparison.rows, key=lambda row: row.phase != "write"):
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        typical = f"{row.typical_ratio:.2f} ({row.low:.2f}-{row.high:.2f})" if row.high else ""
        rate = text.rate(row.gib_per_s, row.is_upper_bound)
        rows.append([row.phase, row.name, str(row.run), rate, ratio, typical, words(row.remark)])
    return rows
