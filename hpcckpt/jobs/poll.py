"""Asks each scheduler once about any number of runs, and puts its answer beside their records.

Looking is harmless: nothing here writes a file that a job obeys.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt.jobs.jobs_file import JobsFile
from hpcckpt.jobs.tracking import Tracker
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import Job, RunStatus
from hpcckpt.schedulers.states import Listing, Reason


class Snapshot(NamedTuple):
    records: RunRecords
    status: RunStatus
    live_jobs: list[Job]  # Those that may live, whatever they are for.
    jobs_file: JobsFile  # As it was. If it has changed, this poll is out of date.
    unasked: str = ""  # Why the scheduler cannot be asked here, if it may have jobs of the run.


def poll(run: RunDir, even_if_complete: bool = False) -> Snapshot:
    return poll_all([run], even_if_complete)[0]


def poll_all(runs: Sequence[RunDir], even_if_complete: bool = False) -> list[Snapshot]:
    """A complete run may still have jobs: one that repeats a phase, or removes the checkpoints."""
    trackers = [Tracker(run) for run in runs]
    by_scheduler: dict[object, list[Tracker]] = {}
    for each in trackers:
        if even_if_complete or each.records.running or not each.records.complete("read"):
            site = each.run.plan.site  # Its directives may name another cluster.
            by_scheduler.setdefault((site.scheduler, site.directives), []).append(each)
    listings: dict[Tracker, Listing] = {}
    for asked in by_scheduler.values():
        listings |= dict.fromkeys(asked, _listing(asked))
    return [_snapshot(each, listings.get(each)) for each in trackers]


def _listing(trackers: Sequence[Tracker]) -> Listing:
    known = {job: each.run.path for each in trackers for job in each.known_ids}
    names = [name for each in trackers for name in sorted(each.run.job_names)]
    return trackers[0].run.scheduler.list_jobs(known, names)


def _snapshot(before: Tracker, listing: Listing | None) -> Snapshot:
    if listing is None:
        all_are_complete = all(each.is_complete for each in before.records.launches)
        records = before.records if all_are_complete else RunRecords.of(before.run)
        return Snapshot(records, RunStatus.of(records), [], before.jobs_file)
    # The records are read again, since a job may have gone on while the scheduler was asked.
    tracker = Tracker(before.run, asked_about=before.known_ids)
    jobs = tracker.jobs(listing)
    records = RunRecords.of(before.run, tracker.endings(jobs, listing))
    live_jobs = [job for job in jobs if job.state.may_live]
    # One that was queued by hand leaves no trace until it starts. A copy of a run has no jobs.
    may_have_jobs = not (before.run.is_elsewhere or records.complete("read"))
    gap = listing.gap if may_have_jobs else None
    unasked = gap.detail if gap and gap.reason is Reason.CANNOT_ASK else ""
    return Snapshot(records, RunStatus.of(records, jobs), live_jobs, tracker.jobs_file, unasked)
