"""Works out the status of each of a run's jobs, from its records and one reply of the scheduler.

A job counts as ended only on evidence. Either the scheduler says so, or it no longer lists the job
and something else agrees: the job's own record, its log, a cancel, or too long a silence.
"""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from hpcckpt.jobs.jobs_file import JobsFile
from hpcckpt.plan.plan import PHASES, SCRIPTS, Script
from hpcckpt.records.metadata import Cause
from hpcckpt.records.run_records import RecordedLaunch, RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import Job
from hpcckpt.schedulers.states import JobId, JobState, JobStatus, ListedJob, Listing, Reason

# How old a scheduler's reply can be, in seconds. Some sites serve it from a cache a minute old.
LONGEST_LAG = 120.0


@dataclass
class _KnownJob:
    """A job that jobs.json or a launch's record names."""

    id: JobId
    script: Script
    queued_at: float = 0
    launches_before: int = 0
    is_id_reused: bool = False  # An earlier job of the run had the same id.
    is_superseded: bool = False  # A write was queued after it, and has not been cancelled.
    launches: list[RecordedLaunch] = field(default_factory=list)

    @property
    def last(self) -> RecordedLaunch | None:
        return self.launches[-1] if self.launches else None

    @property
    def has_running_launch(self) -> bool:
        return self.last is not None and self.last.record.status == "running"

    @property
    def last_sign_of_life(self) -> float:
        return max([self.queued_at, *(each.launch.changed_at for each in self.launches)])

    @property
    def has_recorded_its_end(self) -> bool:
        """A launch that was signalled or killed does not count, since its job may be requeued."""
        if self.last is None:
            return False
        record = self.last.record
        is_its_last_phase = self.script != "job" or record.phase == "read"
        has_failed = record.status == "failed" and record.cause not in (Cause.SIGNAL, Cause.KILLED)
        return has_failed or (record.status == "ok" and is_its_last_phase)


class Tracker:
    """What a run's own files say about its jobs, ready to be compared with a listing."""

    def __init__(self, run: RunDir, asked_about: Sequence[JobId] = ()) -> None:
        """`asked_about` are the jobs that were known when the scheduler was asked."""
        self.run, self.jobs_file = run, JobsFile.load(run)
        self._asked_about = {job.number for job in asked_about}
        self.records = RunRecords.of(run, endings={})
        self._known = self._known_jobs()

    @property
    def known_ids(self) -> list[JobId]:
        return [job.id for job in self._known if job.id.number]

    def _known_jobs(self) -> list[_KnownJob]:
        """Each script's newest job, and the jobs of launches that still matter. Oldest first."""
        run, records, entries = self.run, self.records, self.jobs_file.jobs
        jobs = []
        for index, entry in enumerate(entries):
            job = _KnownJob(entry.id_in(run), entry.script, entry.queued_at, entry.launches_before)
            job.is_id_reused = any(each.job_id == entry.job_id for each in entries[:index])
            writes = [e.id_in(run).number for e in entries[index + 1 :] if e.script != "read"]
            job.is_superseded = bool(set(writes) - {"", *self.jobs_file.cancelled})
            jobs.append(job)
        newest = list({job.script: job for job in jobs}.values())
        for each in records.launches:
            if each.record.job_id:
                self._job_of_launch(each, jobs).launches.append(each)
        needed = [*records.running, records.write, records.read]
        jobs.sort(key=lambda job: job.last.launch.number if job.last else job.launches_before + 0.5)
        return [job for job in jobs if job in newest or any(e in needed for e in job.launches)]

    def _job_of_launch(self, recorded: RecordedLaunch, jobs: list[_KnownJob]) -> _KnownJob:
        """Finds the job that ran the launch. One that was queued by hand is added to `jobs`."""
        launch, record = recorded
        for job in reversed(jobs):
            lacks_id = not job.id.number and job.script in (record.phase, "job")
            fits = lacks_id or job.id.number == record.job_id
            if fits and job.launches_before < launch.number:
                break
        else:
            job = _KnownJob(JobId("", self.run.job_name(record.phase)), record.phase)
            jobs.append(job)
        cluster = next(iter(launch.job_note("job-cluster")), job.id.cluster)
        # A script may run in a job of any name, such as an interactive one.
        names = launch.job_note("job-name")
        name = job.id.name if job.id.name in names or not names else names[0]
        job.id = JobId(record.job_id, name, cluster)
        job.script = self._script_named(name) or job.script
        return job

    def jobs(self, listing: Listing) -> list[Job]:
        """The run's jobs, oldest first."""
        live = [
            Job(each.id, script, each.status)
            for each in listing.jobs
            if each.status.may_live and (script := self._script_of(each))
        ]
        jobs, found = [], set()
        for known in self._known:
            if known.id.number:
                listed = self._find(known, listing)
                found.add(listed.id.number if listed else "")
                status = self._status_of(known, listed, listing)
                launches = tuple(each.launch for each in known.launches)
                # A read that never ran for an earlier write is no failure of the present one.
                if launches or status.may_live or not known.is_superseded:
                    jobs.append(Job((listed or known).id, known.script, status, launches))
                continue
            # Its submission gave no id. If it is listed, it is found by its name below.
            is_listed = any(job.script == known.script for job in live)
            if not is_listed and (listing.doubt or listing.as_of - known.queued_at < LONGEST_LAG):
                detail = "it may have been queued, and is not listed so far"
                status = listing.doubt or JobStatus(JobState.UNKNOWN, Reason.NOT_LISTED, detail)
                jobs.append(Job(known.id, known.script, status))
        for job in live:
            if job.id.number not in found:  # It was queued by hand.
                jobs.append(job._replace(status=self._if_cancelled(job.id, job.status, listing)))
        if listing.doubt and listing.doubt.reason is not Reason.CANNOT_ASK:
            # Either phase may have a job that was queued by hand.
            jobs += [Job(JobId("", ""), phase, listing.doubt) for phase in PHASES]
        return jobs

    def _script_named(self, name: str) -> Script | None:
        return next((script for script in SCRIPTS if name == self.run.job_name(script)), None)

    def _script_of(self, listed: ListedJob) -> Script | None:
        """Which of the run's scripts the job runs. A renamed job is known by its script or log."""
        if listed.id.name.startswith("hpcckpt-"):  # Its file may be that of an earlier run here.
            return self._script_named(listed.id.name)
        files = {self.run.script(each): each for each in SCRIPTS}
        files |= {self.run.scheduler_log(each): each for each in SCRIPTS}
        return files.get(listed.file) if listed.file else None

    def _find(self, known: _KnownJob, listing: Listing) -> ListedJob | None:
        # An old reply may still show the ended job that had this id before.
        may_be_mistaken = known.is_id_reused and listing.as_of - known.queued_at < LONGEST_LAG
        for listed in listing.jobs:
            if listed.id.number != known.id.number:
                continue
            has_its_script = self._script_of(listed) in (known.script, "job")
            is_ours = listed.id.name == known.id.name or has_its_script
            if is_ours and (listed.status.may_live or not may_be_mistaken):
                return listed
        return None

    def _status_of(self, known: _KnownJob, listed: ListedJob | None, listing: Listing) -> JobStatus:
        status = listed.status if listed else listing.doubt or self._if_unlisted(known, listing)
        if status.is_unknown and known.last:
            launch, record = known.last
            if status.reason is Reason.CANNOT_ASK:  # As in a copy on a laptop: the records decide.
                has_ended = record.status != "running" or launch.presumed_ending(record)
            else:
                has_ended = launch.job_ending(record)
            status = JobStatus(JobState.ENDED) if has_ended else status
        # A local job has no scheduler that could give the reason.
        if self.run.scheduler.is_local and not status.may_live and self._has_timed_out(known):
            status = status._replace(reason=Reason.OUT_OF_TIME)
        return status if status.is_unknown else self._if_cancelled(known.id, status, listing)

    def _if_unlisted(self, known: _KnownJob, listing: Listing) -> JobStatus:
        """The status of a job that is missing from a complete listing."""
        title, settings = self.run.scheduler.title, self.run.plan.settings
        if known.id.number not in self._asked_about and known.has_running_launch:
            return JobStatus(JobState.RUNNING)  # It started while the scheduler was being asked.
        forgotten = JobStatus(JobState.ENDED, detail=f"{title} no longer knows it")
        if self._has_timed_out(known):
            return forgotten._replace(reason=Reason.OUT_OF_TIME)
        is_cancelled = known.id.number in self.jobs_file.cancelled
        if known.has_recorded_its_end or (is_cancelled and not known.has_running_launch):
            return forgotten
        if self.run.path.stat().st_uid != os.getuid():
            hidden = f"{title} does not list it, but may hide another user's jobs"
            return JobStatus(JobState.UNKNOWN, Reason.CANNOT_ASK, hidden)

        silence = listing.as_of - known.last_sign_of_life
        if any(each.id.number == known.id.number for each in listing.jobs):
            if silence >= LONGEST_LAG:
                return forgotten._replace(detail="it is gone, and another job has its id")
            detail = "another job is listed under its id"
            return JobStatus(JobState.UNKNOWN, Reason.ID_TAKEN, detail)
        # Live ranks record a step, or give up, within their timeout.
        step = settings.timeout + settings.per_step_interval if known.has_running_launch else 0
        if silence >= LONGEST_LAG + (0 if is_cancelled else step):
            return forgotten
        detail = f"{title} does not list it, but its answers can be a minute old"
        return JobStatus(JobState.UNKNOWN, Reason.NOT_LISTED, detail)

    def _has_timed_out(self, known: _KnownJob) -> bool:
        """Whether the job's log says that it exceeded its walltime."""
        line = self.run.scheduler.out_of_time_in_log.replace("{id}", re.escape(known.id.number))
        if not (line and known.last):  # Until a job has run, the log may be an earlier job's.
            return False
        log = self.run.scheduler_log(known.script)
        try:
            is_its_own = log.stat().st_mtime >= known.queued_at
            return is_its_own and bool(re.search(line, log.read_text(errors="replace")))
        except OSError:
            return False

    def _if_cancelled(self, job: JobId, status: JobStatus, listing: Listing) -> JobStatus:
        """Sets the reason to CANCELLED if hpcckpt has cancelled the job, unless it is requeued."""
        is_long_ago = listing.as_of - self.jobs_file.cancelled_at >= LONGEST_LAG
        is_requeued = is_long_ago and status.state in (JobState.QUEUED, JobState.RUNNING)
        if job.number in self.jobs_file.cancelled and not is_requeued:
            return status._replace(reason=Reason.CANCELLED)
        return status
