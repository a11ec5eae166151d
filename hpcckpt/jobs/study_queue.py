"""Queues a study's runs so that each starts only when the others have ended."""

import time
from dataclasses import dataclass, field

from hpcckpt.errors import Failure, InputError, Unfinished
from hpcckpt.jobs import Say, waiting
from hpcckpt.jobs.cancel import cancel_job
from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.jobs.submit import StillEnding, Submission, submit_lock
from hpcckpt.records.next_step import Action, next_step
from hpcckpt.records.rundir import RunDir, command_for
from hpcckpt.records.status import Job
from hpcckpt.records.study import Study, is_study
from hpcckpt.schedulers.base import SubmitError
from hpcckpt.schedulers.states import Reason


@dataclass
class _Run:
    """One run of the study, and what the queue knows about it."""

    name: str
    dir: RunDir
    snapshot: Snapshot
    live_ids: list[str] = field(default_factory=list)  # Also those queued since the snapshot.
    has_had_its_try: bool = False
    refusal: str = ""  # Why it cannot be queued at all.

    @property
    def is_live(self) -> bool:
        return bool(self.live_ids) or self.snapshot.status.live

    @property
    def has_failed(self) -> bool:
        return self.snapshot.status.failed_phase is not None

    @property
    def waits_for_another(self) -> bool:
        live = [each for each in self.snapshot.status if each.live]
        return bool(live) and live[0].reason is Reason.DEPENDENCY

    @property
    def dead_jobs(self) -> list[Job]:
        """Its queued jobs that will never start, and so block all that wait for them."""
        run, (write, read) = self.dir, self.snapshot.status
        is_read_dead = run.scheduler.deletion_cascades and write.failed and read.is_stuck
        return [
            job
            for job in self.snapshot.live_jobs
            if job.id.name in run.job_names
            and (job.status.reason is Reason.ORPHANED or (is_read_dead and job == read.job))
        ]


class StudyQueue:
    """Queues what a study lacks. A run that had failed before gets one more try, after the rest."""

    def __init__(self, study: Study, say: Say) -> None:
        self._path, self._say = study.path, say
        self._runs = [_Run(member.name, run, Snapshot.of_new(run)) for member, run in study.runs]
        self._has_queued = False  # Since the last poll.

    @property
    def refusals(self) -> list[str]:
        return [run.refusal for run in self._runs if run.refusal]

    def advance(self) -> None:
        """Queues all that it can. Raises Unfinished if the remaining runs must be queued later."""
        with submit_lock(self._path):
            self._poll()
            self._cancel_dead_jobs()
            lacking = [run for run in self._runs if self._lacks_jobs(run)]
            for run in sorted(lacking, key=lambda run: run.has_failed):
                self._submit(run)
            self._check_none_has_vanished()

    def wait(self) -> None:
        """Keeps queueing, and returns when no job is left."""
        pause, idle_polls, watch = 1.0, 0, waiting.Watch(self._path, self._say)
        while True:
            try:
                self.advance()
                obstacle = None
            except Unfinished as error:
                obstacle = error
            if self._has_queued:
                self._poll()
            # Show the run that is at work. It need not be the first: a second try goes last.
            live = sorted((r for r in self._runs if r.is_live), key=lambda r: r.waits_for_another)
            idle_polls = 0 if live else idle_polls + 1
            if live:
                watch.show([run.snapshot for run in live], live[0].name)
                waiting.sleep_until_records_change(live[0].dir, pause)
            elif not obstacle:
                return
            elif idle_polls > waiting.MOST_FAILED_POLLS:
                raise obstacle
            else:
                time.sleep(pause)
            pause = min(pause * 1.5, 10 if obstacle else waiting.SLOWEST_POLL)

    def _poll(self) -> None:
        self._has_queued = False
        runs = [run for run in self._runs if run.is_live or not run.snapshot.status.read.done]
        # A read job lives on after its phase is complete, to remove the checkpoints.
        snapshots = poll_all([run.dir for run in runs], even_if_complete=True)
        for run, snapshot in zip(runs, snapshots, strict=True):
            run.snapshot = snapshot
            run.live_ids = [job.id.number for job in snapshot.live_jobs if job.id.number]

    def _cancel_dead_jobs(self) -> None:
        for _ in range(2):  # Cancelling a held job makes orphans of those behind it.
            dead = [(run, job) for run in self._runs for job in run.dead_jobs]
            if not dead:
                return
            for run in self._runs:  # A run that loses its jobs in this way keeps its try.
                run.has_had_its_try &= run.has_failed
            for run, job in reversed(dead):
                cancel_job(run.dir, job)
                self._say(f"{run.name}: Cancelled job {job.id.number}, which would never start.")
            self._poll()

    def _check_none_has_vanished(self) -> None:
        """A PBS that keeps no history simply stops listing a job that it deleted with another."""
        for run in self._runs:
            if run.has_had_its_try or not run.dir.scheduler.deletion_cascades:
                continue
            for each in run.snapshot.status:
                if each.is_unknown and each.reason is Reason.NOT_LISTED and not each.has_started:
                    raise Unfinished(f"{run.name} may have lost job {each.job_id}: {each.detail}.")

    def _lacks_jobs(self, run: _Run) -> bool:
        records, status = run.snapshot.records, run.snapshot.status
        write, read = status
        if read.done or run.refusal:
            return False
        if run.has_failed:
            can_become_valid = next_step(records, status).action is not Action.NEW_RUN
            return can_become_valid and not run.has_had_its_try
        if write.is_unknown or read.is_unknown:
            return not (read.job_id and write.job_id)
        run.has_had_its_try = True  # If it fails from now on, it is not repeated.
        return not (read.live and (write.live or write.done))

    def _submit(self, run: _Run) -> None:
        for job in (job for each in self._runs for job in each.snapshot.live_jobs):
            # A job that is only not listed yet has an id, so others can be queued behind it.
            has_id = job.id.number and job.status.reason is Reason.NOT_LISTED
            if job.status.is_unknown and not has_id:
                raise Unfinished(f"the state of the study's jobs is unknown: {job.status.detail}.")
        behind = [job for other in self._runs if other is not run for job in other.live_ids]
        queue, is_local = run.dir.plan.queue, run.dir.scheduler.is_local
        if behind and (is_local or (queue and not queue.takes_two)):
            reason = (
                f"queue {queue.target} takes one job at a time"
                if queue
                else "another run is still going"
            )
            raise Unfinished(f"{run.name} is not queued yet: {reason}.")
        if is_local:
            self._say(f"== {run.name}")
        submission = Submission(run.dir, lambda line: self._say(f"{run.name}: {line}"), behind)
        try:
            submission.queue_missing(run.snapshot)
            run.has_had_its_try = True
        except SubmitError as error:
            # With jobs already queued, the cause may be a limit that passes when they end.
            if behind or error.may_have_queued:
                raise Unfinished(f"{run.name} is not queued yet: {error}.") from None
            run.refusal = f"{run.name}: the scheduler refused it: {error}"
        except (Unfinished, StillEnding) as error:
            raise Unfinished(f"{run.name}: {str(error).splitlines()[0]}") from None
        except Failure as error:
            run.refusal = f"{run.name}: {error}"
        finally:
            if submission.queued:
                self._has_queued = run.has_had_its_try = True
                kept = [job for job in run.live_ids if job not in submission.cancelled]
                run.live_ids = kept + submission.queued
        if run.refusal:
            self._say(run.refusal)


def check_may_go_alone(run: RunDir) -> None:
    """Refuses to submit one run of a study by itself while another has jobs: they would overlap."""
    if not is_study(run.path.parent):
        return
    others = {m.name: each for m, each in Study.open(run.path.parent).runs if each.path != run.path}
    own, *snapshots = poll_all([run, *others.values()])
    write, read = own.status
    if read.done or (read.live and not write.failed):  # Nothing would be queued.
        return
    for name, snapshot in zip(others, snapshots, strict=True):
        if snapshot.status.live:
            raise InputError(
                f"nothing was submitted: this run would overlap {name} of its study. To queue it "
                f"after the others: {command_for('submit', run.path.parent)}"
            )
