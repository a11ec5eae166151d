"""What `history` shows."""

import os
from collections.abc import Sequence
from dataclasses import replace

from hpcckpt import text
from hpcckpt.results.document.blocks import (
    Document,
    Rows,
    Section,
    Table,
    paragraphs,
    without_empty_columns,
)
from hpcckpt.results.judged.differences import shown
from hpcckpt.results.pages.sections import figure, targets
from hpcckpt.results.worded.schema import HistoryReport, HistoryRun

_MOST_TRENDS, _MOST_CHANGES, _MOST_UNFOLDED = 12, 10, 30
_GATES_ANSWER = {0: "PASS", 1: "FAIL", 3: "CANNOT TELL"}


def document(trend: HistoryReport) -> Document:
    names = [f"Workload {number}: {name}" for number, name in enumerate(trend.workloads, 1)]
    numbers = range(1, min(len(names), _MOST_TRENDS) + 1)
    entries = [[run for run in trend.runs if run.workload_number == n] for n in numbers]
    trends = list(map(_trend, names, entries))
    started = [run for run in trend.runs if run.start_time]
    newest = targets([(each.variant, each) for run in started[-1:] for each in run.targets])
    parts = [
        replace(newest, on_page_only=True),
        *trends[:1],
        Section("The newest run", paragraphs(trend.judgement), on_page_only=True),
        *trends[1:],
        Section("Runs", [Table(_rows(trend))], is_folded=len(trend.runs) > _MOST_UNFOLDED),
        Section("", paragraphs(names)),
        Section("Runs that cannot be read", paragraphs(trend.unreadable)),
        Section("", paragraphs(trend.judgement)),
    ]
    lead = [f"{text.count(len(trend.runs), 'run')} below {trend.folder}"]
    lead += [f"The newest run by itself: {run.in_a_table}" for run in started[-1:]]
    heading = _GATES_ANSWER[trend.exit_code] if trend.judgement else "History"
    return Document(heading, lead, trend.exit_code, parts)


def _rows(trend: HistoryReport) -> Rows:
    rows = [["date", "run", "label", "workload", "engine", "write GiB/s", "read GiB/s", ""]]
    for entry in trend.runs:
        number = entry.workload_number
        date = text.date(entry.start_time) if entry.start_time else "not started"
        about = [
            date,
            os.path.relpath(entry.run_dir, trend.folder),
            entry.label,
            str(number or "-") if trend.workloads[1:] else "",
        ]
        remarks = [] if entry.valid else [entry.in_a_table]
        remarks += [f"read again {text.date(entry.reread_time)}"] if entry.reread_time else []
        remarks += ["REGRESSION"] if entry.regression else []
        remarks += ["overlapped" for each in entry.findings if each.check == "overlapping_run"]
        remarks += [f"changed: {text.some(list(entry.changes), 3)}"] if entry.changes else []
        for result in entry.results:
            phases = (result.write, result.read)
            rates = [each.in_words(each.gib_per_s if number else None) for each in phases]
            rows.append([*about, result.name, *rates, "; ".join(remarks)])
            about, remarks = [""] * len(about), []
    return without_empty_columns(rows)


def _trend(heading: str, entries: Sequence[HistoryRun]) -> Section:
    changed = [entry for entry in entries if entry.changes][-_MOST_CHANGES:]
    lines = []
    for number, entry in enumerate(changed, 1):
        changes = [
            f"{key} from {shown(key, old)} to {shown(key, new)}"
            for key, (old, new) in entry.changes.items()
        ]
        lines.append(f"Mark {number}: {text.some(changes, 6)}.")
    drawn = figure(lambda plots: plots.trend(entries, changed))
    return Section(heading, [drawn, *paragraphs(lines)], on_page_only=True)
