"""What to do next with a run. `status`, `submit`, `--wait` and the reports all ask here."""

import enum
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt.config.settings import typed_form
from hpcckpt.plan.plan import MAX_GAP
from hpcckpt.plan.queues import more_time_than
from hpcckpt.records.history import History
from hpcckpt.records.metadata import Cause, now
from hpcckpt.records.standing import Progress, Standing, Standings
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


def next_step(history: History, standings: Standings) -> NextStep:
    run, plan, (write, read) = history.run, history.run.plan, standings
    if read.done:
        return _typing(Action.COLLECT, run.path)
    # Only the study keeps its runs from overlapping.
    folder = run.path.parent if is_study(run.path.parent) else run.path
    if stuck_phase(standings):
        return _typing(Action.CANCEL, run.path)
    if not standings.finished and (read.live or write.in_doubt or write.is_ending):
        return NextStep(Action.WAIT)
    if write.live and plan.site.is_local:
        return NextStep(Action.WAIT)
    failed = next((each for each in standings if each.failed), None)
    if failed and failed.cause is Cause.SETTINGS:
        return NextStep(Action.CHANGE_SETTINGS)
    can_resume = write.progress is Progress.STOPPED and plan.settings.hpc
    if failed and failed.cause is Cause.OUT_OF_TIME and not can_resume:
        return NextStep(Action.NEW_RUN, _with_more_time(history, failed))
    if _cannot_become_valid(history, standings):
        return NextStep(Action.NEW_RUN, plan.command)
    return _typing(Action.SUBMIT, folder)


def next_step_of_study(folder: Path, steps: Sequence[NextStep]) -> NextStep:
    """Given the next step of each of its runs."""
    actions = {step.action for step in steps}
    for action in (Action.CANCEL, Action.SUBMIT):
        if action in actions:
            return _typing(action, folder)
    return NextStep(Action.WAIT) if Action.WAIT in actions else _typing(Action.COLLECT, folder)


def stuck_phase(standings: Standings) -> Standing | None:
    """One whose job will not start by itself. The read of a failed write is simply replaced."""
    stuck = [each for each in standings if each.is_stuck and not standings.write.failed]
    return next(iter(stuck), None)


def what_holds_it(stuck: Standing, folder: Path) -> str:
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


def must_write_again(history: History, standings: Standings) -> bool:
    """Whether a read of the complete write would be invalid, where a new write and read would not.

    Without --hpc, the read must be the write's first, and follow it at once.
    """
    plan = history.run.plan
    if plan.source or plan.settings.hpc or history.unreadable or not standings.write.done:
        return False
    is_in_study = is_study(history.run.path.parent)
    return standings.read.failed or (is_in_study and _is_too_late_to_read(history, standings))


def _is_too_late_to_read(history: History, standings: Standings) -> bool:
    """Only here. Behind a queue, a new write would wait as long for its read."""
    write = history.complete("write")
    ended = write.record.invocation_end_time if write else None
    is_waiting = history.run.plan.site.is_local and not standings.read.live
    return is_waiting and ended is not None and (now() - ended).total_seconds() > MAX_GAP


def _cannot_become_valid(history: History, standings: Standings) -> bool:
    if history.damaged or history.foreign:  # No later launch clears these.
        return True
    # Only a read of that very checkpoint clears an unreadable one, and a new write replaces it.
    is_replaced = standings.write.progress in (Progress.FAILED, Progress.CANCELLED)
    if history.wrong_bytes or (history.unreadable and is_replaced):
        return True
    if (
        history.run.plan.source
        or history.run.plan.settings.hpc
        or must_write_again(history, standings)
    ):
        return False
    is_resumed = history.write is not None and history.write.record.status == "stopped"
    return bool(history.unreadable) or is_resumed or _is_too_late_to_read(history, standings)


def _typing(action: Action, folder: Path) -> NextStep:
    return NextStep(action, f"hpcckpt {action.name.lower()} {shlex.quote(str(folder))}")


def _with_more_time(history: History, failed: Standing) -> str:
    """Empty if no queue allows a longer job."""
    plan = history.run.plan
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
