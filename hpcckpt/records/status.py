"""Where each phase of a run stands, from its records and from what the scheduler says."""

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.plan.plan import PHASES, Phase, Script
from hpcckpt.records.launch import Launch
from hpcckpt.records.metadata import Cause
from hpcckpt.records.run_records import RecordedLaunch, RunRecords
from hpcckpt.schedulers.states import JobId, JobState, Reason, State


class PhaseState(enum.StrEnum):
    NOT_SUBMITTED = "not submitted"
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    UNKNOWN = "unknown"  # The scheduler does not say whether its job lives.
    OK = "ok"
    FAILED = "failed"
    STOPPED = "stopped"  # An elastic write that can be resumed.
    CANCELLED = "cancelled"
    NONE = "none"  # The write of a run that restores what is there.


class Job(NamedTuple):
    """One of a run's jobs."""

    id: JobId  # Its number is empty if it may have been queued, and has not been seen.
    script: Script
    state: JobState
    launches: tuple[Launch, ...] = ()


class PhaseStatus(NamedTuple):
    phase: Phase
    state: PhaseState
    detail: str = ""
    job: Job | None = None  # The one that runs the phase, or last did.
    job_id: str = ""
    log: Path | None = None
    has_started: bool = False  # A launch of it is on record.
    is_ending: bool = False  # Its job lives, but is cancelled or has failed.
    cause: Cause | None = None  # If it has failed.

    @property
    def reason(self) -> Reason:
        return self.job.state.reason if self.job else Reason.ORDINARY

    @property
    def is_stuck(self) -> bool:
        return self.live and self.job is not None and self.job.state.is_stuck

    @property
    def done(self) -> bool:
        return self.state in (PhaseState.OK, PhaseState.NONE)

    @property
    def live(self) -> bool:
        return self.state in (
            PhaseState.QUEUED,
            PhaseState.HELD,
            PhaseState.RUNNING,
            PhaseState.UNKNOWN,
        )

    @property
    def in_doubt(self) -> bool:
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
        write, read = (_standing(records, phase, _job_of(records, phase, jobs)) for phase in PHASES)
        if records.run.plan.source:
            return cls(PhaseStatus("write", PhaseState.NONE), read)
        shares_its_job = read.live and read.job is not None and read.job is write.job
        if shares_its_job and write.state is PhaseState.RUNNING and not write.is_ending:
            read = read._replace(state=PhaseState.HELD, detail="follows the write in the same job")
        return cls(write, read)

    @property
    def summary(self) -> str:
        return "; ".join(
            f"{s.phase} {s.state}" + (s.detail and f": {s.detail}")
            for s in self
            if s.state is not PhaseState.NONE
        )

    @property
    def finished(self) -> bool:
        """Nothing that is queued or running can still make the run valid."""
        if self.write.live or self.read.state is PhaseState.RUNNING:
            return False
        return self.write.failed or self.read.failed or self.read.done


def _job_of(records: RunRecords, phase: Phase, jobs: Sequence[Job]) -> Job | None:
    """The phase's live job; failing that, its last one."""
    launches = {each.launch for each in records.launches if each.record.phase == phase}
    running = launches & {each.launch for each in records.running}
    counting = records.counting(phase)
    own = [job for job in jobs if job.script in (phase, "job") or launches & set(job.launches)]
    at_work = [job for job in own if running & set(job.launches)]
    unstarted = [job for job in own if not launches & set(job.launches)]
    if records.complete(phase):  # Only a repeat of it is of interest, and only a certain one.
        repeats = [j for j in unstarted if j.state.state in (State.QUEUED, State.RUNNING)]
        return next(iter(at_work + repeats), None)
    # A job that has run this phase for an earlier write says nothing of the present one.
    own = [job for job in own if job in unstarted or (counting and counting.launch in job.launches)]
    live = [job for job in own if job.state.may_live]
    live.sort(key=lambda job: job.state.state is State.UNKNOWN)
    return next(iter(at_work + live + own[::-1]), None)


def _standing(records: RunRecords, phase: Phase, job: Job | None) -> PhaseStatus:
    running = [each for each in records.running if each.record.phase == phase]
    shown = running[-1] if running else records.counting(phase)
    record = shown.record if shown else None
    state = job.state if job else JobState(State.ENDED)
    ran_it = bool(job and shown and shown.launch in job.launches)

    progress, detail, cause = PhaseState.NOT_SUBMITTED, "", None
    is_ending = _is_ending(state, shown if ran_it else None)
    if is_ending:
        progress = PhaseState.RUNNING
        detail = (
            "cancelled, and still ending" if state.reason is Reason.CANCELLED else "still ending"
        )
    elif record and running:
        progress, detail = PhaseState.RUNNING, f"{text.count(len(record.steps), 'step')} done"
        if state.state is State.UNKNOWN:
            progress, detail = PhaseState.UNKNOWN, f"{detail}; {state.detail}"
    elif state.may_live:
        progress, detail = _progress_of(state), state.detail
    elif records.complete(phase):
        progress, detail = PhaseState.OK, _later_failure(records, phase)
    elif state.reason is Reason.CANCELLED:
        progress = PhaseState.CANCELLED
        detail = (record.error or "") if record and ran_it else "before it started"
    elif record and record.status in ("failed", "stopped"):
        progress, detail, cause = PhaseState(record.status), record.error or "", record.cause
    elif job:
        progress = PhaseState.FAILED
        detail = f"the job ended without starting this phase ({state.detail})"

    run = records.run
    log = shown.launch.log if shown else run.scheduler_log(run.plan.script_of(phase))
    return PhaseStatus(
        phase,
        progress,
        detail,
        job,
        job.id.number if job else record.job_id if record else "",
        log if log.exists() else None,
        has_started=bool(shown),
        is_ending=is_ending,
        cause=cause,
    )


def _progress_of(state: JobState) -> PhaseState:
    if state.state is State.QUEUED:
        is_held = state.reason in (Reason.DEPENDENCY, Reason.HELD)
        return PhaseState.HELD if is_held else PhaseState.QUEUED
    return PhaseState.UNKNOWN if state.state is State.UNKNOWN else PhaseState.RUNNING


def _is_ending(state: JobState, own: RecordedLaunch | None) -> bool:
    """Schedulers call a job running for some seconds after its end has begun."""
    status = own.record.status if own else None
    if status == "ok" or state.state in (State.ENDED, State.UNKNOWN):
        return False
    has_failed = state.state is State.RUNNING and status == "failed"
    return has_failed or state.state is State.ENDING or state.reason is Reason.CANCELLED


def _later_failure(records: RunRecords, phase: Phase) -> str:
    """Of a launch that was refused before it began, and so has left the earlier one good."""
    launch, record = [each for each in records.launches if each.record.phase == phase][-1]
    if record.status == "ok":
        return ""
    job = f"job {record.job_id}" if record.job_id else "launch"
    return f"but a later {job} ({launch.name}) failed: {record.error}"
