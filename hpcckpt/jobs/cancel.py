"""Cancels a run's jobs, and never one that might be somebody else's."""

import contextlib
import time

from hpcckpt.errors import Unfinished
from hpcckpt.jobs import Say
from hpcckpt.jobs.jobs_file import JobsFile, SubmittedJob
from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.records.rundir import RunDir, command_for
from hpcckpt.records.status import Job
from hpcckpt.records.study import Study, is_study
from hpcckpt.schedulers.states import Reason


def cancel(snapshot: Snapshot, say: Say) -> None:
    """Raises Unfinished if it has to leave any job alone."""
    run, jobs = snapshot.run, snapshot.live_jobs
    if snapshot.unreachable and not jobs:
        raise Unfinished(
            "nothing was cancelled, since the scheduler cannot be asked here "
            f"({snapshot.unreachable}). Type this on a login node."
        )
    if not jobs:
        say("No job of this run is queued or running.")
    problems, dependents = [], _dependent_runs(snapshot)
    # The read goes first, so that it cannot start in between.
    for job in sorted(jobs, key=lambda job: job.script != "read"):
        if problem := _why_not(run, job):
            problems.append(problem)
        else:
            cancel_job(run, job)
            say(f"Cancelled job {job.id.number}.")
    if dependents and len(problems) < len(jobs):
        say(
            f"{run.scheduler.title} will not start the runs that waited for this one: "
            f"{'; '.join(dependents)}. To queue them again, and this one too:\n"
            f"  {command_for('submit', run.path.parent)}"
        )
    if problems:
        raise Unfinished("\n".join(problems))


def cancel_job(run: RunDir, job: Job) -> None:
    """Cancels one job, and notes that in jobs.json."""
    run.scheduler.cancel(job.id)
    jobs_file = JobsFile.load(run)
    is_noted = any(each.id_in(run).number == job.id.number for each in jobs_file.jobs)
    if not (is_noted or job.launches):
        jobs_file.jobs.append(SubmittedJob.now(run, job.script).with_id(job.id))
    jobs_file.cancelled.append(job.id.number)
    jobs_file.cancelled_at = time.time()
    with contextlib.suppress(OSError):  # A full disk must not keep the other jobs alive.
        jobs_file.save(run)


def _why_not(run: RunDir, job: Job) -> str | None:
    """Why it is not safe to cancel the job, if it is not."""
    (number, name, _), status = job.id, job.status
    if not number:
        return (
            f"it is unknown whether there is a {job.script} job: {status.detail}. Try again later."
        )
    # If no job at all is listed under the id, then cancelling it cannot hit another.
    if status.is_unknown and status.reason is not Reason.NOT_LISTED:
        return (
            f"job {number} was not cancelled, since it is unknown whose it is: {status.detail}. "
            "Try again later."
        )
    if name not in run.job_names:
        return (
            f"job {number} was not cancelled: it runs a script of this run, but its name is "
            f"{name!r}, so it may do other work too. Cancel it by hand."
        )
    return None


def _dependent_runs(snapshot: Snapshot) -> list[str]:
    """The names of the study's later runs, whose jobs PBS drops when this one's are cancelled."""
    run = snapshot.run
    study = run.path.parent
    if not (snapshot.has_queued_job and run.scheduler.deletion_cascades and is_study(study)):
        return []
    # Filter by jobs.json first, so that cancelling a whole study does not poll for each run.
    own_place, later = _place_in_queue(run, JobsFile.load(run)), {}
    for member, other in Study.open(study).runs:
        jobs_file = JobsFile.load(other)
        if _place_in_queue(other, jobs_file) > own_place and not _is_cancelled(other, jobs_file):
            later[member.name] = other
    snapshots = poll_all(list(later.values()))
    return [name for name, each in zip(later, snapshots, strict=True) if each.has_queued_job]


def _place_in_queue(run: RunDir, jobs_file: JobsFile) -> tuple[float, str]:
    """Runs that were queued by hand have no jobs.json, and go in the order of their folders."""
    return max((job.queued_at for job in jobs_file.jobs), default=0), run.path.name


def _is_cancelled(run: RunDir, jobs_file: JobsFile) -> bool:
    return bool(jobs_file.jobs) and jobs_file.jobs[-1].id_in(run).number in jobs_file.cancelled
