"""Asks the scheduler about any number of runs at once, and joins its reply with their records.

Polling is harmless: nothing here writes a file that a job obeys.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt.jobs.jobs_file import JobsFile
from hpcckpt.jobs.launch_endings import launch_endings
from hpcckpt.jobs.tracking import Tracker
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import Job, RunStatus
from hpcckpt.schedulers.states import Listing, Reason


class Snapshot(NamedTuple):
    """A run and its jobs at one moment."""

    records: RunRecords
    status: RunStatus
    live_jobs: list[Job]  # Every job of the run that is not known to have ended.
    jobs_file: JobsFile  # If the file on disk differs from this, the snapshot is out of date.
    unreachable: str = ""  # Why the scheduler cannot be asked here, if the run may have jobs.

    @classmethod
    def of_new(cls, run: RunDir) -> "Snapshot":
        """For a run that this command has just rendered, and which can have no jobs yet."""
        return cls(RunRecords(run), RunStatus.of(RunRecords(run)), [], JobsFile())

    @property
    def run(self) -> RunDir:
        return self.records.run

    @property
    def has_queued_job(self) -> bool:
        return any(job.status.is_queued for job in self.live_jobs)


def poll(run: RunDir, even_if_complete: bool = False) -> Snapshot:
    return poll_all([run], even_if_complete)[0]


def poll_all(runs: Sequence[RunDir], even_if_complete: bool = False) -> list[Snapshot]:
    """The scheduler is not asked about a complete run, unless `even_if_complete`.

    Such a run may still have a job that repeats a phase, or that is removing the checkpoints.
    """
    trackers = [Tracker(run) for run in runs]
    by_scheduler: dict[object, list[Tracker]] = {}
    for each in trackers:
        if even_if_complete or each.records.running or not each.records.complete("read"):
            site = each.run.plan.site  # Its directives may name another cluster.
            by_scheduler.setdefault((site.scheduler, site.directives), []).append(each)
    listings: dict[Tracker, Listing] = {}
    for group in by_scheduler.values():
        known = {job: each.run.path for each in group for job in each.known_ids}
        names = [name for each in group for name in sorted(each.run.job_names)]
        listings |= dict.fromkeys(group, group[0].run.scheduler.list_jobs(known, names))
    return [_snapshot(each, listings.get(each)) for each in trackers]


def _snapshot(before: Tracker, listing: Listing | None) -> Snapshot:
    run = before.run
    if listing is None:
        all_are_complete = all(each.is_complete for each in before.records.launches)
        records = before.records if all_are_complete else RunRecords.of(run)
        return Snapshot(records, RunStatus.of(records), [], before.jobs_file)
    # Read the records again, since a job may have moved on while the scheduler was asked.
    tracker = Tracker(run, asked_about=before.known_ids)
    jobs = tracker.jobs(listing)
    records = RunRecords.of(run, launch_endings(tracker.records, jobs, listing.as_of))
    live_jobs = [job for job in jobs if job.status.may_live]
    # A job that was queued by hand leaves no trace until it starts. A copy of a run has no jobs.
    doubt = None if run.is_elsewhere or records.complete("read") else listing.doubt
    unreachable = doubt.detail if doubt and doubt.reason is Reason.CANNOT_ASK else ""
    return Snapshot(records, RunStatus.of(records, jobs), live_jobs, tracker.jobs_file, unreachable)
