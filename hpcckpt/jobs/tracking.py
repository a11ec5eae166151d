"""Works out the state of each of a run's jobs, from its records and one answer of the scheduler.

A job has ended only on evidence: the scheduler says so, or it no longer has the job and something
else agrees. That is the job's own record, a cancel, its log, or a silence too long for a live job.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpcckpt import text
from hpcckpt.jobs.jobs_file import JobsFile
from hpcckpt.plan.plan import SCRIPTS, Script
from hpcckpt.records.launch import Ending, Launch
from hpcckpt.records.metadata import Cause, Status
from hpcckpt.records.run_records import RecordedLaunch, RunRecords, presumed_ending
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import Job
from hpcckpt.schedulers.states import JobId, JobState, ListedJob, Listing, Reason, State

LONGEST_LAG = 120.0  # Of a scheduler's answer. Some sites serve theirs from a cache a minute old.


@dataclass
class _Known:
    """A job that the ledger or a record names."""

    id: JobId
    script: Script
    queued_at: float = 0
    launches_before: int = 0
    has_had_its_id_before: bool = False
    precedes_a_write: bool = False  # A write was queued after it, and has not been cancelled.
    launches: list[RecordedLaunch] = field(default_factory=list)

    @property
    def last(self) -> RecordedLaunch | None:
        return self.launches[-1] if self.launches else None

    @property
    def is_at_work(self) -> bool:
        return self.last is not None and self.last.record.status == "running"

    @property
    def last_sign_of_life(self) -> float:
        return max([self.queued_at, *(each.launch.changed_at for each in self.launches)])


class Tracker:
    """A run's records and its jobs_file, as they are at one moment."""

    def __init__(self, run: RunDir, asked_about: Sequence[JobId] = ()) -> None:
        self.run, self.jobs_file = run, JobsFile.load(run)
        self._asked_about = {job.number for job in asked_about}
        self.records = RunRecords.of(run, endings={})
        self._known = self._known_jobs()

    @property
    def known_ids(self) -> list[JobId]:
        return [job.id for job in self._known if job.id.number]

    def _known_jobs(self) -> list[_Known]:
        """Oldest first. Of each script, the last that was queued; and those that matter still."""
        run, records, queued = self.run, self.records, self.jobs_file.jobs
        jobs = []
        for index, entry in enumerate(queued):
            is_reused = any(earlier.job_id == entry.job_id for earlier in queued[:index])
            later = [each.id_in(run) for each in queued[index + 1 :] if each.script != "read"]
            is_passed = any(job.number and not self.jobs_file.was_cancelled(job) for job in later)
            jobs.append(_Known(entry.id_in(run), entry.script, *entry[2:], is_reused, is_passed))
        latest = list({job.script: job for job in jobs}.values())
        for each in records.launches:
            if each.record.job_id:
                self._job_of_launch(each, jobs).launches.append(each)
        needed = [*records.running, records.write, records.read]
        jobs.sort(key=lambda job: job.last.launch.number if job.last else job.launches_before + 0.5)
        return [job for job in jobs if job in latest or any(e in needed for e in job.launches)]

    def _job_of_launch(self, recorded: RecordedLaunch, jobs: list[_Known]) -> _Known:
        """It adds one that was queued by hand, or whose id never reached the jobs_file."""
        launch, record = recorded
        for job in reversed(jobs):
            is_unseen = not job.id.number and job.script in (record.phase, "job")
            if job.launches_before < launch.number and (
                is_unseen or job.id.number == record.job_id
            ):
                break
        else:
            job = _Known(JobId("", self.run.job_name(record.phase)), record.phase)
            jobs.append(job)
        cluster = next(iter(launch.job_note("job-cluster")), job.id.cluster)
        # A script may run in a job of any name, such as an interactive one.
        names = launch.job_note("job-name")
        name = job.id.name if job.id.name in names or not names else names[0]
        job.id = JobId(record.job_id, name, cluster)
        job.script = self._script_named(name) or job.script
        return job

    def jobs(self, listing: Listing) -> list[Job]:
        """Oldest first."""
        own = [(each, script) for each in listing.jobs if (script := self._script_of(each))]
        jobs, seen = [], set()
        for known in self._known:
            listed = self._find(known, listing)
            if known.id.number:
                state = self._with_its_cause(known, self._state_of(known, listed, listing), listing)
                launches = tuple(each.launch for each in known.launches)
                # A read that never ran for an earlier write is no failure of the present one.
                if launches or state.may_live or not known.precedes_a_write:
                    jobs.append(
                        Job(listed.id if listed else known.id, known.script, state, launches)
                    )
                seen.add(known.id.number if listed else "")
                continue
            is_listed = any(script == known.script and each.state.may_live for each, script in own)
            if not is_listed and (listing.gap or listing.as_of - known.queued_at < LONGEST_LAG):
                doubt = "it may have been queued, and is not listed so far"
                state = listing.gap or JobState(State.UNKNOWN, Reason.NOT_LISTED, doubt)
                jobs.append(Job(known.id, known.script, state))
        for each, script in own:  # Queued by hand.
            if each.id.number not in seen and each.state.may_live:
                is_cancelled = self._is_cancelled(each.id, each.state, listing)
                state = each.state._replace(reason=Reason.CANCELLED) if is_cancelled else each.state
                jobs.append(Job(each.id, script, state))
        if listing.gap and listing.gap.reason is not Reason.CANNOT_ASK:
            jobs += [Job(JobId("", ""), phase, listing.gap) for phase in ("write", "read")]
        return jobs

    def _script_named(self, name: str) -> Script | None:
        return next((script for script in SCRIPTS if name == self.run.job_name(script)), None)

    def _script_of(self, listed: ListedJob) -> Script | None:
        """A job that was given another name is known by its script or its log."""
        if listed.id.name.startswith("hpcckpt-"):  # Else it is an earlier run's, in this folder.
            return self._script_named(listed.id.name)
        files = {self.run.script(each): each for each in SCRIPTS}
        files |= {self.run.scheduler_log(each): each for each in SCRIPTS}
        return files.get(listed.file) if listed.file else None

    def _find(self, known: _Known, listing: Listing) -> ListedJob | None:
        for listed in listing.jobs:
            has_its_script = self._script_of(listed) in (known.script, "job")
            is_ours = listed.id.name == known.id.name or has_its_script
            if is_ours and listed.id.number == known.id.number:
                is_too_early = listing.as_of - known.queued_at < LONGEST_LAG
                may_be_earlier_job = known.has_had_its_id_before and is_too_early
                if listed.state.may_live or not may_be_earlier_job:
                    return listed
        return None

    def _state_of(self, known: _Known, listed: ListedJob | None, listing: Listing) -> JobState:
        state = listed.state if listed else listing.gap or self._state_if_absent(known, listing)
        if state.state is not State.UNKNOWN or not known.last:
            return state
        launch, record = known.last
        if state.reason is Reason.CANNOT_ASK:  # As in a copy on a laptop: the records decide.
            has_ended = record.status != "running" or presumed_ending(launch, record)
        else:
            has_ended = launch.job_ending(record)
        return JobState(State.ENDED) if has_ended else state

    def _state_if_absent(self, known: _Known, listing: Listing) -> JobState:
        """The scheduler has answered, and does not have the job."""
        title, settings = self.run.scheduler.title, self.run.plan.settings
        if known.id.number not in self._asked_about and known.is_at_work:
            return JobState(State.RUNNING)  # It has started while the scheduler was asked.
        forgotten = JobState(State.ENDED, detail=f"{title} no longer knows it")
        if self._log_says_out_of_time(known):
            return forgotten._replace(reason=Reason.OUT_OF_TIME)
        is_cancelled = self.jobs_file.was_cancelled(known.id)
        if self._has_closed_its_record(known) or (is_cancelled and not known.is_at_work):
            return forgotten
        if self.run.path.stat().st_uid != os.getuid():
            hidden = f"{title} does not list it, but may hide another user's jobs"
            return JobState(State.UNKNOWN, Reason.CANNOT_ASK, hidden)

        silence = listing.as_of - known.last_sign_of_life
        if any(each.id.number == known.id.number for each in listing.jobs):
            if silence >= LONGEST_LAG:
                return forgotten._replace(detail="it is gone, and another job has its id")
            return JobState(State.UNKNOWN, Reason.ID_TAKEN, "another job is listed under its id")
        # Ranks that live record a step, or give up, within their timeout.
        step = settings.timeout + settings.per_step_interval if known.is_at_work else 0
        if silence >= LONGEST_LAG + (0 if is_cancelled else step):
            return forgotten
        doubt = f"{title} does not list it, but its answers can be a minute old"
        return JobState(State.UNKNOWN, Reason.NOT_LISTED, doubt)

    def _has_closed_its_record(self, known: _Known) -> bool:
        """For good. A job that was signalled or killed may have been requeued."""
        if known.last is None:
            return False
        record = known.last.record
        is_its_last_phase = known.script != "job" or record.phase == "read"
        has_failed = record.status == "failed" and record.cause not in (Cause.SIGNAL, Cause.KILLED)
        return has_failed or (record.status == "ok" and is_its_last_phase)

    def _log_says_out_of_time(self, known: _Known) -> bool:
        """Only of a job that ran: until then, the log may be that of an earlier job."""
        line = self.run.scheduler.out_of_time_in_log.replace("{id}", re.escape(known.id.number))
        if not (line and known.last):
            return False
        log = self.run.scheduler_log(known.script)
        try:
            is_its_own = log.stat().st_mtime >= known.queued_at
            return is_its_own and bool(re.search(line, log.read_text(errors="replace")))
        except OSError:
            return False

    def _is_cancelled(self, job: JobId, state: JobState, listing: Listing) -> bool:
        """One that is queued or running long after it was cancelled has been requeued."""
        is_long_ago = listing.as_of - self.jobs_file.cancelled_at >= LONGEST_LAG
        is_back = is_long_ago and state.state in (State.QUEUED, State.RUNNING)
        return self.jobs_file.was_cancelled(job) and not is_back

    def _with_its_cause(self, known: _Known, state: JobState, listing: Listing) -> JobState:
        if state.state is not State.UNKNOWN and self._is_cancelled(known.id, state, listing):
            return state._replace(reason=Reason.CANCELLED)
        if self.run.scheduler.is_local and not state.may_live and self._log_says_out_of_time(known):
            return state._replace(reason=Reason.OUT_OF_TIME)
        return state

    def endings(self, jobs: list[Job], listing: Listing) -> dict[Launch, Ending]:
        """What the jobs' states add to the records. A job that is killed leaves its record open."""
        job_of = {launch: job for job in jobs for launch in job.launches}
        endings = {}
        for recorded in self.records.launches:
            launch, record = recorded
            job = job_of.get(launch)
            if job is None or job.state.reason is Reason.CANNOT_ASK:
                ending = presumed_ending(launch, record)
            else:
                ending = self._ending_of(recorded, job, listing)
            if ending:
                endings[launch] = ending
        return endings

    def _ending_of(self, recorded: RecordedLaunch, job: Job, listing: Listing) -> Ending | None:
        (launch, record), state = recorded, job.state
        noted, is_last = launch.job_ending(record), launch == job.launches[-1]
        if record.status == "running" and launch.success_mark.exists():
            return presumed_ending(launch, record)  # This node still sees an older record.
        if record.status == "running" and state.may_live:
            later = [each for each in self.records.launches if each.launch.number > launch.number]
            has_begun_again = any(each.began and each.launch in job.launches for each in later)
            is_silent = listing.as_of - launch.changed_at >= LONGEST_LAG
            if not (has_begun_again or (state.state is State.QUEUED and is_silent)):
                return None
            ending = Ending("failed", "its job was killed, and requeued", cause=Cause.KILLED)
        elif record.status != "ok" and is_last and state.reason is Reason.OUT_OF_TIME:
            ending = self._out_of_time(recorded, state)
        elif record.status == "running":
            detail = f" ({state.detail})" if state.detail else ""
            error = f"its job was killed, or had no room to record its end{detail}"
            ending = Ending("failed", error, cause=Cause.KILLED)
        else:
            return noted
        if noted and (noted.cause is Cause.OUT_OF_TIME or ending.cause is not Cause.OUT_OF_TIME):
            return noted  # The scheduler knew more when it was first asked.
        launch.note_job_ending(record, ending)
        return ending

    def _out_of_time(self, recorded: RecordedLaunch, state: JobState) -> Ending:
        """The ranks see only a signal, the same as after a cancel."""
        record, limit = recorded.record, state.time_limit or self.run.plan.settings.walltime
        error = f"walltime exceeded ({text.clock(limit)}). Start a new run with a longer --walltime"
        if record.cause is Cause.ERROR:
            error += f". Before that: {record.error}"
        status: Status = "stopped" if record.status == "stopped" else "failed"
        return Ending(status, error, record.unreadable, Cause.OUT_OF_TIME)
