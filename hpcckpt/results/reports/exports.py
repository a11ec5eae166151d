"""The report as terminal text, Markdown and CSV."""

import csv
import io
import re
import textwrap
from collections.abc import Iterator

import msgspec

from hpcckpt import text
from hpcckpt.results.report import ReadRates, Report, SeveralRuns, WriteRates
from hpcckpt.results.reports import facts
from hpcckpt.results.reports.tables import Rows, detail_rows, headline_rows, phases, ranking_rows

_CSV_COLUMNS = (
    "run_id valid engine variant phase index bytes seconds blocking_seconds gib_per_s cache "
    "training_lost_seconds start_time label nodes"
)


def as_text(report: Report) -> str:
    if isinstance(report, SeveralRuns):
        return _several_as_text(report)
    hosts = [fact for label, fact in facts.of_machine(report) if label == "hosts"]
    labelled = [("run", " on ".join([facts.when(report), *hosts]))] if report.start_time else []
    # Where a read was not cold, a finding gives the evidence.
    were_cold = [r for r in report.results if r.read.gib_per_s and r.read.cache == "cold"]
    labelled += facts.cache_evidence(were_cold)[:1]
    if report.featured:
        labelled += facts.limits([report.featured], named=len(report.results) > 1)
    labelled += facts.of_results(report)
    labelled += [(f.severity, f"{f.check}: {f.message}") for f in report.findings]
    labelled += [] if report.findings else [("findings", "none")]
    labelled += [("note", note) for note in report.notes]
    parts = [f"{report.headline}: {report.workload}", text.table(headline_rows(report))]
    parts.append(_labelled_lines(labelled))
    if report.next_command:
        parts.append(f"Next: {report.next_command}")
    if tuning := report.tuning:
        parts += [text.table(ranking_rows(tuning)), tuning.conclusion]
        parts += [f"# Orbax\n{tuning.orbax_code}", f"# MaxText\n{tuning.maxtext_settings}"]
    return "\n\n".join(parts)


def _several_as_text(report: SeveralRuns) -> str:
    """Each run in full, and last, where a terminal leaves it in view, a row for each."""
    common = [note for note in report.notes if all(note in run.notes for run in report.runs)]
    parts, rows = [], [["run", "size", "write GiB/s", "read GiB/s", "verdict"]]
    for run in report.runs:
        own_notes = [note for note in run.notes if note not in common]
        parts.append(f"== {run.run_id}\n{as_text(msgspec.structs.replace(run, notes=own_notes))}")
        figures = ["-", "-", "-"]
        if result := run.featured:
            rates = (each.in_words(each.gib_per_s) for each in (result.write, result.read))
            figures = [text.size(result.bytes_per_checkpoint), *rates]
        rows.append([run.run_id, *figures, run.verdict])
    valid = sum(run.valid for run in report.runs)
    parts += [f"== all\n{report.verdict}: {report.workload}, {valid} valid", text.table(rows)]
    return "\n\n".join([*parts, _labelled_lines([("note", note) for note in common])]).rstrip()


def _labelled_lines(labelled: list[tuple[str, str]]) -> str:
    return "\n".join(text.wrapped(f"{label:<11}{fact}", " " * 11) for label, fact in labelled)


def as_markdown(report: Report) -> str:
    items = facts.cache_evidence(report.results) + facts.limits(report.results)
    items += facts.of_results(report) + facts.of_machine(report)
    items += [(f"{f.severity} {f.check}", f.message) for f in report.findings]
    parts = [
        f"# hpcckpt: {report.headline}",
        _escaped(report.workload),
        _escaped(facts.when(report)),
        _markdown_table(headline_rows(report)),
        "\n".join(f"- **{_escaped(label)}**: {_escaped(fact)}" for label, fact in items),
        _markdown_table(detail_rows(report)),
        *map(_escaped, report.notes),
    ]
    if tuning := report.tuning:
        parts += [_markdown_table(ranking_rows(tuning)), _escaped(tuning.conclusion)]
        parts += [textwrap.indent(f"{tuning.orbax_code}\n\n{tuning.maxtext_settings}", "    ")]
    blocks = {
        "The end of the log:": "\n".join(report.log_tail),
        "Next:": report.next_command,
        "To repeat the run:": report.command,
        "The same I/O with IOR:": report.ior_command,
    }
    for caption, block in blocks.items():
        parts += [caption, textwrap.indent(block, "    ")] if block else []
    return "\n\n".join(filter(None, parts)) + "\n"


def _escaped(words: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", words)


def _markdown_table(rows: Rows) -> str:
    cells = [list(map(_escaped, row)) for row in rows]
    cells.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def as_csv(*reports: Report) -> str:
    """A row for each timed checkpoint."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS.split())
    for report in reports:
        writer.writerows(_csv_rows(report))
    return out.getvalue()


def _csv_rows(report: Report) -> Iterator[list[object]]:
    # A spreadsheet would run a label that begins like a formula.
    label = f"'{report.label}" if report.label.lstrip()[:1] in tuple("=+-@") else report.label
    start = report.start_time.isoformat() if report.start_time else ""
    about = [start, label, report.settings.get("nodes", "")]
    for result in report.results:
        nbytes = result.bytes_per_checkpoint
        for phase, rates in phases(result):
            run = [report.run_id, str(report.valid).lower(), result.engine, result.name, phase]
            cache = rates.cache if isinstance(rates, ReadRates) else ""
            losses = rates.training_lost_seconds if isinstance(rates, WriteRates) else []
            for index, times in enumerate(zip(rates.seconds, rates.blocking_seconds, strict=True)):
                rate = nbytes / text.GIB / times[0] if rates.gib_per_s else ""
                lost = losses[index] if losses else ""
                yield [*run, index + 1, nbytes, *times, rate, cache, lost, *about]
