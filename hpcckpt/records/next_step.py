"""Decides what the user should do next with a run, for `status`, `submit` and the reports."""

import enum
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.config.settings import typed_form
from hpcckpt.plan.plan import MAX_GAP, Plan
from hpcckpt.plan.queues import more_time_than
from hpcckpt.records.metadata import Cause, now
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import command_for
from hpcckpt.records.status import PhaseState, PhaseStatus, RunStatus
from hpcckpt.records.study import is_study
from hpcckpt.schedulers.states import Reason


class Action(enum.StrEnum):
    WAIT = enum.auto()
    COLLECT = enum.auto()
    SUBMIT = enum.auto()  # A phase is missing, or has failed.
    CANCEL = enum.auto()  # A job will not start by itself.
    NEW_RUN = enum.auto()  # This run cannot become valid.
    CHANGE_SETTINGS = enum.auto()  # A new run would fail in the same way. The error says why.


class NextStep(NamedTuple):
    action: Action
    command: str = ""
    advice: str = ""  # Where no one command is right.


def next_step(records: RunRecords, status: RunStatus) -> NextStep:
    run, plan, (write, read) = records.run, records.run.plan, status
    if read.done:
        return _on_folder(Action.COLLECT, run.path)
    if status.stuck_phase:
        return _on_folder(Action.CANCEL, run.path)
    if not status.finished and (read.live or write.is_unknown or write.is_ending):
        return NextStep(Action.WAIT)
    if write.live and plan.site.is_local:
        return NextStep(Action.WAIT)
    failed = status.failed_phase
    if failed and failed.cause is Cause.SETTINGS:
        return NextStep(Action.CHANGE_SETTINGS)
    if failed and plan.reads_foreign_checkpoint and records.unreadable:
        advice = (
            "If the checkpoint is damaged, give --restore-from an earlier one. If the storage had "
            f"a passing fault, try again: {command_for('submit', run.path)}"
        )
        return NextStep(Action.CHANGE_SETTINGS, advice=advice)
    can_resume = write.state is PhaseState.STOPPED and plan.settings.hpc
    if failed and failed.cause is Cause.OUT_OF_TIME and not can_resume:
        return NextStep(Action.NEW_RUN, _with_more_time(plan, failed))
    if _cannot_become_valid(records, status):
        return NextStep(Action.NEW_RUN, plan.command)
    # A run of a study is submitted through the study, which keeps its runs from overlapping.
    return _on_folder(Action.SUBMIT, run.path.parent if is_study(run.path.parent) else run.path)


def next_step_of_study(folder: Path, steps: Sequence[NextStep]) -> NextStep:
    """The most urgent of its runs' next steps."""
    actions = {step.action for step in steps}
    for action in (Action.CANCEL, Action.SUBMIT):
        if action in actions:
            return _on_folder(action, folder)
    return NextStep(Action.WAIT) if Action.WAIT in actions else _on_folder(Action.COLLECT, folder)


def stuck_message(stuck: PhaseStatus, folder: Path) -> str:
    """Says why a job does not start, and what the user can do."""
    if stuck.reason is Reason.HELD:
        problem = "is held, and starts only once it is released"
    else:
        problem = "cannot start as things stand"
    return (
        f"{stuck.phase} job {stuck.job_id} {problem}: {stuck.detail}.\n"
        "It stays queued, since that may change.\n"
        f"  To wait again:  {command_for('submit --wait', folder)}\n"
        f"  To give up:     {command_for('cancel', folder)}"
    )


def must_write_again(records: RunRecords, status: RunStatus) -> bool:
    """Whether the complete write must be repeated for a read to be valid.

    Without --hpc, the read must be the first one after the write, and must follow it at once.
    """
    plan = records.run.plan
    if plan.source or plan.settings.hpc or records.unreadable or not status.write.done:
        return False
    is_in_study = is_study(records.run.path.parent)
    return status.read.failed or (is_in_study and _is_too_late_to_read(records, status))


def _is_too_late_to_read(records: RunRecords, status: RunStatus) -> bool:
    """Never true on a cluster, where a new write would wait just as long for its read."""
    write = records.complete("write")
    ended = write.record.invocation_end_time if write else None
    is_waiting = records.run.plan.site.is_local and not status.read.live
    return is_waiting and ended is not None and (now() - ended).total_seconds() > MAX_GAP


def _cannot_become_valid(records: RunRecords, status: RunStatus) -> bool:
    plan = records.run.plan
    if records.damaged or records.foreign or records.wrong_bytes:  # No later launch clears these.
        return True
    # Only a read of that very checkpoint clears an unreadable one, and a new write replaces it.
    if records.unreadable and status.write.state in (PhaseState.FAILED, PhaseState.CANCELLED):
        return True
    if plan.source or plan.settings.hpc or must_write_again(records, status):
        return False
    would_resume = records.write is not None and records.write.record.status == "stopped"
    return bool(records.unreadable) or would_resume or _is_too_late_to_read(records, status)


def _on_folder(action: Action, folder: Path) -> NextStep:
    return NextStep(action, command_for(action, folder))


def _with_more_time(plan: Plan, failed: PhaseStatus) -> str:
    """The run's command with a longer walltime. Empty if no queue allows a longer job."""
    limit = max(plan.settings.walltime, failed.job.status.time_limit if failed.job else 0)
    if not (found := more_time_than(limit, plan)):
        return ""
    queue, walltime = found
    changes = {"--queue": queue} if queue != plan.settings.queue else {}
    changes["--walltime"] = typed_form("walltime", walltime)
    words = shlex.split(plan.command)
    for option, value in changes.items():
        if option in words:
            at = words.index(option)
            del words[at : at + 2]
        words += [option, value]
    return shlex.join(words)
