"""What `compare` shows."""

from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.results.document.blocks import Document, Section, Table, facts, paragraphs
from hpcckpt.results.judged.differences import shown
from hpcckpt.results.pages import run_facts, sections
from hpcckpt.results.worded.schema import ComparisonReport, Report
from hpcckpt.results.worded.sentences import words


def document(comparison: ComparisonReport, reports: Sequence[Report]) -> Document:
    names = [f"{number}: {name}" for number, name in enumerate(comparison.names, 1)]
    runs = [["run", "verdict", "date"]] + [
        [name, report.in_a_table, run_facts.when(report)]
        for name, report in zip(names, reports, strict=True)
    ]
    differences = [(key, _values(key, values)) for key, values in comparison.differences.items()]
    answers = [f"FAIL: {each}" for each in comparison.problems]
    answers += [f"NO PASS: {each}" for each in comparison.doubts]
    parts = [
        Section("Runs", [Table(runs)]),
        Section("Write", [_rates(comparison, names, "write")]),
        Section("Read", [_rates(comparison, names, "read"), *paragraphs(comparison.notes)]),
        *(sections.scaling(comparison.scaling) or sections.side_by_side(names, reports)),
        Section(
            "What differs",
            facts(differences) or paragraphs(["Settings and versions are the same."]),
        ),
        sections.findings(comparison.findings),
        Section("Verdict", paragraphs(answers)),
        Section(
            "Folders", facts(list(zip(names, comparison.runs, strict=True))), on_page_only=True
        ),
    ]
    against = "its like in the first study" if comparison.is_paired else "the first"
    lead = f"{text.count(len(reports), 'run')}, each against {against}"
    return Document("Comparison", [lead], comparison.exit_code, parts)


def _rates(comparison: ComparisonReport, names: Sequence[str], phase: str) -> Table:
    rows = [["run", "engine", f"{phase} GiB/s", "ratio", "typical (range)", ""]]
    for row in [row for row in comparison.rows if row.phase == phase]:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        typical = f"{row.typical_ratio:.2f} ({row.low:.2f}-{row.high:.2f})" if row.high else ""
        rate = text.rate(row.gib_per_s, row.is_upper_bound)
        rows.append([names[row.run - 1], row.name, rate, ratio, typical, words(row.remark)])
    numbers = [str(row.run) for row in comparison.rows if row.phase == phase]
    # The table of the runs has given their names.
    return Table(rows, [[n, *row[1:]] for n, row in zip(["run", *numbers], rows, strict=True)])


def _values(key: str, values: Sequence[object]) -> str:
    """Each value once, with the runs that have it."""
    runs: dict[str, list[str]] = {}
    for number, value in enumerate(values, 1):
        runs.setdefault(shown(key, value), []).append(str(number))
    return "; ".join(
        f"{value} (run{'s' * (len(numbers) > 1)} {', '.join(numbers)})"
        for value, numbers in runs.items()
    )
