"""What `validate` shows."""

from msgspec.structs import replace

from hpcckpt import text
from hpcckpt.results.document.blocks import Document, Section, Table, facts, paragraphs
from hpcckpt.results.pages.run import summary
from hpcckpt.results.worded.schema import Report, SeveralRuns


def document(report: Report) -> Document:
    """Of several runs, each in full. A row for each comes last, where it stays in view."""
    if not isinstance(report, SeveralRuns):
        return summary(report)
    common = [note for note in report.notes if all(note in run.caveats for run in report.runs)]
    sections, rows = [], [["run", "size", "write GiB/s", "read GiB/s", "verdict"]]
    for run in report.runs:
        own = summary(replace(run, caveats=[note for note in run.caveats if note not in common]))
        heading = [f"== {run.run_id}", f"{own.verdict}: {own.lead[0]}"]
        sections += [Section("", paragraphs(heading)), *own.sections]
        figures = ["-", "-", "-"]
        if result := run.featured:
            rates = (each.in_words(each.gib_per_s) for each in (result.write, result.read))
            figures = [text.size(result.bytes_per_checkpoint), *rates]
        rows.append([run.run_id, *figures, run.verdict])
    lead = f"{report.workload}, {sum(run.valid for run in report.runs)} valid"
    sections += [
        Section("", [*paragraphs([f"== all: {report.verdict}: {lead}"]), Table(rows)]),
        Section("", facts([("note", note) for note in common])),
    ]
    return Document(report.verdict, [lead], report.exit_code, sections)
