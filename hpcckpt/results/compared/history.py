"""What `history` finds: many runs in time order, and whether the newest have become slower."""

import itertools
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.plan.plan import Workload
from hpcckpt.results.compared.baseline import against_baselines
from hpcckpt.results.compared.differences import (
    differing_settings,
    place_of,
    storage_change,
    was_mounted_for,
)
from hpcckpt.results.compared.latest_night import Night, latest_night
from hpcckpt.results.compared.nightly import Gate, Judgement, Kind
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.verdict import Answer
from hpcckpt.results.measured.folders import Unreadable
from hpcckpt.results.measured.run import Storage

# The sound runs of each workload on each file system. The one with the newest run comes first.
Workloads = dict[tuple[Workload | None, Storage | None], list[JudgedRun]]


class GateAnswer(NamedTuple):
    answer: Answer
    reasons: list[str]
    regressed: str = ""  # The run's folder, if it is a regression.


class History(NamedTuple):
    runs: list[JudgedRun]  # Those that have not started come last.
    unreadable: Sequence[Unreadable]
    workloads: list[str]
    workload_numbers: dict[str, int]  # From 1, by the folder of each sound run.
    # By a run's folder: what differs from its workload's previous run, as the old and new value.
    changes: dict[str, dict[str, list[object]]]
    answers: list[GateAnswer]  # Empty unless there is a threshold.

    @property
    def exit_code(self) -> Answer:
        return Answer.worst(each.answer for each in self.answers)

    @property
    def reasons(self) -> list[str]:
        return [reason for each in self.answers for reason in each.reasons]

    def has_regressed(self, run: JudgedRun) -> bool:
        return any(each.regressed == run.run_dir for each in self.answers)


def history_of(
    found: Sequence[JudgedRun],
    unreadable: Sequence[Unreadable],
    threshold: float | None,
    baselines: Sequence[JudgedRun] = (),
) -> History:
    runs = sorted(found, key=lambda run: (_start_of(run), run.run_dir))
    sound = list(filter(_is_sound, runs))
    workloads: Workloads = {_workload_of(run): [] for run in reversed(sound)}
    for run in sound:
        workloads[_workload_of(run)].append(run)
    changes = {
        after.run_dir: differing_settings([before, after], ignoring={"label"})
        for alike in workloads.values()
        for before, after in itertools.pairwise(alike)
    }
    answers = []
    if threshold is not None:
        night = latest_night(runs)
        answers = [_answer(r, baselines, sound, workloads, night, threshold) for r in night.runs]
        answers += _unused_baselines(baselines, night)
        for each in filter(night.may_include, unreadable):
            reason = f"{each.path} may be the newest run, and cannot be judged: {each.problem}"
            answers.append(GateAnswer(Answer.FAIL, [reason]))
    names = [f"{workload}, on {storage}" for workload, storage in workloads]
    numbers = {run.run_dir: n for n, alike in enumerate(workloads.values(), 1) for run in alike}
    return History(runs, unreadable, names, numbers, changes, answers)


def _workload_of(run: JudgedRun) -> tuple[Workload | None, Storage | None]:
    return run.asked.workload, run.measured.storage


def _start_of(run: JudgedRun) -> datetime:
    return run.measured.start_time or datetime.max.replace(tzinfo=UTC)


def _is_sound(run: JudgedRun) -> bool:
    return run.verdict.is_sound and run.measured.machine is not None


def _names(run: JudgedRun) -> list[str]:
    return [variant.name for variant in run.variants]


def _unsound(run: JudgedRun, role: str) -> GateAnswer:
    reason = f"The {role}, {run.run_dir}, is {run.verdict.outcome.phrase}."
    answer = Answer.FAIL if run.verdict.finished else Answer.CANNOT_TELL
    return GateAnswer(answer, [reason, *map(str, run.verdict.affecting_rates[:1])])


def _baselines_of(run: JudgedRun, baselines: Sequence[JudgedRun], night: Night) -> list[JudgedRun]:
    """Those of its workload and file system that have one of its engines."""
    return [
        each
        for each in night.comparable(run, baselines)
        if _is_sound(each)
        and _workload_of(each) == _workload_of(run)
        and set(_names(each)) & set(_names(run))
    ]


def _unused_baselines(baselines: Sequence[JudgedRun], night: Night) -> Iterator[GateAnswer]:
    """A baseline that no run is compared with fails the gate, so that none is ignored."""

    def described(run: JudgedRun) -> str:
        workload, storage = _workload_of(run)
        return f"{text.some(_names(run))} with {workload}, on {storage or 'no storage yet'}"

    for baseline in baselines if night.runs else ():
        alike = [run for run in night.runs if run.asked.workload == baseline.asked.workload]
        if not _is_sound(baseline):
            yield _unsound(baseline, "baseline")
        # If the run that it is meant for is not sound, that run's own answer says so.
        elif all(_is_sound(run) and not _baselines_of(run, [baseline], night) for run in alike):
            reason = (
                f"No new run is like the baseline {baseline.run_dir}, which ran "
                f"{described(baseline)}. The newest ran {described((alike or night.runs)[-1])}. "
                "Check that no run or mount is missing, or name a baseline like the newest run."
            )
            yield GateAnswer(Answer.FAIL, [reason])


def _answer(
    run: JudgedRun,
    baselines: Sequence[JudgedRun],
    sound: list[JudgedRun],
    workloads: Workloads,
    night: Night,
    threshold: float,
) -> GateAnswer:
    if not _is_sound(run):
        return _unsound(run, "newest run")
    own, number = _baselines_of(run, baselines, night), list(workloads).index(_workload_of(run)) + 1
    introduction = f"The newest run is {run.run_dir}, of workload {number}."
    if baselines:
        folders = text.some([each.run_dir for each in own])
        introduction += f" Its baseline is {folders}." if own else " No baseline is like it."

    def answered(answer: Answer, *reasons: str, regressed: str = "") -> GateAnswer:
        said = [introduction, *map(str, run.verdict.affecting_rates), *reasons]
        return GateAnswer(Answer.worst([run.verdict.exit_code, answer]), said, regressed)

    if any(each.measured.run_id == run.measured.run_id for each in own):
        reason = (
            "It is its own baseline, so it cannot be judged. The next run will be, or you can name "
            "an earlier run as the baseline."
        )
        return answered(Answer.CANNOT_TELL, reason)
    accepted = max((b for b in own if _start_of(b) < _start_of(run)), key=_start_of, default=None)
    if moved := _change_of_storage(run, _since(accepted, sound)):
        reason = f"{moved} If that is meant, name a run on the new one with --baseline."
        return answered(Answer.FAIL, reason)

    earlier, gate = night.earlier_runs(run, workloads[_workload_of(run)]), Gate(threshold)
    for each in _since(accepted, earlier):
        gate.judge(each)
    judgements = _in_one_list(gate.judge(run), against_baselines(run, own, earlier, threshold))
    answer = Answer.worst(each.answer for each in judgements)
    reasons, regressed = list(map(str, judgements)), run.run_dir if answer is Answer.FAIL else ""
    if regressed:
        reasons.append("To accept a lasting change, name a run of it with --baseline.")
    if lacking := sorted({name for each in own for name in _names(each)} - set(_names(run))):
        reasons.append(f"It lacks the baseline's {text.some(lacking)}.")
    return answered(Answer.FAIL if lacking else answer, *reasons, regressed=regressed)


def _since(baseline: JudgedRun | None, runs: Sequence[JudgedRun]) -> Sequence[JudgedRun]:
    """A baseline sets a new usual rate, so the runs before it no longer count."""
    if baseline is None:
        return runs
    return [baseline, *(run for run in runs if _start_of(run) > _start_of(baseline))]


def _in_one_list(nightly: list[Judgement], of_baselines: list[Judgement]) -> list[Judgement]:
    """A rate that has a baseline needs no earlier runs, so a lack of them is not reported."""
    keys = {(each.name, each.phase) for each in of_baselines}
    too_few = (Kind.TOO_FEW, Kind.TOO_FEW_ALONE)
    kept = [j for j in nightly if j.kind not in too_few or (j.name, j.phase) not in keys]
    return kept + of_baselines


def _change_of_storage(run: JudgedRun, sound: Sequence[JudgedRun]) -> str:
    """Whether its file system differs from that of the first run in its folder or on its mount.

    Compared with the previous run instead, a lost mount would fail for only one night.
    """
    in_folder = next(each for each in sound if place_of(each) == place_of(run))
    on_mounts = {
        each.measured.storage.mount_point: each
        for each in reversed(sound)
        if each.measured.storage and was_mounted_for(each, run)
    }
    changes = (storage_change(first, run) for first in (in_folder, *on_mounts.values()))
    return next(filter(None, changes), "")
