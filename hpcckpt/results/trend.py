"""Every run below a folder in time order, and whether the newest has fallen behind its like."""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from hpcckpt import text
from hpcckpt.errors import Failure, InputError
from hpcckpt.plan.plan import FORMAT
from hpcckpt.records.history import History
from hpcckpt.records.rundir import RunDir
from hpcckpt.results import overlap, significance
from hpcckpt.results.advice.compare import differing_settings
from hpcckpt.results.collect import collect
from hpcckpt.results.report import Finding, Rates, Report, Result

_FEWEST_EARLIER, _MOST_EARLIER = 3, 30
_PHASES = ("write", "read")


class Entry(msgspec.Struct, kw_only=True):
    run_dir: str
    start_time: datetime | None
    label: str
    workload: str
    valid: bool
    finished: bool
    findings: list[Finding]
    results: list[Result]
    changes: dict[str, list[object]] = {}  # From the like run before it: the old and the new value.
    regression: bool = False  # Only the newest run is judged.


class Trend(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    folder: str
    runs: list[Entry]  # Those that have not started come last.
    unreadable: list[str]
    judgement: list[str] = []  # Sentences on the newest run, under a threshold.
    exit_code: int = 0


class Workload(NamedTuple):
    """Runs that are alike: in the model, its size, the jobs' shapes and the file system."""

    name: str
    runs: list[tuple[Entry, Report]]


def trend_of(folder: Path, threshold: float | None) -> tuple[Trend, list[Workload]]:
    """The workloads come in the order of their newest runs, the newest first."""
    pairs, unreadable = [], []
    for path in _run_dirs(folder):
        try:
            history = History.of(RunDir.open(path))
            pairs.append((collect(history), history))
        except Failure as error:
            unreadable.append(str(error))
    if not (pairs or unreadable):
        raise InputError(f"{folder} holds no run. Give a folder that has run directories below it.")
    overlap.mark_overlaps(pairs, look_beside=False)
    never = datetime.max.replace(tzinfo=UTC)
    reports = sorted((r for r, _ in pairs), key=lambda r: (r.start_time or never, r.run_dir))
    runs = [(_entry(report), report) for report in reports]

    workloads = _workloads(runs)
    trend = Trend(folder=str(folder), runs=[entry for entry, _ in runs], unreadable=unreadable)
    if threshold is not None:
        started = [(entry, report) for entry, report in runs if report.start_time] or runs
        trend.judgement, trend.exit_code = ["There is no run to judge."], 1
        for entry, report in started[-1:]:
            trend.judgement = _judge(entry, report, workloads, threshold)
            trend.exit_code = 1 if entry.regression else report.exit_code
    return trend, workloads


def _run_dirs(top: Path) -> Iterator[Path]:
    for name, below, files in os.walk(top):
        if "plan.json" in files and {"logs", "invocations"} & set(below):
            below.clear()
            yield Path(name)
        elif "hpcckpt-run-id" in files:  # Checkpoints, which may be millions of files.
            below.clear()


def _entry(report: Report) -> Entry:
    shared = set(Entry.__struct_fields__) & set(Report.__struct_fields__)
    return Entry(**{name: getattr(report, name) for name in shared})


def _workloads(runs: Sequence[tuple[Entry, Report]]) -> list[Workload]:
    found: dict[str, Workload] = {}
    for entry, report in runs:
        if not (report.is_sound and report.machine):
            continue
        # The number of checkpoints, which comes first, does not make another workload.
        name = report.workload.partition(" x ")[2]
        name += f", on {report.filesystem.partition(' ')[0]} {report.machine.mount_point}".rstrip()
        workload = found[name] = found.pop(name, Workload(name, []))
        if workload.runs:
            entry.changes = differing_settings([workload.runs[-1][1], report])
            entry.changes.pop("label", None)
        workload.runs.append((entry, report))
    return list(reversed(found.values()))


def _judge(entry: Entry, report: Report, workloads: list[Workload], threshold: float) -> list[str]:
    if not (report.is_sound and workloads and workloads[0].runs[-1][0] is entry):
        cause = report.errors[0].message if report.errors else ""
        return [f"The newest run, {report.run_dir}, is {report.verdict.lower()}: {cause}"]
    # A run that shared the file system is no measure of the usual spread.
    earlier = [
        each
        for _, each in workloads[0].runs[:-1]
        if all(finding.check != overlap.CHECK for finding in each.findings)
    ]
    sentences = [f"{finding.check}: {finding.message}" for finding in report.errors]
    for result in report.results:
        like = [each for run in earlier for each in run.results if each.name == result.name]
        if len(like) < _FEWEST_EARLIER:
            sentences.append(
                f"{result.name}: cannot tell from {text.count(len(like), 'earlier run')} of this "
                f"workload; {_FEWEST_EARLIER} would."
            )
            continue
        for phase in _PHASES:
            usual = [_typical(getattr(each, phase)) for each in like[-_MOST_EARLIER:]]
            own, comparisons = _typical(getattr(result, phase)), 2 * len(report.results)
            time = significance.against_earlier(own, usual, comparisons)
            has_fallen = 1 / time.ratio < 1 - threshold
            remark = "no regression"
            if has_fallen and time.is_longer:
                entry.regression, remark = True, "REGRESSION"
            elif has_fallen:
                remark = "cannot tell it from a bad day"
            spread = time.high / time.ratio
            sentences.append(
                f"{result.name}, {phase}: {1 / time.ratio:.2f} times the usual rate, where "
                f"{len(usual)} earlier runs make {1 / spread:.2f} to {spread:.2f} ordinary: "
                f"{remark}."
            )
    return sentences


def _typical(rates: Rates) -> float:
    return significance.typical(rates.seconds_per_gib)
