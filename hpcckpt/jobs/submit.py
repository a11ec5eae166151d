"""Queues the jobs that a run still lacks."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from hpcckpt.errors import Failure, InputError, Unfinished
from hpcckpt.jobs import Say
from hpcckpt.jobs.avoid_writers import avoidable_writers
from hpcckpt.jobs.cancel import cancel_job
from hpcckpt.jobs.jobs_file import JobsFile, SubmittedJob
from hpcckpt.jobs.poll import Snapshot, poll
from hpcckpt.plan.plan import Script
from hpcckpt.records.checkpoint_folder import folder_to_read
from hpcckpt.records.next_step import must_write_again
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import SUBMIT_LOCK, RunDir, command_for
from hpcckpt.records.status import PhaseState, PhaseStatus, RunStatus
from hpcckpt.schedulers.base import Dependencies, SubmitError
from hpcckpt.schedulers.states import JobId, Reason
from hpcckpt.storage.locks import exclusively

_PAUSES_WHILE_ENDING = (1, 2, 3, 4, 5, 10, 15)  # Slurm gives a job 30 s to end, and PBS 10 s.


class StillEnding(Failure):
    """An earlier job has not ended in time. Unlike Unfinished, this also ends a --wait."""

    exit_code = 3


@contextmanager
def submit_lock(folder: Path) -> Iterator[None]:
    """Keeps two commands from queueing the same run or study at once."""
    with exclusively(folder / SUBMIT_LOCK) as is_free:
        if not is_free:
            raise Unfinished(f"another hpcckpt is submitting {folder} right now.")
        yield


class Submission:
    """One attempt to queue what a run lacks."""

    def __init__(self, run: RunDir, say: Say, behind: Sequence[str] | None = None) -> None:
        """In a study, `behind` has the ids of the other runs' jobs, which must end first."""
        self._run, self._say, self._behind = run, say, behind
        self.queued: list[str] = []  # The ids of the jobs that it has queued.
        self.cancelled: list[str] = []

    def queue_missing(self, snapshot: Snapshot | None = None, read_only: bool = False) -> bool:
        """Returns False if both phases have run already. A `snapshot` saves one poll.

        Raises SubmitError if nothing could be queued, and Unfinished if only the write could.
        """
        run = self._run
        if run.is_elsewhere:
            raise InputError(
                f"this run was rendered in {run.plan.settings.run_dir}, and its scripts point "
                "there. Submit that folder, or render a new run."
            )
        with submit_lock(run.path):
            if snapshot is None or snapshot.jobs_file != JobsFile.load(run):
                snapshot = poll(run)
            if not read_only:
                snapshot = self._await_ending_jobs(snapshot)
            write, read = snapshot.status
            if read.done:
                return False
            _check_states_are_known(snapshot.status)
            if not read_only and not read.live:
                self._warn_of_ignored_variables()
            if not read_only and must_write_again(snapshot.records, snapshot.status):
                self._say("Without --hpc a read must follow its write at once, so both run again.")
                self._queue_both(read)
            elif write.done or write.live:
                self._queue_read(write, read, check=not read_only)
            elif not read_only:
                self._queue_both(read)
            return True

    def _await_ending_jobs(self, snapshot: Snapshot) -> Snapshot:
        """Waits for jobs that are ending, since a read that is queued behind one never runs."""
        pauses = list(_PAUSES_WHILE_ENDING)
        while ending := next((each for each in snapshot.status if each.is_ending), None):
            what = f"{ending.phase} job {ending.job_id} is {ending.detail}"
            if not pauses:
                raise StillEnding(f"nothing was submitted: {what}. Try again when it has ended.")
            if len(pauses) == len(_PAUSES_WHILE_ENDING):
                self._say(f"The {what}. Waiting for it, up to {sum(pauses)} s.")
            time.sleep(pauses.pop(0))
            snapshot = poll(self._run)
        return snapshot

    def _warn_of_ignored_variables(self) -> None:
        run = self._run
        if ignored := run.scheduler.ignored_variables(run.script(run.plan.script_of("write"))):
            self._say(
                f"Warning: ignoring {', '.join(ignored)}: the scripts decide that. To ask for it, "
                "use an option of hpcckpt, or extra_directives or launcher_args in a profile."
            )

    def _queue_both(self, old_read: PhaseStatus) -> None:
        """`old_read` may still have a job, which was meant for an earlier write."""
        run, is_running = self._run, old_read.state is PhaseState.RUNNING
        is_waiting = old_read.state in (PhaseState.QUEUED, PhaseState.HELD)
        if is_waiting and self._behind and run.scheduler.deletion_cascades:
            # Cancelling it would cost the later runs their jobs. It will start, and end at once.
            self._behind = [*self._behind, old_read.job_id]
        elif old_read.live and old_read.job:
            if is_running or old_read.job.id.name not in run.job_names:
                raise Unfinished(
                    f"nothing was submitted: read job {old_read.job_id} has no write to read. "
                    "Submit again when it has ended."
                )
            cancel_job(run, old_read.job)
            self.cancelled.append(old_read.job_id)
            self._say(f"Cancelled read job {old_read.job_id}, which has no write to read.")
        job_id = self._queue(run.plan.script_of("write"))
        if run.plan.settings.one_job:
            return
        if not run.scheduler.is_local:
            self._queue_read_after(job_id, write_is_running=False)
        elif (ended := poll(run).status).write.done and not ended.read.has_started:
            self._queue("read")

    def _queue_read(self, write: PhaseStatus, read: PhaseStatus, check: bool) -> None:
        if read.live:
            states = f"the write is {write.state}, and the read is {read.state}"
            self._say(f"Nothing is missing: {states}.")
        elif write.done:
            if check:
                _check_checkpoints(self._run)
            self._queue("read")
        elif self._run.scheduler.is_local or not write.job_id:
            raise Unfinished("the write is still running. Submit this run again when it has ended.")
        else:
            self._queue_read_after(write.job_id, write.state is PhaseState.RUNNING)

    def _queue_read_after(self, write_id: str, write_is_running: bool) -> None:
        queue, when = self._run.plan.queue, "ended"
        if queue and queue.max_jobs == 1:
            reason = f"queue {queue.target} takes one job at a time"
        elif queue and queue.max_queued == 1 and not write_is_running:
            reason, when = f"queue {queue.target} takes one waiting job at a time", "started"
        else:
            try:
                self._queue("read", after=write_id)
                return
            except SubmitError as error:
                how = "did not say that it took" if error.may_have_queued else "refused"
                reason = f"the scheduler {how} it ({error})"
        raise Unfinished(
            f"write job {write_id} is submitted, but not the read job: {reason}.\n"
            f"Once the write job has {when}, type this (with --wait, it can be typed now):\n"
            f"  {command_for('submit', self._run.path)}"
        )

    def _queue(self, script: Script, after: str | None = None) -> str:
        """Submits one job, and returns its id. It starts once the job `after` has succeeded."""
        run, behind = self._run, self._behind
        dependencies = Dependencies(after, tuple(behind or ()))
        if after and behind is not None and run.scheduler.deletion_cascades:
            # With afterok, a failed write would take the read and all later runs with it.
            dependencies = Dependencies(None, (after, *behind))
        # A read that is queued behind its write is moved later, by the write job.
        avoids_writers = script == "read" and run.plan.settings.avoid_writers and not after
        avoid = avoidable_writers(run) if avoids_writers else ()
        arguments = run.script(script), run.job_name(script), dependencies, avoid
        if run.scheduler.is_local:
            return run.scheduler.submit(*arguments).number

        jobs_file, entry = JobsFile.load(run), SubmittedJob.now(run, script)
        replace(jobs_file, jobs=[*jobs_file.jobs, entry]).save(run)
        try:
            job = run.scheduler.submit(*arguments)
        except SubmitError as error:
            if not error.may_have_queued:
                jobs_file.save(run)  # Without the entry.
                raise
            if not (found := _find_by_name(run, script)):
                raise
            job = found
        jobs_file.jobs.append(entry.with_id(job))
        # The id may be that of a job which was cancelled earlier.
        jobs_file.cancelled = [each for each in jobs_file.cancelled if each != job.number]
        jobs_file.save(run)
        what = "one job for both phases:" if script == "job" else f"the {script} job:"
        self._say(f"Queued {what} {job.number}" + (f", after {after}" if after else ""))
        self.queued.append(job.number)
        return job.number


def _check_states_are_known(status: RunStatus) -> None:
    write, read = status
    if write.is_ending:
        raise Unfinished(f"write job {write.job_id} is {write.detail}.")
    # Once the write has failed, a read that is only not listed yet can be cancelled and replaced.
    is_replaceable = write.failed and read.job_id and read.reason is Reason.NOT_LISTED
    for each in [write] if is_replaceable else [write, read]:
        if each.is_unknown:
            raise Unfinished(
                f"nothing was submitted, since it is unknown whether this run has a {each.phase} "
                f"job: {each.detail}. Try again later."
            )


def _find_by_name(run: RunDir, script: Script) -> JobId | None:
    """The job that a submission has queued although its reply was lost."""
    for job in reversed(poll(run, even_if_complete=True).live_jobs):
        is_alive = not job.status.is_unknown and job.status.reason is not Reason.CANCELLED
        if is_alive and job.id.name == run.job_name(script):
            return job.id
    return None


def _check_checkpoints(run: RunDir) -> None:
    """Refuses a read whose checkpoints are gone, before it waits in the queue."""
    series = RunRecords.of(run).series
    if run.plan.site.mount or not series:
        return
    folder = folder_to_read(run.plan)
    if problem := folder.read_problem(series.name, run.plan.kept_of(series.last)):
        lines = "".join(f"\n  {line}" for line in run.lines_to_queue())
        cure = (
            " If only compute nodes see that folder, submit read.sh by hand. Otherwise start a "
            f"new run, or write this one again:{lines}"
        )
        raise InputError(
            f"nothing was submitted, since {problem}.{'' if run.plan.source else cure}"
        )
