"""What to do next with a run. `status`, `submit`, `--wait` and the reports all ask here."""

import enum
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.config.settings import typed_form
from hpcckpt.plan.plan import MAX_GAP
from hpcckpt.plan.queues import more_time_than
from hpcckpt.records.metadata import Cause, now
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.status import PhaseState, PhaseStatus, RunStatus
from hpcckpt.records.study import is_study
from hpcckpt.schedulers.states import Reason


class Action(enum.Enum):
    WAIT = enum.auto()
    COLLECT = enum.auto()
    SUBMIT = enum.auto()  # What is missing, or has failed.
    CANCEL = enum.auto()  # A job will not start by itself.
    NEW_RUN = enum.auto()  # This one cannot become valid.
    CHANGE_SETTINGS = enum.auto()  # A new run would fail in the same way. Its cause says how.


class NextStep(NamedTuple):
    action: Action
    command: str = ""


def next_step(records: RunRecords, status: RunStatus) -> NextStep:
    run, plan, (write, read) = records.run, records.run.plan, status
    if read.done:
        return _typing(Action.COLLECT, run.path)
    # Only the study keeps its runs from overlapping.
    folder = run.path.parent if is_study(run.path.parent) else run.path
    if stuck_phase(status):
        return _typing(Action.CANCEL, run.path)
    if not status.finished and (read.live or write.in_doubt or write.is_ending):
        return NextStep(Action.WAIT)
    if write.live and plan.site.is_local:
        return NextStep(Action.WAIT)
    failed = next((each for each in status if each.failed), None)
    if failed and failed.cause is Cause.SETTINGS:
        return NextStep(Action.CHANGE_SETTINGS)
    can_resume = write.state is PhaseState.STOPPED and plan.settings.hpc
    if failed and failed.cause is Cause.OUT_OF_TIME and not can_resume:
        return NextStep(Action.NEW_RUN, _with_more_time(records, failed))
    if _cannot_become_valid(records, status):
        return NextStep(Action.NEW_RUN, plan.command)
    return _typing(Action.SUBMIT, folder)


def next_step_of_study(folder: Path, steps: Sequence[NextStep]) -> NextStep:
    """Given the next step of each of its runs."""
    actions = {step.action for step in steps}
    for action in (Action.CANCEL, Action.SUBMIT):
        if action in actions:
            return _typing(action, folder)
    return NextStep(Action.WAIT) if Action.WAIT in actions else _typing(Action.COLLECT, folder)


def stuck_phase(status: RunStatus) -> PhaseStatus | None:
    """One whose job will not start by itself. The read of a failed write is simply replaced."""
    stuck = [each for each in status if each.is_stuck and not status.write.failed]
    return next(iter(stuck), None)


def what_holds_it(stuck: PhaseStatus, folder: Path) -> str:
    path, job = shlex.quote(str(folder)), f"{stuck.phase} job {stuck.job_id}"
    if stuck.reason is Reason.HELD:
        problem = f"{job} is held, and starts only once it is released: {stuck.detail}."
    else:
        problem = f"{job} cannot start as things stand: {stuck.detail}."
    return (
        f"{problem}\nIt stays queued, since that may change.\n"
        f"  To wait again:  hpcckpt submit --wait {path}\n"
        f"  To give up:     hpcckpt cancel {path}"
    )


def must_write_again(records: RunRecords, status: RunStatus) -> bool:
    """Whether a read of the complete write would be invalid, where a new write and read would not.

    Without --hpc, the read must be the write's first, and follow it at once.
    """
    plan = records.run.plan
    if plan.source or plan.settings.hpc or records.unreadable or not status.write.done:
        return False
    is_in_study = is_study(records.run.path.parent)
    return status.read.failed or (is_in_study and _is_too_late_to_read(records, status))


def _is_too_late_to_read(records: RunRecords, status: RunStatus) -> bool:
    """Only here. Behind a queue, a new write would wait as long for its read."""
    write = records.complete("write")
    ended = write.record.invocation_end_time if write else None
    is_waiting = records.run.plan.site.is_local and not status.read.live
    return is_waiting and ended is not None and (now() - ended).total_seconds() > MAX_GAP


def _cannot_become_valid(records: RunRecords, status: RunStatus) -> bool:
    if records.damaged or records.foreign:  # No later launch clears these.
        return True
    # Only a read of that very checkpoint clears an unreadable one, and a new write replaces it.
    is_replaced = status.write.state in (PhaseState.FAILED, PhaseState.CANCELLED)
    if records.wrong_bytes or (records.unreadable and is_replaced):
        return True
    if (
        records.run.plan.source
        or records.run.plan.settings.hpc
        or must_write_again(records, status)
    ):
        return False
    is_resumed = records.write is not None and records.write.record.status == "stopped"
    return bool(records.unreadable) or is_resumed or _is_too_late_to_read(records, status)


def _typing(action: Action, folder: Path) -> NextStep:
    return NextStep(action, f"hpcckpt {action.name.lower()} {shlex.quote(str(folder))}")


def _with_more_time(records: RunRecords, failed: PhaseStatus) -> str:
    """Empty if no queue allows a longer job."""
    plan = records.run.plan
    limit = max(plan.settings.walltime, failed.job.state.time_limit if failed.job else 0)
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
