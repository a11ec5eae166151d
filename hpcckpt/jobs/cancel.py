"""Cancels a run's jobs, and no job that might be another's."""

import shlex

from hpcckpt.jobs.jobs_file import JobsFile
from hpcckpt.jobs.poll import Snapshot, poll_all
from hpcckpt.jobs.submit import Say, Unfinished, cancel_job
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import Job
from hpcckpt.records.study import Study, is_study
from hpcckpt.schedulers.states import Reason, State


def cancel(seen: Snapshot, say: Say) -> None:
    if seen.unasked and not seen.live_jobs:
        raise Unfinished(
            f"nothing was cancelled, since the scheduler cannot be asked here ({seen.unasked}). "
            "Type this on a login node."
        )
    if not seen.live_jobs:
        say("No job of this run is queued or running.")
    run, left_alone, behind = seen.records.run, [], _runs_behind(seen)
    # The read goes first, so that it cannot start in between.
    for job in sorted(seen.live_jobs, key=lambda job: job.script != "read"):
        if obstacle := _obstacle(seen, job):
            left_alone.append(obstacle)
        else:
            cancel_job(run, job)
            say(f"Cancelled job {job.id.number}.")
    if behind and len(left_alone) < len(seen.live_jobs):
        say(
            f"{run.scheduler.title} will not start the runs that waited for this one: "
            f"{'; '.join(behind)}. To queue them again, and this one too:\n"
            f"  hpcckpt submit {shlex.quote(str(run.path.parent))}"
        )
    if left_alone:
        raise Unfinished("\n".join(left_alone))


def _runs_behind(seen: Snapshot) -> list[str]:
    """Those of its study that are lost if a job of this run is removed before it has started."""
    run = seen.records.run
    is_waiting = any(job.state.state is State.QUEUED for job in seen.live_jobs)
    if not (is_waiting and run.scheduler.failure_spreads and is_study(run.path.parent)):
        return []
    # The ledgers go first, so that cancelling a whole study does not ask again for each run.
    own, runs = _place_in_queue(run), Study.open(run.path.parent).runs
    later = [(m, other) for m, other in runs if _place_in_queue(other) > own]
    later = [(m, other) for m, other in later if not _is_cancelled(other)]
    return [
        member.name
        for (member, _), each in zip(later, poll_all([other for _, other in later]), strict=True)
        if any(job.state.state is State.QUEUED for job in each.live_jobs)
    ]


def _place_in_queue(run: RunDir) -> tuple[float, str]:
    """Runs that were queued by hand have no jobs_file, and go in the order of their folders."""
    return max((job.queued_at for job in JobsFile.load(run).jobs), default=0), run.path.name


def _is_cancelled(run: RunDir) -> bool:
    jobs_file = JobsFile.load(run)
    return bool(jobs_file.jobs) and jobs_file.was_cancelled(jobs_file.jobs[-1].id_in(run))


def _obstacle(seen: Snapshot, job: Job) -> str | None:
    number, name, state = job.id.number, job.id.name, job.state
    if not number:
        return (
            f"it is unknown whether there is a {job.script} job: {state.detail}. Try again later."
        )
    # Where no job at all is listed under the id, cancelling it can hit no other.
    if state.state is State.UNKNOWN and state.reason is not Reason.NOT_LISTED:
        return (
            f"job {number} was not cancelled, since it is unknown whose it is: {state.detail}. "
            "Try again later."
        )
    if name not in seen.records.run.job_names:
        return (
            f"job {number} was not cancelled: it runs a script of this run, but its name is "
            f"{name!r}, so it may do more. Cancel it by hand."
        )
    return None
