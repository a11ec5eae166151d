"""How a launch ended, where only the scheduler knows: a killed job leaves its record open."""

from hpcckpt import text
from hpcckpt.jobs.tracking import LONGEST_LAG
from hpcckpt.records.launch import Ending, Launch
from hpcckpt.records.metadata import Cause, Metadata, Status
from hpcckpt.records.run_records import RecordedLaunch, RunRecords
from hpcckpt.records.status import Job
from hpcckpt.schedulers.states import Reason


def launch_endings(records: RunRecords, jobs: list[Job], as_of: float) -> dict[Launch, Ending]:
    """The endings that follow from the jobs' states, which the scheduler gave at time `as_of`."""
    job_of = {launch: job for job in jobs for launch in job.launches}
    endings = {}
    for recorded in records.launches:
        launch, record = recorded
        job = job_of.get(launch)
        # With the mark of success, this node only sees an older copy of the record.
        is_stale = record.status == "running" and launch.success_mark.exists()
        if job is None or job.status.reason is Reason.CANNOT_ASK or is_stale:
            ending = launch.presumed_ending(record)
        else:
            ending = _ending_of(recorded, job, records, as_of)
        if ending:
            endings[launch] = ending
    return endings


def _ending_of(
    recorded: RecordedLaunch, job: Job, records: RunRecords, as_of: float
) -> Ending | None:
    """A new ending is also noted in the launch's folder, since the scheduler will forget it."""
    (launch, record), status = recorded, job.status
    noted, is_last = launch.job_ending(record), launch == job.launches[-1]
    if record.status == "running" and status.may_live:
        later = [each for each in records.launches if each.launch.number > launch.number]
        has_begun_again = any(each.began and each.launch in job.launches for each in later)
        is_silent = as_of - launch.changed_at >= LONGEST_LAG
        if not (has_begun_again or (status.is_queued and is_silent)):
            return None
        ending = Ending("failed", "its job was killed, and requeued", cause=Cause.KILLED)
    elif record.status != "ok" and is_last and status.reason is Reason.OUT_OF_TIME:
        ending = _out_of_time(record, status.time_limit or records.run.plan.settings.walltime)
    elif record.status == "running":
        detail = f" ({status.detail})" if status.detail else ""
        error = f"its job was killed, or had no room to record its end{detail}"
        ending = Ending("failed", error, cause=Cause.KILLED)
    else:
        return noted
    if noted and (noted.cause is Cause.OUT_OF_TIME or ending.cause is not Cause.OUT_OF_TIME):
        return noted  # The scheduler knew more when it was first asked.
    launch.note_job_ending(record, ending)
    return ending


def _out_of_time(record: Metadata, limit: int) -> Ending:
    """The ranks cannot record this themselves: they see only a signal, as after a cancel."""
    error = f"walltime exceeded ({text.clock(limit)}). Start a new run with a longer --walltime"
    if record.cause is Cause.ERROR:
        error += f". Before that: {record.error}"
    status: Status = "stopped" if record.status == "stopped" else "failed"
    return Ending(status, error, record.unreadable, Cause.OUT_OF_TIME)
