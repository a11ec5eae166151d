"""Queues a study's runs so that each starts only when the others have ended."""

import shlex
import time
from pathlib import Path

from hpcckpt.errors import Failure, InputError
from hpcckpt.jobs import waiting
from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.jobs.submit import Say, StillEnding, Submission, Unfinished, cancel_job
from hpcckpt.plan.study import Member
from hpcckpt.records.next_step import Action, next_step
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import Job
from hpcckpt.records.study import Study, is_study
from hpcckpt.schedulers.base import Refused
from hpcckpt.schedulers.pbs_states import ORPHANED
from hpcckpt.schedulers.states import Reason, State
from hpcckpt.storage.locks import exclusively


class StudyQueue:
    """Queues what a study lacks. A run that has failed gets one more try, after the others."""

    def __init__(self, study: Study, say: Say) -> None:
        self._study, self._say = study, say
        self._seen: dict[Path, Snapshot] = {}
        self._live_jobs: dict[Path, list[str]] = {}
        self._tried: set[Path] = set()
        self._has_queued = False  # Since the last look.
        self.refusals: dict[Path, str] = {}

    def advance(self) -> None:
        """Raises Unfinished where a run must wait for the queue, and so those after it too."""
        with exclusively(self._study.path / ".submit.lock") as free:
            if not free:
                raise Unfinished(f"another hpcckpt is submitting {self._study.path} right now.")
            self._look()
            self._cancel_dead_ends()
            lacking = [(member, run) for member, run in self._study.runs if self._lacks_jobs(run)]
            for member, run in sorted(lacking, key=lambda each: self._has_failed(each[1])):
                self._submit(member, run)
            self._check_none_has_vanished()

    def wait(self) -> None:
        """Returns when nothing more will happen."""
        pause, idle_polls, watch = 1.0, 0, waiting.Watch(self._study.path, self._say)
        while True:
            try:
                self.advance()
                obstacle = None
            except Unfinished as error:
                obstacle = error
            if self._has_queued:
                self._look()
            live = [(m, run) for m, run in self._study.runs if self._is_live(run)]
            idle_polls = 0 if live else idle_polls + 1
            if live:
                # A run that is tried again goes last, and the one at work is the one to show.
                member, run = min(live, key=lambda each: self._waits_for_another(each[1]))
                others = [self._seen[other.path] for _, other in live if other is not run]
                watch.has_changed(self._seen[run.path], member.name, others)
                waiting.sleep_until_records_change(run, pause)
            elif not obstacle:
                return
            elif idle_polls > waiting.MOST_FAILED_POLLS:
                raise obstacle
            else:
                time.sleep(pause)
            pause = min(pause * 1.5, 10 if obstacle else waiting.SLOWEST_POLL)

    def _look(self) -> None:
        """A read job goes on after its phase is complete, to remove the checkpoints."""
        self._has_queued = False
        runs = [run for _, run in self._study.runs if not self._is_over(run)]
        for run, seen in zip(runs, poll_all(runs, even_if_complete=True), strict=True):
            self._seen[run.path] = seen
            self._live_jobs[run.path] = [job.id.number for job in seen.live_jobs if job.id.number]

    def _cancel_dead_ends(self) -> None:
        """Nothing that is queued behind them would start. The runs that it hits keep their try."""
        for _ in range(2):  # Cancelling a held job makes orphans of those behind it.
            runs = self._study.runs
            found = [(m, run, job) for m, run in runs for job in _dead_ends(self._seen[run.path])]
            if not found:
                return
            self._tried -= {run.path for _, run in runs if not self._has_failed(run)}
            for member, run, job in reversed(found):
                cancel_job(run, job)
                self._say(f"{member.name}: Cancelled job {job.id.number}, which would never start.")
            self._look()

    def _check_none_has_vanished(self) -> None:
        """Without records, a job that PBS has removed along with another is only not listed."""
        for member, run in self._study.runs:
            for each in self._seen[run.path].status if run.scheduler.failure_spreads else ():
                is_unlisted = each.in_doubt and each.reason is Reason.NOT_LISTED
                if is_unlisted and not each.has_started and run.path not in self._tried:
                    raise Unfinished(
                        f"{member.name} may have lost job {each.job_id}: {each.detail}."
                    )

    def _is_over(self, run: RunDir) -> bool:
        seen = self._seen.get(run.path)
        return seen is not None and seen.status.read.done and not self._is_live(run)

    def _is_live(self, run: RunDir) -> bool:
        seen = self._seen.get(run.path)
        if seen is None:
            return False
        return bool(self._live_jobs[run.path]) or any(each.live for each in seen.status)

    def _waits_for_another(self, run: RunDir) -> bool:
        live = [each for each in self._seen[run.path].status if each.live]
        return bool(live) and live[0].reason is Reason.DEPENDENCY

    def _has_failed(self, run: RunDir) -> bool:
        return any(each.failed for each in self._seen[run.path].status)

    def _lacks_jobs(self, run: RunDir) -> bool:
        seen = self._seen[run.path]
        write, read = seen.status
        if read.done or run.path in self.refusals:
            return False
        if self._has_failed(run):
            is_worth_it = next_step(seen.records, seen.status).action is not Action.NEW_RUN
            return is_worth_it and run.path not in self._tried
        if write.in_doubt or read.in_doubt:
            return not (read.job_id and write.job_id)
        self._tried.add(run.path)  # Should it fail from here on, that was its try.
        return not (read.live and (write.live or write.done))

    def _submit(self, member: Member, run: RunDir) -> None:
        jobs = [job for seen in self._seen.values() for job in seen.live_jobs]
        for job in jobs:
            # One that is only not listed yet has an id, so others can be queued behind it.
            is_known = job.id.number and job.state.reason is Reason.NOT_LISTED
            if job.state.state is State.UNKNOWN and not is_known:
                raise Unfinished(
                    f"it is unknown whether the study's jobs live: {job.state.detail}."
                )
        behind = [job for path, ids in self._live_jobs.items() if path != run.path for job in ids]
        queue, is_local = run.plan.queue, run.plan.site.is_local
        if behind and (is_local or (queue and not queue.takes_two)):
            reason = (
                f"queue {queue.target} takes one job at a time" if queue else "a run is at work"
            )
            raise Unfinished(f"{member.name} is not queued yet: {reason}.")
        if is_local:
            self._say(f"== {member.name}")
        submission = Submission(run, lambda line: self._say(f"{member.name}: {line}"), behind)
        try:
            submission.queue_missing(self._seen[run.path])
            self._tried.add(run.path)
        except Refused as refusal:
            if behind or refusal.may_have_queued:  # Perhaps only for the jobs that are queued.
                raise Unfinished(f"{member.name} is not queued yet: {refusal}.") from None
            self._give_up(member, run, f"the scheduler refused it: {refusal}")
        except (Unfinished, StillEnding) as error:
            raise Unfinished(f"{member.name}: {str(error).splitlines()[0]}") from None
        except Failure as error:
            self._give_up(member, run, str(error))
        finally:
            if submission.queued:
                self._has_queued = True
                self._tried.add(run.path)
                live = [job for job in self._live_jobs[run.path] if job not in submission.cancelled]
                self._live_jobs[run.path] = live + submission.queued

    def _give_up(self, member: Member, run: RunDir, reason: str) -> None:
        self.refusals[run.path] = f"{member.name}: {reason}"
        self._say(self.refusals[run.path])


def _dead_ends(seen: Snapshot) -> list[Job]:
    run, (write, read) = seen.records.run, seen.status
    stale = read.job if run.scheduler.failure_spreads and write.failed and read.is_stuck else None
    own = [job for job in seen.live_jobs if job.id.name in run.job_names]
    return [job for job in own if job.state == ORPHANED or job == stale]


def check_may_go_alone(run: RunDir) -> None:
    """A run of a study that is submitted by itself would not wait for the others."""
    if not is_study(run.path.parent):
        return
    study = Study.open(run.path.parent)
    others = [(member, other) for member, other in study.runs if other.path != run.path]
    own, *snapshots = poll_all([run, *(other for _, other in others)])
    write, read = own.status
    if read.done or (read.live and not write.failed):
        return
    for (member, _), seen in zip(others, snapshots, strict=True):
        if any(each.live for each in seen.status):
            raise InputError(
                f"nothing was submitted: this run would overlap {member.name} of its study. To "
                f"queue it after the others: hpcckpt submit {shlex.quote(str(study.path))}"
            )


def how_to_go_on(study: Study) -> str:
    return (
        "When the queue has room, type this (with --wait, it can be typed now):\n"
        f"  hpcckpt submit {shlex.quote(str(study.path))}"
    )
