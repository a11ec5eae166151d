"""Asks the scheduler about a run's jobs, and puts its answers beside the run's history."""

import contextlib
from typing import NamedTuple

from hpcckpt.errors import Failure
from hpcckpt.jobs.ledger import Ledger
from hpcckpt.plan.plan import Phase, Script
from hpcckpt.records.history import History
from hpcckpt.records.launch import Ending, Launch
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.standing import Job, Progress, Standings
from hpcckpt.schedulers.base import JobState


class Survey(NamedTuple):
    history: History
    standings: Standings


def survey(run: RunDir) -> Survey:
    """It also closes records whose job is known to have died."""
    asker = _Asker(run)
    abandoned = _close_abandoned(run, asker)
    history = History.of(run, abandoned)
    phases: tuple[Phase, ...] = ("write", "read")
    jobs = {phase: job for phase in phases if (job := asker.job_of(phase, history))}
    # Read again: a job may have finished while the scheduler was being asked.
    history = History.of(run, abandoned)
    write, read = Standings.of(history, jobs)
    if write.progress is Progress.RUNNING and read.live and read.job_id == write.job_id:
        read = read._replace(progress=Progress.HELD, detail="follows the write in the same job")
    return Survey(history, Standings(write, read))


class _Asker:
    """Asks the scheduler about each job only once."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._ledger = run, Ledger.load(run)
        self._jobs: dict[str, Job] = {}

    def job(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            state = self._run.scheduler.query(job_id)
            if job_id in self._ledger.cancelled:
                state = JobState(state.state, state.detail, cancelled=True)
            self._jobs[job_id] = Job(job_id, state)
        return self._jobs[job_id]

    def job_of(self, phase: Phase, history: History) -> Job | None:
        """The phase's live job; failing that, its last one. A complete phase needs none."""
        running = [each for each in history.running if each.record.phase == phase]
        if history.complete(phase) and not running:
            return None
        scripts: set[Script] = {phase, self._run.plan.script_of(phase)}
        queued = [each.job_id for each in self._ledger.jobs if each.script in scripts][-1:]
        launch = running[-1] if running else history.counting(phase)
        recorded = [launch.record.job_id] if launch and launch.record.job_id else []
        used = {each.record.job_id for each in history.launches if each.record.phase == phase}
        # A job that has run this phase already, for an earlier write, is of no interest.
        queued = [job_id for job_id in queued if job_id not in used]
        known = [self.job(job_id) for job_id in queued + recorded]
        if live := _first_live(known):
            return live
        names = map(self._run.job_name, sorted(scripts))
        by_hand = [self.job(each) for name in names for each in self._run.scheduler.find(name)]
        return _first_live(by_hand) or next(iter(known), None)


def _first_live(jobs: list[Job]) -> Job | None:
    return next((job for job in jobs if job.state.state != "ended"), None)


def _close_abandoned(run: RunDir, asker: _Asker) -> dict[Launch, Ending]:
    """A job that was killed outright leaves its record `running`."""
    endings = {}
    for launch, record in History.of(run).running:
        state = asker.job(record.job_id).state if record.job_id else None
        if state and state.state == "ended":
            detail = f" ({state.detail})" if state.detail else ""
            ending = Ending(
                "failed", f"its job was killed, or had no room to record its end{detail}"
            )
            endings[launch] = ending
            with contextlib.suppress(OSError, Failure):
                if launch.claim_ending(ending):
                    launch.close(ending)
    return endings
