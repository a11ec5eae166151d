"""Every run below a folder in time order, and whether the newest has fallen behind its like."""

import os
import statistics
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from hpcckpt import text
from hpcckpt.errors import Failure, InputError
from hpcckpt.plan.plan import FORMAT, PHASES
from hpcckpt.records.history import History
from hpcckpt.records.rundir import RunDir
from hpcckpt.results import overlap, significance
from hpcckpt.results.advice.compare import differing_settings
from hpcckpt.results.collect import collect, tell_interpreters_apart
from hpcckpt.results.report import Rates, Report, Result, Verdict

_FEWEST_EARLIER, _MOST_EARLIER = 3, 30


class Entry(Verdict, kw_only=True):
    run_dir: str
    start_time: datetime | None
    label: str
    workload: str
    results: list[Result]
    # From the like run before it: the old and the new value.
    changes: dict[str, list[object]] = msgspec.field(default_factory=dict)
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
    tell_interpreters_apart(pairs)
    never = datetime.max.replace(tzinfo=UTC)
    reports = sorted((r for r, _ in pairs), key=lambda r: (r.start_time or never, r.run_dir))
    runs = [(_entry(report), report) for report in reports]

    workloads = _workloads(runs)
    trend = Trend(folder=str(folder), runs=[entry for entry, _ in runs], unreadable=unreadable)
    if threshold is not None:
        trend.judgement, trend.exit_code = ["There is no run to judge."], 1
        if runs:
            entry, report = _newest(runs)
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


def _newest(runs: Sequence[tuple[Entry, Report]]) -> tuple[Entry, Report]:
    """The last to start, unless one that was rendered after it has not started."""
    last_started = [run for run in runs if run[0].start_time][-1:]
    unstarted = [run for run in runs if not run[0].start_time]
    return max(
        last_started + unstarted, key=lambda run: Path(run[0].run_dir, "plan.json").stat().st_mtime
    )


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
        cause = f": {report.errors[0].message}" if report.errors else "."
        return [f"The newest run, {report.run_dir}, is {report.verdict.lower()}{cause}"]
    # A run that shared the file system is no measure of the usual spread.
    earlier = [each for _, each in workloads[0].runs[:-1] if each.was_alone]
    sentences = [f"The newest run is {report.run_dir}, of workload 1."]
    sentences += [f"{finding.check}: {finding.message}" for finding in report.errors]
    for result in report.results:
        like = [each for run in earlier for each in run.results if each.name == result.name]
        if len(like) < _FEWEST_EARLIER:
            sentences.append(
                f"{result.name}: cannot tell from {text.count(len(like), 'earlier run')} of this "
                f"workload; {_FEWEST_EARLIER} would."
            )
            continue
        for phase in PHASES:
            usual = [getattr(each, phase) for each in like[-_MOST_EARLIER:]]
            is_regression, words = _judge_rate(
                getattr(result, phase), usual, threshold, len(PHASES) * len(report.results)
            )
            entry.regression |= is_regression
            sentences.append(f"{result.name}, {phase}: {words}.")
    return sentences


def _judge_rate(
    own: Rates, usual: Sequence[Rates], threshold: float, comparisons: int
) -> tuple[bool, str]:
    """Whether it is a regression, and what to say."""
    typical = [significance.typical(each.seconds_per_gib) for each in (own, *usual)]
    time = significance.against_earlier(typical[0], typical[1:], comparisons)
    overall = (own.gib_per_s or 0) / statistics.median(each.gib_per_s or 1 for each in usual)
    remark = "no regression"
    if time.is_a_fall_by(threshold):
        remark = "REGRESSION"
    elif 1 / time.ratio < 1 - threshold:
        remark = "cannot tell it from a bad day"
    elif overall < 1 - threshold:
        remark = f"with its stalled checkpoints it is {overall:.2f}; cannot tell if they recur"
    spread = time.high / time.ratio
    return time.is_a_fall_by(threshold), (
        f"{1 / time.ratio:.2f} times the usual rate, where {len(usual)} earlier runs make "
        f"{1 / spread:.2f} to {spread:.2f} ordinary: {remark}"
    )
