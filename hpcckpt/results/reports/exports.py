"""The report as terminal text, Markdown and CSV."""

import csv
import io
import re
import statistics
import textwrap

import msgspec

from hpcckpt import text
from hpcckpt.results.advice import interval
from hpcckpt.results.report import Rates, ReadRates, Report, Result, SeveralRuns, Tuning, WriteRates

Rows = list[list[str]]


def headline_rows(report: Report) -> Rows:
    """A column that no result fills is left out."""
    rows = [
        ["engine", "size", "write GiB/s", "blocked s", "lost s", "read GiB/s", "cache", "verified"]
    ]
    for result in report.results:
        size, write = text.size(result.bytes_per_checkpoint), result.write
        size = "" if size in report.workload else size
        cells = [_rate(write), *_training_cells(write), *_read_cells(result.read)]
        rows.append([result.name, size, *cells])
        if result.restore_in_loop:
            rows.append(["  restore in loop", *[""] * 4, *_read_cells(result.restore_in_loop)])
    columns = [column for column in zip(*rows, strict=True) if any(column[1:]) or not rows[1:]]
    return [list(row) for row in zip(*columns, strict=True)]


def _training_cells(write: WriteRates) -> list[str]:
    """The medians of the time blocked and of the training time lost."""
    blocked = lost = ""
    if write.gib_per_s and write.blocking_seconds:
        blocked = text.figure(statistics.median(write.blocking_seconds))
    if write.gib_per_s and write.training_lost_seconds:
        lost = text.figure(statistics.median(write.training_lost_seconds))
        if error := statistics.median(write.training_lost_error_seconds):
            lost += f" +/- {error:.2g}"
    return [blocked, lost]


def _read_cells(read: ReadRates) -> list[str]:
    verified = {True: "yes", False: "no", None: "-"}[read.verified]
    return [_rate(read), read.cache if read.seconds or read.gib_per_s else "-", verified]


def _rate(rates: Rates) -> str:
    cell = text.figure(rates.gib_per_s)
    if rates.min_gib_per_s and len(rates.seconds) > 1:
        cell += f" ({text.figure(rates.min_gib_per_s)}-{text.figure(rates.max_gib_per_s)})"
    if rates.share_of_raw and rates.share_of_raw != 1:
        cell += f" {rates.share_of_raw:.0%} of raw"
    return cell


def phases(result: Result) -> list[tuple[str, Rates]]:
    loop = [("restore in loop", result.restore_in_loop)] if result.restore_in_loop else []
    return [("write", result.write), ("read", result.read), *loop]


def detail_rows(report: Report) -> Rows:
    header = ["engine", "phase", "bytes/time", "median", "MLPerf mean of rates", "CPU s/GiB"]
    rows = [[*header, "O_DIRECT", "on disk", "amplification", "read twice"]]
    for result in report.results:
        for phase, rates in phases(result):
            figures = [
                rates.bytes_over_time_gib_per_s,
                rates.median_gib_per_s,
                rates.mean_of_rates_gib_per_s,
                rates.cpu_seconds_per_gib,
            ]
            moved = [text.size(result.stored_bytes) if result.stored_bytes else "-", "", ""]
            if isinstance(rates, ReadRates):
                moved = ["", text.figure(rates.amplification), text.size(rates.reread_bytes)]
            direct = "yes" if rates.o_direct else "no"
            rows.append([result.name, phase, *map(text.figure, figures), direct, *moved])
    return rows


def ranking_rows(tuning: Tuning) -> Rows:
    has_losses = tuning.ranking[0].lost_share is not None
    rows = [["variant", *(["training lost"] if has_losses else []), "save + restore, s", ""]]
    for each in tuning.ranking:
        lost = [] if each.lost_share is None else [text.percent(each.lost_share)]
        median, fastest, slowest = map(text.figure, (each.seconds, each.fastest, each.slowest))
        rows.append([each.name, *lost, f"{median} ({fastest}-{slowest})", each.remark])
    return rows


def facts(report: Report) -> list[tuple[str, str]]:
    """What every form says below its table."""
    found = [("storage", report.filesystem)]
    if report.gap_seconds is not None:
        found.append(
            ("gap", f"{report.gap_seconds:.1f} s from the write's end to the read's start")
        )
    if result := report.featured:
        whose = f"{result.name}: " if len(report.results) > 1 else ""
        found += [(name, whose + fact) for name, fact in _result_facts(result)]
    for result in _advised(report):
        whose = f"{result.name}: " if len(report.results) > 1 else ""
        found.append(("interval", whose + interval.sentence(result.intervals)))
    return [(name, fact) for name, fact in found if fact]


def _advised(report: Report) -> list[Result]:
    """For each engine, the result whose interval is given. Nobody trains with the ceiling."""
    featured = report.featured
    by_engine = {r.engine: r for r in reversed(report.results) if not r.is_ceiling}
    by_engine |= {featured.engine: featured} if featured else {}
    return [r for r in report.results if by_engine.get(r.engine) is r and r.intervals]


def _result_facts(result: Result) -> list[tuple[str, str]]:
    found = []
    write, read = result.write, result.read
    if read.gib_per_s and read.cache == "cold":  # Otherwise a finding gives the evidence.
        found.append(("cold", read.evidence))
    if write.gib_per_s and read.gib_per_s:
        label, basis, field = "MLPerf", "mean of rates", "mean_of_rates_gib_per_s"
        if write.gib_per_s != write.bytes_over_time_gib_per_s:  # MLPerf's own headline.
            label, basis, field = "overall", "bytes over time", "bytes_over_time_gib_per_s"
        other = [text.figure(getattr(rates, field)) for rates in (write, read)]
        found.append((label, f"{basis}: write {other[0]}, read {other[1]} GiB/s"))
    if read.amplification and (read.amplification > 1.05 or read.reread_bytes):
        twice = f", {text.size(read.reread_bytes)} of it twice by one node"
        amplified = f"{read.amplification:.2f} times the stored bytes"
        found.append(("reads", amplified + (twice if read.reread_bytes else "")))
    return found


def as_text(report: Report) -> str:
    if isinstance(report, SeveralRuns):
        return _several_as_text(report)
    labelled = facts(report)
    labelled += [(f.severity, f"{f.check}: {f.message}") for f in report.findings]
    labelled += [] if report.findings else [("findings", "none")]
    labelled += [("note", note) for note in report.notes]
    parts = [f"{report.verdict}: {report.workload}", text.table(headline_rows(report))]
    parts.append(_labelled_lines(labelled))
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
            rates = (text.figure(each.gib_per_s) for each in (result.write, result.read))
            figures = [text.size(result.bytes_per_checkpoint), *rates]
        rows.append([run.run_id, *figures, run.verdict])
    valid = sum(run.valid for run in report.runs)
    parts += [f"== all\n{report.verdict}: {report.workload}, {valid} valid", text.table(rows)]
    return "\n\n".join([*parts, _labelled_lines([("note", note) for note in common])]).rstrip()


def _labelled_lines(labelled: list[tuple[str, str]]) -> str:
    return "\n".join(
        textwrap.fill(
            fact,
            100,
            initial_indent=label.ljust(11),
            subsequent_indent=" " * 11,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for label, fact in labelled
    )


def as_markdown(report: Report) -> str:
    items = facts(report) + [(f"{f.severity} {f.check}", f.message) for f in report.findings]
    parts = [
        f"# hpcckpt: {report.verdict}",
        _escaped(report.workload),
        _markdown_table(headline_rows(report)),
        "\n".join(f"- **{_escaped(label)}**: {_escaped(fact)}" for label, fact in items),
        _markdown_table(detail_rows(report)),
        *map(_escaped, report.notes),
    ]
    if tuning := report.tuning:
        parts += [_markdown_table(ranking_rows(tuning)), _escaped(tuning.conclusion)]
        parts += [textwrap.indent(f"{tuning.orbax_code}\n\n{tuning.maxtext_settings}", "    ")]
    return "\n\n".join([*parts, "To repeat the run:", f"    {report.command}"]) + "\n"


def _escaped(words: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&])", r"\\\1", words)


def _markdown_table(rows: Rows) -> str:
    cells = [list(map(_escaped, row)) for row in rows]
    cells.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def as_csv(report: Report) -> str:
    """A row for each timed checkpoint."""
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    header = "run_id valid engine variant phase index bytes seconds blocking_seconds gib_per_s"
    writer.writerow([*header.split(), "cache", "training_lost_seconds"])
    for result in report.results:
        nbytes = result.bytes_per_checkpoint
        for phase, rates in phases(result):
            run = [report.run_id, str(report.valid).lower(), result.engine, result.name, phase]
            cache = rates.cache if isinstance(rates, ReadRates) else ""
            losses = rates.training_lost_seconds if isinstance(rates, WriteRates) else []
            for index, times in enumerate(
                zip(rates.seconds, rates.blocking_seconds, strict=True), 1
            ):
                rate = nbytes / text.GIB / times[0] if rates.gib_per_s else ""
                writer.writerow(
                    [*run, index, nbytes, *times, rate, cache, losses[index - 1] if losses else ""]
                )
    return out.getvalue()
