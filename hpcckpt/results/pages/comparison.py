"""What `compare` shows."""

from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.results.compared.comparison import Comparison
from hpcckpt.results.compared.differences import shown
from hpcckpt.results.document.blocks import Block, Document, Section, Table, facts, paragraphs
from hpcckpt.results.pages import run_facts, sections


def document(comparison: Comparison) -> Document:
    names = [f"{number}: {name}" for number, name in enumerate(comparison.names, 1)]
    runs = dict(zip(names, comparison.runs, strict=True))
    rows = [[name, run.verdict.in_a_table, run_facts.when(run)] for name, run in runs.items()]
    differences = facts([(key, _values(key, own)) for key, own in comparison.differences.items()])
    answers = [f"FAIL: {each}" for each in comparison.problems]
    answers += [f"CANNOT TELL: {each}" for each in comparison.doubts]
    folders = facts([(name, run.run_dir) for name, run in runs.items()])
    parts = [
        Section("Runs", [Table([["run", "verdict", "date"], *rows])]),
        Section("Write", _rates(comparison, names, "write")),
        Section("Read", _rates(comparison, names, "read") + paragraphs(comparison.notes)),
        *sections.rate_plots(comparison.scaling, names, comparison.runs),
        Section("What differs", differences or paragraphs(["Settings and versions are the same."])),
        sections.findings(comparison.findings),
        Section("Verdict", paragraphs(answers)),
        Section("Folders", folders, on_page_only=True),
    ]
    against = "its partner in the first study" if comparison.is_paired else "the first"
    lead = f"{text.count(len(runs), 'run')}, each against {against}"
    return Document("Comparison", [lead], comparison.exit_code, parts)


def _rates(comparison: Comparison, names: Sequence[str], phase: str) -> list[Block]:
    header = ["run", "engine", f"{phase} GiB/s", "ratio", "typical (range)", ""]
    named, numbered = [header], [header]  # The table of the runs has given their names.
    for row in [row for row in comparison.rows if row.phase == phase]:
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        typical = ""
        if row.low is not None and row.high:
            spread = f"{row.low:.2f}-{row.high:.2f}" if row.high < 100 * row.low else "very wide"
            typical = f"{row.typical_ratio:.2f} ({spread})"
        cells = [row.name, text.rate(row.gib_per_s, row.is_upper_bound), ratio, typical, row.remark]
        named.append([names[row.run - 1], *cells])
        numbered.append([str(row.run), *cells])
    return [Table(named, numbered)] if named[1:] else []


def _values(key: str, values: Sequence[object]) -> str:
    """Each value once, with the runs that have it."""
    runs: dict[str, list[str]] = {}
    for number, value in enumerate(values, 1):
        runs.setdefault(shown(key, value), []).append(str(number))
    return "; ".join(
        f"{value} (run{'s' * (len(numbers) > 1)} {', '.join(numbers)})"
        for value, numbers in runs.items()
    )
