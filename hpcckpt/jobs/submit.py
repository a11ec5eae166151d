"""Queues what a run still lacks."""

import contextlib
import shlex
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from hpcckpt.errors import Failure, InputError
from hpcckpt.jobs.avoid_writers import avoidable_writers
from hpcckpt.jobs.jobs_file import JobsFile, SubmittedJob
from hpcckpt.jobs.poll import Snapshot, poll
from hpcckpt.plan.plan import Script
from hpcckpt.records.checkpoint_folder import folder_to_read
from hpcckpt.records.next_step import must_write_again
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import Job, PhaseState, PhaseStatus, RunStatus
from hpcckpt.schedulers.base import Refused, Waits
from hpcckpt.schedulers.states import JobId, Reason, State
from hpcckpt.storage.locks import exclusively

Say = Callable[[str], None]
_PAUSES_WHILE_ENDING = (1, 2, 3, 4, 5, 10, 15)  # Slurm gives a job 30 s to end, and PBS 10 s.


class Unfinished(Failure):
    exit_code = 3


class StillEnding(Failure):
    """Unlike after Unfinished, there is no job that --wait could wait for."""

    exit_code = 3


def lines_to_type(run: RunDir) -> list[str]:
    return run.scheduler.by_hand(*run.scripts_to_type())


def before_any_job(run: RunDir) -> Snapshot:
    """Of a run that this very command has rendered, about which no scheduler need be asked."""
    return Snapshot(RunRecords(run), RunStatus.of(RunRecords(run)), [], JobsFile())


def cancel_job(run: RunDir, job: Job) -> None:
    run.scheduler.cancel(job.id)
    jobs_file = JobsFile.load(run)
    is_in_ledger = any(each.id_in(run).number == job.id.number for each in jobs_file.jobs)
    if not (is_in_ledger or job.launches):
        jobs_file.jobs.append(SubmittedJob.now(run, job.script).of(job.id))
    jobs_file.cancelled.append(job.id.number)
    jobs_file.cancelled_at = time.time()
    with contextlib.suppress(OSError):  # A full disk must not keep the other jobs alive.
        jobs_file.save(run)


class Submission:
    """One try at queueing what a run lacks."""

    def __init__(self, run: RunDir, say: Say, behind: Sequence[str] | None = None) -> None:
        """In a study, `behind` has the jobs of its other runs, which must end first."""
        self._run, self._say, self._behind = run, say, behind
        self.queued: list[str] = []  # The ids of the jobs that it has queued.
        self.cancelled: list[str] = []

    def queue_missing(self, seen: Snapshot | None = None, read_only: bool = False) -> bool:
        """False if both phases have run already. `seen` saves asking the scheduler again.

        Raises Refused if nothing could be queued, and Unfinished if only the write could.
        """
        run = self._run
        if run.is_elsewhere:
            raise InputError(
                f"this run was rendered in {run.plan.settings.run_dir}, and its scripts point "
                "there. Submit that folder, or render a new run."
            )
        with exclusively(run.path / ".submit.lock") as free:
            if not free:
                raise Unfinished(f"another hpcckpt is submitting {run.path} right now.")
            if seen is None or seen.jobs_file != JobsFile.load(run):
                seen = poll(run)
            seen = seen if read_only else self._after_ending_jobs(seen)
            write, read = seen.status
            if read.done:
                return False
            _check_states_are_known(seen.status)
            if not read_only and not read.live:
                self._tell_of_ignored_variables()
            if not read_only and must_write_again(seen.records, seen.status):
                self._say("Without --hpc a read must follow its write at once, so both run again.")
                self._queue_both(read)
            elif write.done or write.live:
                self._queue_read(write, read, check=not read_only)
            elif not read_only:
                self._queue_both(read)
            return True

    def _after_ending_jobs(self, seen: Snapshot) -> Snapshot:
        """Waits for jobs that are on their way out: a read that is queued behind one never runs."""
        pauses = list(_PAUSES_WHILE_ENDING)
        while ending := next((each for each in seen.status if each.is_ending), None):
            what = f"{ending.phase} job {ending.job_id} is {ending.detail}"
            if not pauses:
                raise StillEnding(f"nothing was submitted: {what}. Try again when it has ended.")
            if len(pauses) == len(_PAUSES_WHILE_ENDING):
                self._say(f"The {what}. Waiting for it, up to {sum(pauses)} s.")
            time.sleep(pauses.pop(0))
            seen = poll(self._run)
        return seen

    def _tell_of_ignored_variables(self) -> None:
        run = self._run
        if ignored := run.scheduler.ignored_variables(run.script(run.plan.script_of("write"))):
            self._say(
                f"Warning: ignoring {', '.join(ignored)}: the scripts decide that. To ask for it, "
                "use an option of hpcckpt, or extra_directives or launcher_args in a profile."
            )

    def _queue_both(self, stale_read: PhaseStatus) -> None:
        run = self._run
        is_waiting = stale_read.state in (PhaseState.QUEUED, PhaseState.HELD)
        if is_waiting and self._behind and run.scheduler.failure_spreads:
            # Cancelling it would cost the later runs their jobs. It will start, and end at once.
            self._behind = [*self._behind, stale_read.job_id]
        elif stale_read.live and stale_read.job:
            if (
                stale_read.job.id.name not in run.job_names
                or stale_read.state is PhaseState.RUNNING
            ):
                raise Unfinished(
                    f"nothing was submitted: read job {stale_read.job_id} has no write to read. "
                    "Submit again when it has ended."
                )
            cancel_job(run, stale_read.job)
            self.cancelled.append(stale_read.job_id)
            self._say(f"Cancelled read job {stale_read.job_id}, which has no write to read.")
        job_id = self._queue(run.plan.script_of("write"), after=None)
        if run.plan.settings.one_job:
            return
        if not run.plan.site.is_local:
            self._queue_read_after(job_id, write_runs=False)
        elif (ended := poll(run).status).write.done and not ended.read.has_started:
            self._queue("read", after=None)

    def _queue_read(self, write: PhaseStatus, read: PhaseStatus, check: bool) -> None:
        if read.live:
            states = f"the write is {write.state}, and the read is {read.state}"
            self._say(f"Nothing is missing: {states}.")
        elif write.done:
            if check:
                _check_checkpoints(self._run)
            self._queue("read", after=None)
        elif self._run.plan.site.is_local or not write.job_id:
            raise Unfinished("the write is still running. Submit this run again when it has ended.")
        else:
            self._queue_read_after(write.job_id, write.state is PhaseState.RUNNING)

    def _queue_read_after(self, write_id: str, write_runs: bool) -> None:
        queue, when = self._run.plan.queue, "ended"
        if queue and queue.max_jobs == 1:
            reason = f"queue {queue.target} takes one job at a time"
        elif queue and queue.max_queued == 1 and not write_runs:
            reason, when = f"queue {queue.target} takes one waiting job at a time", "started"
        else:
            try:
                self._queue("read", after=write_id)
                return
            except Refused as refusal:
                how = "did not say that it took" if refusal.may_have_queued else "refused"
                reason = f"the scheduler {how} it ({refusal})"
        raise Unfinished(
            f"write job {write_id} is submitted, but not the read job: {reason}.\n"
            f"Once the write job has {when}, type this (with --wait, it can be typed now):\n"
            f"  hpcckpt submit {shlex.quote(str(self._run.path))}"
        )

    def _queue(self, script: Script, after: str | None) -> str:
        run, behind = self._run, self._behind
        # A read that is queued behind its write is moved by the write job, which knows its nodes.
        avoids = script == "read" and run.plan.settings.avoid_writers and not after
        waits = Waits(after, tuple(behind or ()))
        if after and behind is not None and run.scheduler.failure_spreads:
            waits = Waits(None, (after, *behind))  # After a failed write, the read ends at once.
        avoid = avoidable_writers(run) if avoids else ()
        if run.plan.site.is_local:
            return run.scheduler.submit(
                run.script(script), run.job_name(script), waits, avoid
            ).number

        jobs_file, entry = JobsFile.load(run), SubmittedJob.now(run, script)
        replace(jobs_file, jobs=[*jobs_file.jobs, entry]).save(run)
        try:
            job = run.scheduler.submit(run.script(script), run.job_name(script), waits, avoid)
        except Refused as refusal:
            if not refusal.may_have_queued:
                jobs_file.save(run)
            if not (found := _find_by_name(run, script) if refusal.may_have_queued else None):
                raise
            job = found
        jobs_file.jobs.append(entry.of(job))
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
    # A read that is not listed yet can be cancelled all the same, once its write has failed.
    is_replaceable = write.failed and read.job_id and read.reason is Reason.NOT_LISTED
    if doubt := write if write.in_doubt else read if read.in_doubt and not is_replaceable else None:
        raise Unfinished(
            f"nothing was submitted, since it is unknown whether this run has a {doubt.phase} job: "
            f"{doubt.detail}. Try again later."
        )


def _find_by_name(run: RunDir, script: Script) -> JobId | None:
    found = [
        job.id
        for job in poll(run, even_if_complete=True).live_jobs
        if job.id.name == run.job_name(script)
        and job.state.state is not State.UNKNOWN
        and job.state.reason is not Reason.CANCELLED
    ]
    return found[-1] if found else None


def _check_checkpoints(run: RunDir) -> None:
    series = RunRecords.of(run).series
    if run.plan.site.mount or not series:
        return
    folder = folder_to_read(run.plan) if run.plan.source else run.checkpoints
    if problem := folder.read_problem(series.name, run.plan.kept_of(series.last)):
        if run.plan.source:
            raise InputError(f"nothing was submitted, since {problem}.")
        lines = "".join(f"\n  {line}" for line in lines_to_type(run))
        raise InputError(
            f"nothing was submitted, since {problem}. If only compute nodes see that folder, "
            f"submit read.sh by hand. Otherwise start a new run, or write this one again:{lines}"
        )
