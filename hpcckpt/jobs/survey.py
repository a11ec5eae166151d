"""Asks each scheduler once about any number of runs, and puts its answer beside their records.

Looking is harmless: nothing here writes a file that a job obeys.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hpcckpt.jobs.ledger import Ledger
from hpcckpt.jobs.tracking import Tracker
from hpcckpt.records.history import History
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.standing import Job, Standings
from hpcckpt.schedulers.states import Listing, Reason


class Survey(NamedTuple):
    history: History
    standings: Standings
    live_jobs: list[Job]  # Those that may live, whatever they are for.
    ledger: Ledger  # As it was. If it has changed, this survey is out of date.
    unasked: str = ""  # Why the scheduler cannot be asked here, if it may have jobs of the run.


def survey(run: RunDir, even_if_complete: bool = False) -> Survey:
    return survey_all([run], even_if_complete)[0]


def survey_all(runs: Sequence[RunDir], even_if_complete: bool = False) -> list[Survey]:
    """A complete run may still have jobs: one that repeats a phase, or removes the checkpoints."""
    trackers = [Tracker(run) for run in runs]
    by_scheduler: dict[object, list[Tracker]] = {}
    for each in trackers:
        if even_if_complete or each.history.running or not each.history.complete("read"):
            site = each.run.plan.site  # Its directives may name another cluster.
            by_scheduler.setdefault((site.scheduler, site.directives), []).append(each)
    listings: dict[Tracker, Listing] = {}
    for asked in by_scheduler.values():
        listings |= dict.fromkeys(asked, _listing(asked))
    return [_survey(each, listings.get(each)) for each in trackers]


def _listing(trackers: Sequence[Tracker]) -> Listing:
    known = {job: each.run.path for each in trackers for job in each.known_ids}
    names = [name for each in trackers for name in sorted(each.run.job_names)]
    return trackers[0].run.scheduler.list_jobs(known, names)


def _survey(before: Tracker, listing: Listing | None) -> Survey:
    if listing is None:
        all_are_complete = all(each.is_complete for each in before.history.launches)
        history = before.history if all_are_complete else History.of(before.run)
        return Survey(history, Standings.of(history), [], before.ledger)
    # The records are read again, since a job may have gone on while the scheduler was asked.
    tracker = Tracker(before.run, asked_about=before.known_ids)
    jobs = tracker.jobs(listing)
    history = History.of(before.run, tracker.endings(jobs, listing))
    live_jobs = [job for job in jobs if job.state.may_live]
    # One that was queued by hand leaves no trace until it starts. A copy of a run has no jobs.
    may_have_jobs = not (before.run.is_elsewhere or history.complete("read"))
    gap = listing.gap if may_have_jobs else None
    unasked = gap.detail if gap and gap.reason is Reason.CANNOT_ASK else ""
    return Survey(history, Standings.of(history, jobs), live_jobs, tracker.ledger, unasked)
