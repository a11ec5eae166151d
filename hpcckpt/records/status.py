"""The status of each phase of a run, from its records and from its jobs."""

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.plan.plan import PHASES, Phase, Script
from hpcckpt.records.launch import Launch
from hpcckpt.records.metadata import Cause
from hpcckpt.records.run_records import RecordedLaunch, RunRecords
from hpcckpt.schedulers.states import JobId, JobState, JobStatus, Reason


class PhaseState(enum.StrEnum):
    NOT_SUBMITTED = "not submitted"
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    UNKNOWN = "unknown"  # The scheduler does not say whether its job is alive.
    OK = "ok"
    FAILED = "failed"
    STOPPED = "stopped"  # An elastic write that can be resumed.
    CANCELLED = "cancelled"
    NONE = "none"  # The write phase of a run with --restore-from.


class Job(NamedTuple):
    """One of a run's jobs."""

    id: JobId  # The number is empty for a job that may have been queued, but was never listed.
    script: Script
    status: JobStatus
    launches: tuple[Launch, ...] = ()


class PhaseStatus(NamedTuple):
    phase: Phase
    state: PhaseState
    detail: str = ""
    job: Job | None = None  # The job that runs the phase, or last did.
    job_id: str = ""
    log: Path | None = None
    has_started: bool = False  # It has a launch on record.
    is_ending: bool = False  # Its job is still listed, but is cancelled or has failed.
    cause: Cause | None = None  # Why it has failed.

    @property
    def reason(self) -> Reason:
        return self.job.status.reason if self.job else Reason.ORDINARY

    @property
    def is_stuck(self) -> bool:
        return self.live and self.job is not None and self.job.status.is_stuck

    @property
    def done(self) -> bool:
        return self.state in (PhaseState.OK, PhaseState.NONE)

    @property
    def live(self) -> bool:
        """Whether it has a job that is not known to have ended."""
        return not (self.done or self.failed or self.state is PhaseState.NOT_SUBMITTED)

    @property
    def is_unknown(self) -> bool:
        return self.state is PhaseState.UNKNOWN

    @property
    def failed(self) -> bool:
        return self.state in (PhaseState.FAILED, PhaseState.STOPPED, PhaseState.CANCELLED)


class RunStatus(NamedTuple):
    write: PhaseStatus
    read: PhaseStatus

    @classmethod
    def of(cls, records: RunRecords, jobs: Sequence[Job] = ()) -> "RunStatus":
        """`jobs` come oldest first. Without them, the records alone decide."""
        write, read = (_status(records, phase, _job_of(records, phase, jobs)) for phase in PHASES)
        if records.run.plan.source:
            return cls(PhaseStatus("write", PhaseState.NONE), read)
        shares_its_job = read.live and read.job is not None and read.job is write.job
        if shares_its_job and write.state is PhaseState.RUNNING and not write.is_ending:
            read = read._replace(state=PhaseState.HELD, detail="follows the write in the same job")
        return cls(write, read)

    @property
    def summary(self) -> str:
        phases = [each for each in self if each.state is not PhaseState.NONE]
        return "; ".join(f"{p.phase} {p.state}" + (p.detail and f": {p.detail}") for p in phases)

    @property
    def live(self) -> bool:
        return self.write.live or self.read.live

    @property
    def is_unknown(self) -> bool:
        return self.write.is_unknown or self.read.is_unknown

    @property
    def failed_phase(self) -> PhaseStatus | None:
        return next((each for each in self if each.failed), None)

    @property
    def stuck_phase(self) -> PhaseStatus | None:
        """A phase whose job will not start by itself. A failed write's read is simply replaced."""
        return None if self.write.failed else next((each for each in self if each.is_stuck), None)

    @property
    def finished(self) -> bool:
        """Whether the outcome is settled: no job that is left can change it."""
        if self.write.live or self.read.state is PhaseState.RUNNING:
            return False
        return self.write.failed or self.read.failed or self.read.done


def _job_of(records: RunRecords, phase: Phase, jobs: Sequence[Job]) -> Job | None:
    """The phase's live job. If it has none, its last one."""
    launches = {each.launch for each in records.launches if each.record.phase == phase}
    running = launches & {each.launch for each in records.running}
    counting = records.counting(phase)
    own = [job for job in jobs if job.script in (phase, "job") or launches & set(job.launches)]
    at_work = [job for job in own if running & set(job.launches)]
    unstarted = [job for job in own if not launches & set(job.launches)]
    if records.complete(phase):  # Then only a job that will certainly repeat it matters.
        repeats = [j for j in unstarted if j.status.state in (JobState.QUEUED, JobState.RUNNING)]
        return next(iter(at_work + repeats), None)
    # A job that has run this phase for an earlier write says nothing of the present one.
    own = [job for job in own if job in unstarted or (counting and counting.launch in job.launches)]
    live = sorted((job for job in own if job.status.may_live), key=lambda j: j.status.is_unknown)
    return next(iter(at_work + live + own[::-1]), None)


def _status(records: RunRecords, phase: Phase, job: Job | None) -> PhaseStatus:
    running = [each for each in records.running if each.record.phase == phase]
    shown = running[-1] if running else records.counting(phase)
    record = shown.record if shown else None
    of_job = job.status if job else JobStatus(JobState.ENDED)
    job_ran_it = bool(job and shown and shown.launch in job.launches)
    is_cancelled = of_job.reason is Reason.CANCELLED

    state, detail, cause = PhaseState.NOT_SUBMITTED, "", None
    if is_ending := _is_ending(of_job, shown if job_ran_it else None):
        state = PhaseState.RUNNING
        detail = "cancelled, and still ending" if is_cancelled else "still ending"
    elif record and running:
        state, detail = PhaseState.RUNNING, f"{text.count(len(record.steps), 'step')} done"
        if of_job.is_unknown:
            state, detail = PhaseState.UNKNOWN, f"{detail}; {of_job.detail}"
    elif of_job.is_queued:
        is_held = of_job.reason in (Reason.DEPENDENCY, Reason.HELD)
        state, detail = PhaseState.HELD if is_held else PhaseState.QUEUED, of_job.detail
    elif of_job.may_live:
        state = PhaseState.UNKNOWN if of_job.is_unknown else PhaseState.RUNNING
        detail = of_job.detail
    elif records.complete(phase):
        state, detail = PhaseState.OK, _later_failure(records, phase)
    elif is_cancelled:
        state = PhaseState.CANCELLED
        detail = (record.error or "") if record and job_ran_it else "before it started"
    elif record and record.status in ("failed", "stopped"):
        state, detail, cause = PhaseState(record.status), record.error or "", record.cause
    elif job:
        state = PhaseState.FAILED
        detail = f"the job ended without starting this phase ({of_job.detail})"

    run = records.run
    log = shown.launch.log if shown else run.scheduler_log(run.plan.script_of(phase))
    return PhaseStatus(
        phase,
        state,
        detail,
        job,
        job_id=job.id.number if job else record.job_id if record else "",
        log=log if log.exists() else None,
        has_started=bool(shown),
        is_ending=is_ending,
        cause=cause,
    )


def _is_ending(of_job: JobStatus, its_launch: RecordedLaunch | None) -> bool:
    """Schedulers list a job as running for some seconds after it has failed or was cancelled."""
    recorded = its_launch.record.status if its_launch else None
    if recorded == "ok" or of_job.state in (JobState.ENDED, JobState.UNKNOWN):
        return False
    has_failed = of_job.state is JobState.RUNNING and recorded == "failed"
    return has_failed or of_job.state is JobState.ENDING or of_job.reason is Reason.CANCELLED


def _later_failure(records: RunRecords, phase: Phase) -> str:
    """Describes a later launch that failed before it began, and so did not spoil the phase."""
    launch, record = [each for each in records.launches if each.record.phase == phase][-1]
    if record.status == "ok":
        return ""
    job = f"job {record.job_id}" if record.job_id else "launch"
    return f"but a later {job} ({launch.name}) failed: {record.error}"
