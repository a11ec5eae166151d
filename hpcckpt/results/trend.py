"""Every run below a folder in time order, and whether the newest have fallen behind their like."""

import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from hpcckpt.errors import Failure, InputError
from hpcckpt.plan.plan import FORMAT
from hpcckpt.records.history import History
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.study import STUDY_FILE, Study
from hpcckpt.results import nightly, overlap
from hpcckpt.results.advice.compare import differing_settings
from hpcckpt.results.collect import collect, tell_interpreters_apart
from hpcckpt.results.latest_round import Round, latest_round, shape_of
from hpcckpt.results.report import Answer, Report, Result, Verdict
from hpcckpt.results.storage import place_of, storage_change, storage_of, was_mounted_for


class Entry(Verdict, kw_only=True):
    run_dir: str
    start_time: datetime | None
    label: str
    workload: str
    results: list[Result]
    # From the like run before it: the old and the new value.
    changes: dict[str, list[object]] = msgspec.field(default_factory=dict)
    regression: bool = False  # Only the newest runs are judged.


class Trend(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    folder: str
    runs: list[Entry]  # Those that have not started come last.
    unreadable: list[str]
    judgement: list[str] = []  # Sentences on the newest runs, under a threshold.
    exit_code: int = 0


class Run(NamedTuple):
    entry: Entry
    report: Report


class Workload(NamedTuple):
    """Runs that are alike: in the model, its size, the jobs' shapes and the file system."""

    name: str
    runs: list[Run]


def trend_of(folder: Path, threshold: float | None) -> tuple[Trend, list[Workload]]:
    """The workloads come in the order of their newest runs, the newest first."""
    pairs: list[tuple[Report, History]] = []
    unreadable: dict[Path, str] = {}
    for path in _run_dirs(folder, unreadable):
        try:
            history = History.of(RunDir.open(path))
            pairs.append((collect(history), history))
        except Failure as error:
            unreadable[path] = str(error)
    if not (pairs or unreadable):
        raise InputError(f"{folder} holds no run. Give a folder that has run directories below it.")
    overlap.mark_overlaps(pairs, look_beside=False)
    tell_interpreters_apart(pairs)
    never = datetime.max.replace(tzinfo=UTC)
    reports = sorted((r for r, _ in pairs), key=lambda r: (r.start_time or never, r.run_dir))
    runs = [Run(_entry(report), report) for report in reports]

    workloads = _workloads(runs)
    trend = Trend(
        folder=str(folder), runs=[run.entry for run in runs], unreadable=list(unreadable.values())
    )
    if threshold is not None:
        latest = latest_round(reports)
        judged = {report.run_dir for report in latest.runs}
        answers = [
            _judge(run, runs, workloads, latest, threshold)
            for run in runs
            if run.report.run_dir in judged
        ]
        answers += [
            (Answer.FAIL, [f"{path} may be the newest run, and cannot be judged: {problem}"])
            for path, problem in unreadable.items()
            if latest.may_include(path)
        ]
        trend.judgement = [sentence for _, sentences in answers for sentence in sentences]
        trend.exit_code = Answer.worst(answer for answer, _ in answers)
    return trend, workloads


def _run_dirs(top: Path, unreadable: dict[Path, str]) -> Iterator[Path]:
    """Also one that has lost its plan. What cannot be looked at goes into `unreadable`."""

    def note(error: OSError) -> None:
        if os.path.basename(error.filename) != "lost+found":
            unreadable[Path(error.filename)] = f"{error.filename}: {error.strerror}."

    for name, below, files in os.walk(top, onerror=note):
        if len({"plan.json", "record.sh", "logs", "invocations"} & {*files, *below}) > 1:
            below.clear()
            yield Path(name)
        elif "hpcckpt-run-id" in files:  # Checkpoints, which may be millions of files.
            below.clear()
        elif STUDY_FILE in files:
            try:
                problems = Study.open(name).lost
            except Failure as error:
                problems = [str(error)]
            if problems:
                unreadable[Path(name)] = " ".join(problems)


def _entry(report: Report) -> Entry:
    shared = set(Entry.__struct_fields__) & set(Report.__struct_fields__)
    return Entry(**{name: getattr(report, name) for name in shared})


def _name_of_workload(report: Report) -> str:
    return f"{shape_of(report)}, on {storage_of(report)}"


def _workloads(runs: Sequence[Run]) -> list[Workload]:
    found: dict[str, Workload] = {}
    for entry, report in runs:
        if not (report.is_sound and report.machine):
            continue
        name = _name_of_workload(report)
        workload = found[name] = found.pop(name, Workload(name, []))
        if workload.runs:
            entry.changes = differing_settings([workload.runs[-1].report, report])
            entry.changes.pop("label", None)
        workload.runs.append(Run(entry, report))
    return list(reversed(found.values()))


def _judge(
    run: Run, runs: Sequence[Run], workloads: list[Workload], latest: Round, threshold: float
) -> tuple[Answer, list[str]]:
    entry, report = run
    names = [workload.name for workload in workloads]
    if not report.is_sound or _name_of_workload(report) not in names:
        cause = f": {report.errors[0].message}" if report.errors else "."
        answer = Answer.FAIL if report.finished else Answer.CANNOT_TELL
        return answer, [f"The newest run, {report.run_dir}, is {report.verdict.lower()}{cause}"]
    index = names.index(_name_of_workload(report))
    sentences = [f"The newest run is {report.run_dir}, of workload {index + 1}."]
    sentences += [f"{finding.check}: {finding.message}" for finding in report.errors]
    if moved := _change_of_storage(report, runs):
        cure = "If that is meant, move the runs on the old one out of this folder."
        return Answer.FAIL, [*sentences, f"{moved} {cure}"]

    gate = nightly.Gate(threshold)
    for earlier in latest.forerunners(report, [each.report for each in workloads[index].runs]):
        gate.judge(earlier)
    judgements = gate.judge(report)
    entry.regression = any(each.kind is nightly.Kind.REGRESSION for each in judgements)
    answer = Answer.worst([report.exit_code, *(each.answer for each in judgements)])
    return answer, [*sentences, *map(nightly.sentence, judgements)]


def _change_of_storage(report: Report, runs: Sequence[Run]) -> str:
    """Against the first run in the folder and on each mount, so that a second night fails too."""
    sound = [run.report for run in runs if run.report.is_sound and run.report.machine]
    in_folder = next(each for each in sound if place_of(each) == place_of(report))
    on_mounts = {
        each.machine.mount_point: each
        for each in reversed(sound)
        if each.machine and was_mounted_for(each, report)
    }
    changes = (storage_change(first, report) for first in (in_folder, *on_mounts.values()))
    return next(filter(None, changes), "")
