"""Many runs in time order, and whether the newest have fallen behind their like."""

import itertools
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from hpcckpt.plan.plan import Workload
from hpcckpt.results.judged import nightly
from hpcckpt.results.judged.differences import (
    differing_settings,
    place_of,
    storage_change,
    was_mounted_for,
)
from hpcckpt.results.judged.latest_round import Round, latest_round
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
    found: Sequence[JudgedRun], unreadable: Sequence[Unreadable], threshold: float | None
) -> Trend:
    never = datetime.max.replace(tzinfo=UTC)
    runs = sorted(found, key=lambda run: (run.measured.start_time or never, run.run_dir))
    sound = [run for run in runs if run.verdict.is_sound and run.measured.machine]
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
        answers = [_answer(run, sound, workloads, latest, threshold) for run in latest.runs]
        for each in filter(latest.may_include, unreadable):
            words = "{path} may be the newest run, and cannot be judged: {problem}"
            reason = Statement(words, path=each.path, problem=each.problem)
            answers.append(GateAnswer(each.path, Answer.FAIL, [reason]))
    return Trend(runs, unreadable, workloads, changes, answers)


def _workload_of(run: JudgedRun) -> tuple[Workload | None, Storage | None]:
    return run.asked.workload, run.measured.storage


def _answer(
    run: JudgedRun, sound: list[JudgedRun], workloads: Workloads, latest: Round, threshold: float
) -> GateAnswer:
    verdict = run.verdict
    found = [
        Statement("{check}: {why}", check=e.check, why=e.statement)
        for e in verdict.bearing_on_rates
    ]
    if not (verdict.is_sound and run.measured.machine):
        words = "The newest run, {run}, is {verdict:verdict}."
        reasons = [Statement(words, run=run.run_dir, verdict=verdict), *found[:1]]
        answer = Answer.FAIL if verdict.finished else Answer.CANNOT_TELL
        return GateAnswer(run.run_dir, answer, reasons)
    number = list(workloads).index(_workload_of(run)) + 1
    words = "The newest run is {run}, of workload {number}."
    reasons = [Statement(words, run=run.run_dir, number=number), *found]
    if moved := _change_of_storage(run, sound):
        words = "{moved} If that is meant, move the runs on the old one out of this folder."
        return GateAnswer(run.run_dir, Answer.FAIL, [*reasons, Statement(words, moved=moved)])

    gate = nightly.Gate(threshold)
    for earlier in latest.forerunners(run, workloads[_workload_of(run)]):
        gate.judge(earlier)
    judgements = gate.judge(run)
    return GateAnswer(
        run.run_dir,
        Answer.worst([verdict.exit_code, *(each.answer for each in judgements)]),
        [*reasons, *(each.statement for each in judgements)],
        any(each.answer is Answer.FAIL for each in judgements),
    )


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
