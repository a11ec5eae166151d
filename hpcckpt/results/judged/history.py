"""Many runs in time order, and whether the newest have fallen behind their like."""

import itertools
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from hpcckpt.plan.plan import Workload
from hpcckpt.results.judged import nightly
from hpcckpt.results.judged.baseline import against_baselines
from hpcckpt.results.judged.differences import (
    differing_settings,
    place_of,
    storage_change,
    was_mounted_for,
)
from hpcckpt.results.judged.latest_round import Round, latest_round
from hpcckpt.results.judged.nightly import Judgement, Kind
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.statements import Statement
from hpcckpt.results.judged.verdict import Answer
from hpcckpt.results.measured.folders import Unreadable
from hpcckpt.results.measured.run import Storage

# The sound runs of each workload on each file system. The one with the newest run comes first.
Workloads = dict[tuple[Workload | None, Storage | None], list[JudgedRun]]


class GateAnswer(NamedTuple):
    run_dir: str
    answer: Answer
    reasons: list[Statement]
    is_regression: bool = False


class Trend(NamedTuple):
    runs: list[JudgedRun]  # Those that have not started come last.
    unreadable: Sequence[Unreadable]
    workloads: Workloads
    # By run, from the like run before it: the old and the new value.
    changes: dict[str, dict[str, list[object]]]
    answers: list[GateAnswer]  # On the newest runs, under a threshold.

    @property
    def exit_code(self) -> Answer:
        return Answer.worst(each.answer for each in self.answers)


def trend_of(
    found: Sequence[JudgedRun],
    unreadable: Sequence[Unreadable],
    threshold: float | None,
    baselines: Sequence[JudgedRun] = (),
) -> Trend:
    runs = sorted(found, key=lambda run: (_start_of(run), run.run_dir))
    sound = list(filter(_is_sound, runs))
    workloads: Workloads = {_workload_of(run): [] for run in reversed(sound)}
    for run in sound:
        workloads[_workload_of(run)].append(run)
    changes = {
        after.run_dir: {
            k: v for k, v in differing_settings([before, after]).items() if k != "label"
        }
        for alike in workloads.values()
        for before, after in itertools.pairwise(alike)
    }
    answers = []
    if threshold is not None:
        latest = latest_round(runs)
        answers = [_answer(r, baselines, sound, workloads, latest, threshold) for r in latest.runs]
        answers += [_unused(each, latest) for each in baselines if _is_unused(each, latest)]
        for each in filter(latest.may_include, unreadable):
            words = "{path} may be the newest run, and cannot be judged: {problem}"
            reason = Statement(words, path=each.path, problem=each.problem)
            answers.append(GateAnswer(each.path, Answer.FAIL, [reason]))
    return Trend(runs, unreadable, workloads, changes, answers)


def _workload_of(run: JudgedRun) -> tuple[Workload | None, Storage | None]:
    return run.asked.workload, run.measured.storage


def _start_of(run: JudgedRun) -> datetime:
    return run.measured.start_time or datetime.max.replace(tzinfo=UTC)


def _is_sound(run: JudgedRun) -> bool:
    return run.verdict.is_sound and run.measured.machine is not None


def _findings(run: JudgedRun) -> list[Statement]:
    found = run.verdict.bearing_on_rates
    return [Statement("{check}: {why}", check=each.check, why=each.statement) for each in found]


def _unsound(run: JudgedRun, role: str) -> GateAnswer:
    words = "The {role}, {run}, is {verdict:verdict}."
    reason = Statement(words, role=role, run=run.run_dir, verdict=run.verdict)
    answer = Answer.FAIL if run.verdict.finished else Answer.CANNOT_TELL
    return GateAnswer(run.run_dir, answer, [reason, *_findings(run)[:1]])


def _baselines_of(run: JudgedRun, baselines: Sequence[JudgedRun], latest: Round) -> list[JudgedRun]:
    """Those of its workload and file system that have one of its engines."""
    names = {variant.name for variant in run.variants}
    return [
        each
        for each in latest.without_rivals(run, baselines)
        if _is_sound(each)
        and _workload_of(each) == _workload_of(run)
        and any(variant.name in names for variant in each.variants)
    ]


def _is_unused(baseline: JudgedRun, latest: Round) -> bool:
    """Not where the run that it is meant for is unsound, since that one's answer says so."""
    alike = [run for run in latest.runs if run.asked.workload == baseline.asked.workload]
    is_used = any(not _is_sound(run) or _baselines_of(run, [baseline], latest) for run in alike)
    return bool(latest.runs) and not (is_used and _is_sound(baseline))


def _unused(baseline: JudgedRun, latest: Round) -> GateAnswer:
    """A baseline that no run is held against fails the gate, so that none is ignored."""
    if not _is_sound(baseline):
        return _unsound(baseline, "baseline")

    def described(run: JudgedRun) -> Statement:
        workload, storage = _workload_of(run)
        words, names = "{names:some} with {workload}, on {storage}", [v.name for v in run.variants]
        return Statement(words, names=names, workload=workload, storage=storage or "no storage yet")

    alike = [run for run in latest.runs if run.asked.workload == baseline.asked.workload]
    reason = Statement(
        "No new run is like the baseline {run}, which ran {old}. The newest ran {new}. Check that "
        "no run or mount is missing, or name a baseline like the newest run.",
        run=baseline.run_dir,
        old=described(baseline),
        new=described((alike or latest.runs)[-1]),
    )
    return GateAnswer(baseline.run_dir, Answer.FAIL, [reason])


def _answer(
    run: JudgedRun,
    baselines: Sequence[JudgedRun],
    sound: list[JudgedRun],
    workloads: Workloads,
    latest: Round,
    threshold: float,
) -> GateAnswer:
    if not _is_sound(run):
        return _unsound(run, "newest run")
    own = _baselines_of(run, baselines, latest)
    words = "The newest run is {run}, of workload {number}."
    if baselines:
        words += " Its baseline is {own:some}." if own else " No baseline is like it."
    number = list(workloads).index(_workload_of(run)) + 1
    introduction = Statement(words, run=run.run_dir, number=number, own=[b.run_dir for b in own])

    def answered(answer: Answer, *reasons: Statement, is_regression: bool = False) -> GateAnswer:
        answer = Answer.worst([run.verdict.exit_code, answer])
        said = [introduction, *_findings(run), *reasons]
        return GateAnswer(run.run_dir, answer, said, is_regression)

    if any(each.measured.run_id == run.measured.run_id for each in own):
        words = (
            "It is its own baseline, so it cannot be judged. The next run will be, or you can name "
            "an earlier one of the same level."
        )
        return answered(Answer.CANNOT_TELL, Statement(words))
    accepted = max((b for b in own if _start_of(b) < _start_of(run)), key=_start_of, default=None)
    if moved := _change_of_storage(run, _since(accepted, sound)):
        words = "{moved} If that is meant, name a run on the new one with --baseline."
        return answered(Answer.FAIL, Statement(words, moved=moved))

    earlier = latest.forerunners(run, workloads[_workload_of(run)])
    gate = nightly.Gate(threshold)
    for each in _since(accepted, earlier):
        gate.judge(each)
    held = list(against_baselines(run, own, earlier, threshold))
    judgements = _in_one_list(gate.judge(run), held)
    answer = Answer.worst(each.answer for each in judgements)
    reasons, is_regression = [each.statement for each in judgements], answer is Answer.FAIL
    if is_regression:
        reasons.append(Statement("To accept a lasting change, name a run of it with --baseline."))
    names = {variant.name for variant in run.variants}
    if lacking := sorted({variant.name for each in own for variant in each.variants} - names):
        reasons.append(Statement("It lacks the baseline's {names:some}.", names=lacking))
    return answered(Answer.FAIL if lacking else answer, *reasons, is_regression=is_regression)


def _since(accepted: JudgedRun | None, runs: Sequence[JudgedRun]) -> Sequence[JudgedRun]:
    """What is usual begins anew with a baseline."""
    if accepted is None:
        return runs
    return [accepted, *(run for run in runs if _start_of(run) > _start_of(accepted))]


def _in_one_list(usual: list[Judgement], held: list[Judgement]) -> list[Judgement]:
    """A rate that has a baseline needs no earlier runs."""
    keys = {(each.name, each.phase) for each in held}
    too_few = (Kind.TOO_FEW, Kind.TOO_FEW_ALONE)
    return [*(j for j in usual if j.kind not in too_few or (j.name, j.phase) not in keys), *held]


def _change_of_storage(run: JudgedRun, sound: Sequence[JudgedRun]) -> Statement | None:
    """Against the first run in the folder and on each mount, so that a second night fails too."""
    in_folder = next(each for each in sound if place_of(each) == place_of(run))
    on_mounts = {
        each.measured.storage.mount_point: each
        for each in reversed(sound)
        if each.measured.storage and was_mounted_for(each, run)
    }
    changes = (storage_change(first, run) for first in (in_folder, *on_mounts.values()))
    return next(filter(None, changes), None)
