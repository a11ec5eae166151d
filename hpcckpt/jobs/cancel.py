"""Cancels a run's jobs, and no job that might be another's."""

from hpcckpt.jobs.ledger import Ledger
from hpcckpt.jobs.submit import Say, Unfinished
from hpcckpt.jobs.survey import survey
from hpcckpt.records.rundir import RunDir


def cancel(run: RunDir, say: Say) -> None:
    # The read goes first, so that it cannot start in between.
    standings = survey(run).standings[::-1]
    live = dict.fromkeys(each.job_id for each in standings if each.live and each.job_id)
    left_alone = [
        f"the scheduler does not say whether there is a {each.phase} job. Try again later."
        for each in standings
        if each.in_doubt and not each.job_id
    ]
    if not live and not left_alone:
        say("No job of this run is queued or running.")
    for job_id in live:
        state = run.scheduler.query(job_id)
        if state.state == "unknown":
            left_alone.append(
                f"job {job_id} was not cancelled, since the scheduler does not say whose it is "
                f"({state.detail}). Try again later."
            )
        elif state.name is not None and state.name not in run.job_names:
            left_alone.append(
                f"job {job_id} was not cancelled: this run is at work in it, but its name is "
                f"{state.name!r}, so it may do more. Cancel it by hand."
            )
        elif state.state == "ended":
            say(f"Job {job_id} has just ended.")
        else:
            run.scheduler.cancel(job_id)
            say(f"Cancelled job {job_id}.")
            ledger = Ledger.load(run)
            ledger.cancelled.append(job_id)
            ledger.save(run)
    if left_alone:
        raise Unfinished("\n".join(left_alone))
