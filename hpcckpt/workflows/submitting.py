"""Queues what is missing of a run or a study, and may wait for it.

The two differ in earnest. A run that is refused is an error, and a fresh one is taken back. A study
goes on past a refusal, keeps its runs in order, and gives a failed run one more try.
"""

from typing import NamedTuple

from hpcckpt.errors import InputError, Unfinished
from hpcckpt.jobs import Say, waiting
from hpcckpt.jobs.poll import Snapshot
from hpcckpt.jobs.render import discard
from hpcckpt.jobs.study_queue import StudyQueue
from hpcckpt.jobs.submit import Submission
from hpcckpt.records.study import Study
from hpcckpt.schedulers.base import SubmitError
from hpcckpt.workflows.folders import Folder

_WAITING = "Waiting. Ctrl-C leaves the jobs queued; {} goes on."


class Submitted(NamedTuple):
    has_ended: bool = False  # No job is left, so it is time to collect.
    was_complete: bool = False  # Both phases had run already.
    unfinished: Unfinished | None = None  # Why not all could be queued yet.
    has_refusals: bool = False


def submit(folder: Folder, wait: bool, is_fresh: bool, say: Say, tell: Say) -> Submitted:
    """`tell` gets the jobs' ids, and `say` the rest of the progress."""
    if folder.study:
        return _submit_study(folder, folder.study, wait, say, tell)
    return _submit_run(folder, wait, is_fresh, say, tell)


def _submit_run(folder: Folder, wait: bool, is_fresh: bool, say: Say, tell: Say) -> Submitted:
    [run], unfinished = folder.runs, None
    seen = Snapshot.of_new(run) if is_fresh else None
    if wait and not (is_fresh or folder.is_local):
        seen = waiting.until_states_are_known(run, say)
    try:
        if not Submission(run, tell).queue_missing(seen):
            return Submitted(has_ended=wait or folder.is_local, was_complete=True)
    except SubmitError as refusal:
        if refusal.may_have_queued:
            raise Unfinished(
                f"it is not known whether the job was queued: {refusal}. The scheduler lists none "
                f"yet. Look again with {folder.command('status')}; if it has none, submit that "
                "folder."
            ) from None
        if is_fresh:
            discard(run)
        raise InputError(f"the scheduler refused the job: {refusal}") from None
    except Unfinished as error:
        unfinished = error
    if wait and not folder.is_local:
        say(_WAITING.format(folder.command("submit --wait")))
        waiting.wait(run, say, read_is_queued=unfinished is None)
        return Submitted(has_ended=True)
    return Submitted(has_ended=folder.is_local and not unfinished, unfinished=unfinished)


def _submit_study(folder: Folder, study: Study, wait: bool, say: Say, tell: Say) -> Submitted:
    for problem in study.lost:
        say(f"Warning: {problem}")
    queue = StudyQueue(study, tell)
    if wait and not folder.is_local:
        say(_WAITING.format(folder.command("submit --wait")))
        queue.wait()
    else:
        try:
            queue.advance()
        except Unfinished as error:
            return Submitted(
                unfinished=Unfinished(
                    f"{error}\nWhen the queue has room, type this "
                    "(with --wait, it can be typed now):\n"
                    f"  {folder.command('submit')}"
                )
            )
    if study.runs and len(queue.refusals) == len(study.runs):
        raise InputError(f"nothing was submitted: {queue.refusals[0]}")
    return Submitted(has_ended=wait or folder.is_local, has_refusals=bool(queue.refusals))
