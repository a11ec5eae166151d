"""What `history` shows."""

import os
from dataclasses import replace

from hpcckpt import text
from hpcckpt.results.compared.differences import shown
from hpcckpt.results.compared.history import History
from hpcckpt.results.document.blocks import Document, Rows, Section, Table, paragraphs
from hpcckpt.results.pages import sections

_MOST_TRENDS, _MOST_CHANGES, _MOST_UNFOLDED = 12, 10, 30


def document(history: History, folder: str) -> Document:
    names = [f"Workload {number}: {name}" for number, name in enumerate(history.workloads, 1)]
    trends = [_trend(history, number, name) for number, name in enumerate(names[:_MOST_TRENDS], 1)]
    newest = [run for run in history.runs if run.measured.start_time][-1:]
    is_long = len(history.runs) > _MOST_UNFOLDED
    # A page shows the gate's reasons near its top, and a terminal at its end.
    parts = [
        replace(sections.targets([("", run) for run in newest]), on_page_only=True),
        *trends[:1],
        Section("The newest run", paragraphs(history.reasons), on_page_only=True),
        *trends[1:],
        Section("Runs", [Table(_rows(history, folder))], is_folded=is_long),
        Section("", paragraphs(names)),
        Section("Runs that cannot be read", paragraphs([e.problem for e in history.unreadable])),
        Section("", paragraphs(history.reasons), in_terminal_only=True),
    ]
    lead = [f"{text.count(len(history.runs), 'run')} below {folder}"]
    lead += [f"The newest run by itself: {run.verdict.in_a_table}" for run in newest]
    heading = history.exit_code.name.replace("_", " ") if history.answers else "History"
    return Document(heading, lead, history.exit_code, parts)


def _rows(history: History, folder: str) -> Rows:
    rows = [["date", "run", "label", "workload", "engine", "write GiB/s", "read GiB/s", ""]]
    for run in history.runs:
        number = history.workload_numbers.get(run.run_dir)
        changes = history.changes.get(run.run_dir)
        start, reread = run.measured.start_time, run.measured.reread_time
        about = [
            text.date(start) if start else "not started",
            os.path.relpath(run.run_dir, folder),
            run.asked.settings.label,
            str(number or "-") if history.workloads[1:] else "",
        ]
        remarks = [] if run.verdict.valid else [run.verdict.in_a_table]
        remarks += [f"read again {text.date(reread)}"] if reread else []
        remarks += ["REGRESSION"] if history.has_regressed(run) else []
        remarks += ["overlapped"] if run.measured.overlaps else []
        remarks += [f"changed: {text.some(list(changes), 3)}"] if changes else []
        for variant in run.variants:
            phases = (variant.write, variant.read)
            rates = [each.shown(each.timings.gib_per_s if number else None) for each in phases]
            rows.append([*about, variant.name, *rates, "; ".join(remarks)])
            about, remarks = [""] * len(about), []
    return rows


def _trend(history: History, number: int, heading: str) -> Section:
    runs = [run for run in history.runs if history.workload_numbers.get(run.run_dir) == number]
    changed = [run for run in runs if history.changes.get(run.run_dir)][-_MOST_CHANGES:]
    lines = []
    for mark, run in enumerate(changed, 1):
        changes = [
            f"{key} from {shown(key, old)} to {shown(key, new)}"
            for key, (old, new) in history.changes[run.run_dir].items()
        ]
        lines.append(f"Mark {mark}: {text.some(changes, 6)}.")
    drawn = sections.plot(lambda plots: plots.trend(runs, changed))
    return Section(heading, [drawn, *paragraphs(lines)], on_page_only=True)
