"""Where each phase of a run stands, from its records and from what the scheduler says."""

import enum
from pathlib import Path
from typing import NamedTuple

from hpcckpt import text
from hpcckpt.plan.plan import Phase
from hpcckpt.records.history import History
from hpcckpt.records.metadata import Metadata
from hpcckpt.schedulers.base import JobState


class Progress(enum.StrEnum):
    NOT_SUBMITTED = "not submitted"
    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    UNKNOWN = "unknown"  # The scheduler does not say whether its job lives.
    OK = "ok"
    FAILED = "failed"
    STOPPED = "stopped"  # An elastic write that can be resumed.
    CANCELLED = "cancelled"


class Job(NamedTuple):
    """The job that runs a phase, or last did."""

    id: str
    state: JobState


class Standing(NamedTuple):
    phase: Phase
    progress: Progress
    detail: str = ""
    job_id: str = ""
    log: Path | None = None
    has_started: bool = False  # A launch of it is on record.
    is_ending: bool = False  # Its job lives, but is cancelled or has failed.
    cannot_start: bool = False  # Its job is queued, and the scheduler sees no way to run it.
    out_of_time: bool = False

    @property
    def done(self) -> bool:
        return self.progress is Progress.OK

    @property
    def live(self) -> bool:
        return self.progress in (Progress.QUEUED, Progress.HELD, Progress.RUNNING, Progress.UNKNOWN)

    @property
    def in_doubt(self) -> bool:
        return self.progress is Progress.UNKNOWN

    @property
    def failed(self) -> bool:
        return self.progress in (Progress.FAILED, Progress.STOPPED, Progress.CANCELLED)


class Standings(NamedTuple):
    write: Standing
    read: Standing

    @classmethod
    def of(cls, history: History, jobs: dict[Phase, Job] | None = None) -> "Standings":
        """Without `jobs`, the records alone decide."""
        jobs = jobs or {}
        write = _standing(history, "write", jobs.get("write"))
        return cls(write, _standing(history, "read", jobs.get("read")))

    @property
    def summary(self) -> str:
        return "; ".join(f"{s.phase} {s.progress}" + (s.detail and f": {s.detail}") for s in self)

    @property
    def finished(self) -> bool:
        """Nothing that is queued or running can still make the run valid."""
        if self.write.live or self.read.progress is Progress.RUNNING:
            return False
        return self.write.failed or self.read.failed or self.read.done


def _standing(history: History, phase: Phase, job: Job | None) -> Standing:
    running = [each for each in history.running if each.record.phase == phase]
    shown = running[-1] if running else history.counting(phase)
    record = shown.record if shown else None
    job_id = job.id if job else record.job_id if record else ""

    progress, detail = Progress.NOT_SUBMITTED, ""
    is_ending = job is not None and _is_ending(job, record)
    if job and is_ending:
        progress = Progress.RUNNING
        detail = "cancelled, and still ending" if job.state.cancelled else "still ending"
    elif record and running:
        in_doubt = job is not None and job.state.state == "unknown"
        progress = Progress.UNKNOWN if in_doubt else Progress.RUNNING
        detail = f"{text.count(len(record.steps), 'step')} done"
    elif history.complete(phase):
        progress = Progress.OK
    elif job and job.state.state != "ended":
        progress, detail = Progress(job.state.state), job.state.detail
    elif job and job.state.cancelled:
        progress = Progress.CANCELLED
        detail = (record.error or "") if record and record.job_id == job.id else "before it started"
    elif record and record.status in ("failed", "stopped"):
        progress, detail = Progress(record.status), record.error or ""
    elif job:
        progress = Progress.FAILED
        detail = f"the job ended without starting this phase ({job.state.detail})"

    run = history.run
    log = shown.launch.log if shown else run.scheduler_log(run.plan.script_of(phase))
    return Standing(
        phase,
        progress,
        detail,
        job_id,
        log if log.exists() else None,
        has_started=bool(shown),
        is_ending=is_ending,
        cannot_start=job is not None and job.state.cannot_start,
        out_of_time=job is not None and job.state.out_of_time,
    )


def _is_ending(job: Job, record: Metadata | None) -> bool:
    """Schedulers call a job running for some seconds after its end has begun."""
    if job.state.state != "running":
        return False
    status = record.status if record and record.job_id == job.id else None
    return status != "ok" and (job.state.cancelled or job.state.is_ending or status == "failed")
