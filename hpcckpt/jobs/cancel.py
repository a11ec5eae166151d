"""Cancels a run's jobs, and no job that might be another's."""

from hpcckpt.jobs.submit import Say, Unfinished, cancel_job
from hpcckpt.jobs.survey import Survey
from hpcckpt.records.standing import Job
from hpcckpt.schedulers.states import Reason, State


def cancel(seen: Survey, say: Say) -> None:
    if seen.unasked and not seen.live_jobs:
        raise Unfinished(
            f"nothing was cancelled, since the scheduler cannot be asked here ({seen.unasked}). "
            "Type this on a login node."
        )
    if not seen.live_jobs:
        say("No job of this run is queued or running.")
    left_alone = []
    # The read goes first, so that it cannot start in between.
    for job in sorted(seen.live_jobs, key=lambda job: job.script != "read"):
        if obstacle := _obstacle(seen, job):
            left_alone.append(obstacle)
        else:
            cancel_job(seen.history.run, job)
            say(f"Cancelled job {job.id.number}.")
    if left_alone:
        raise Unfinished("\n".join(left_alone))


def _obstacle(seen: Survey, job: Job) -> str | None:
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
    if name not in seen.history.run.job_names:
        return (
            f"job {number} was not cancelled: it runs a script of this run, but its name is "
            f"{name!r}, so it may do more. Cancel it by hand."
        )
    return None
