"""What `validate` shows."""

from collections.abc import Sequence

from hpcckpt import text
from hpcckpt.results.document.blocks import Document, Section, Table, facts, paragraphs
from hpcckpt.results.judged.notes import caveats
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.verdict import Verdict
from hpcckpt.results.pages.run import summary


def document(runs: Sequence[JudgedRun]) -> Document:
    """Several runs are shown one after another. Their table comes last, where it stays in view."""
    if len(runs) == 1:
        return summary(runs[0])
    common = [note for note in caveats(runs[0]) if all(note in caveats(run) for run in runs)]
    sections, rows = [], [["run", "size", "write GiB/s", "read GiB/s", "verdict"]]
    for run in runs:
        own, figures = summary(run, without_notes=common), ["-", "-", "-"]
        heading = [f"== {run.measured.run_id}", f"{own.verdict}: {own.lead[0]}"]
        sections += [Section("", paragraphs(heading)), *own.sections]
        if variant := run.featured:
            rates = (each.shown(each.timings.gib_per_s) for each in (variant.write, variant.read))
            figures = [text.size(variant.write.timings.bytes_per_checkpoint), *rates]
        rows.append([run.measured.run_id, *figures, run.verdict.validity])
    verdict = Verdict.on_all([(run.measured.run_id, run.verdict) for run in runs])
    lead = f"{len(runs)} runs of MLPerf Storage, {sum(run.verdict.valid for run in runs)} valid"
    sections += [
        Section("", [*paragraphs([f"== all: {verdict.validity}: {lead}"]), Table(rows)]),
        Section("", facts([("note", note) for note in common])),
    ]
    return Document(verdict.validity, [lead], verdict.exit_code, sections)
