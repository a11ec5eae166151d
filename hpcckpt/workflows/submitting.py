"""Queues what a run or a study lacks. With --wait, or on this machine, it then collects.

A run and a study are treated differently on purpose. A run that the scheduler refuses is an error,
and a new one is removed again. A study goes on past a refusal, keeps its runs in order, and gives
a run that has failed one more try.
"""

from hpcckpt.errors import InputError, Unfinished
from hpcckpt.jobs import Say, waiting
from hpcckpt.jobs.poll import Snapshot
from hpcckpt.jobs.render import discard
from hpcckpt.jobs.study_queue import StudyQueue
from hpcckpt.jobs.submit import Submission
from hpcckpt.records.study import Study
from hpcckpt.schedulers.base import SubmitError
from hpcckpt.workflows.folders import Folder
from hpcckpt.workflows.printing import echo, say
from hpcckpt.workflows.status import status


def submit(folder: Folder, as_json: bool, wait: bool, is_new: bool = True) -> int:
    """Returns the exit code. `is_new` says that this very command has rendered the folder."""
    collects = wait or folder.is_local
    polls = wait and not folder.is_local  # A local job has ended by the time it is submitted.
    tell = say if as_json or collects else echo  # If a result follows, stdout is left to that.
    was_complete = has_refusals = False
    try:
        if folder.study:
            has_refusals = _submit_study(folder, folder.study, polls, tell)
        else:
            was_complete = _submit_run(folder, polls, is_new, tell)
    except Unfinished:
        if as_json:
            status(folder, as_json)
        raise
    if collects:
        from hpcckpt.workflows.collecting import collect  # It is slow to import.

        say("Both phases have run, so nothing was submitted." if was_complete else "")
        return collect(folder, as_json, has_no_jobs=not was_complete)
    if was_complete:
        code = status(folder, as_json)
        tell("Nothing was submitted: both phases have run." if code else "Nothing is missing.")
        return code
    if as_json:
        status(folder, as_json)
    tell(f"Follow it:  {folder.command('status')}\nThen:       {folder.command('collect')}")
    return 1 if has_refusals else 0


def _submit_run(folder: Folder, wait: bool, is_new: bool, tell: Say) -> bool:
    """Returns whether the run was complete already."""
    [run], read_is_queued = folder.runs, True
    snapshot = Snapshot.of_new(run) if is_new else None
    if wait and not is_new:
        snapshot = waiting.until_states_are_known(run, say)
    try:
        if not Submission(run, tell).queue_missing(snapshot):
            return True
    except SubmitError as error:
        if error.may_have_queued:
            raise Unfinished(
                f"it is not known whether the job was queued: {error}. The scheduler lists none "
                f"yet. Look again with {folder.command('status')}; if it has none, submit that "
                "folder."
            ) from None
        if is_new:
            discard(run)
        raise InputError(f"the scheduler refused the job: {error}") from None
    except Unfinished:
        if not wait:
            raise
        read_is_queued = False
    if wait:
        _say_waiting(folder)
        waiting.wait(run, say, read_is_queued)
    return False


def _submit_study(folder: Folder, study: Study, wait: bool, tell: Say) -> bool:
    """Returns whether any of its runs was refused."""
    for problem in study.lost:
        say(f"Warning: {problem}")
    queue = StudyQueue(study, tell)
    if wait:
        _say_waiting(folder)
        queue.wait()
    else:
        try:
            queue.advance()
        except Unfinished as error:
            raise Unfinished(
                f"{error}\nWhen the queue has room, type this (with --wait, it can be typed now):\n"
                f"  {folder.command('submit')}"
            ) from None
    if study.runs and len(queue.refusals) == len(study.runs):
        raise InputError(f"nothing was submitted: {queue.refusals[0]}")
    return bool(queue.refusals)


def _say_waiting(folder: Folder) -> None:
    say(f"Waiting. Ctrl-C leaves the jobs queued; {folder.command('submit --wait')} goes on.")
