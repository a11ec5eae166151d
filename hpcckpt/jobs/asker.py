"""Asks the scheduler which jobs are a run's, and how they stand."""

import contextlib
import re

from hpcckpt import text
from hpcckpt.jobs.ledger import Ledger
from hpcckpt.plan.plan import Phase, Script
from hpcckpt.records.history import History
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.standing import Job
from hpcckpt.schedulers.base import JobState, NoAnswer


class Asker:
    """Asks about each job only once. A job is the run's only if its id and its name say so."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._ledger = run, Ledger.load(run)
        self._jobs: dict[str, Job] = {}

    def job(self, job_id: str) -> Job:
        if job_id not in self._jobs:
            self._jobs[job_id] = Job(job_id, self._state_of(job_id))
        return self._jobs[job_id]

    def _state_of(self, job_id: str) -> JobState:
        state = self._run.scheduler.query(job_id)
        if state.name is not None and state.name not in self._names_of(job_id):
            state = JobState("ended", "it is gone, and another job has its id")
        if job_id in self._ledger.cancelled:
            return state._replace(cancelled=True)
        is_forgotten = state.state == "ended" and state.name is None
        if state.out_of_time or (is_forgotten and self._log_says_out_of_time(job_id)):
            limit = text.clock(self._run.plan.settings.walltime)
            detail = f"walltime exceeded ({limit}). Start a new run with a longer --walltime"
            return state._replace(detail=detail, out_of_time=True)
        return state

    def _names_of(self, job_id: str) -> set[str]:
        """The run's own names, and that of any job in which a launch of it is running."""
        names = self._run.job_names
        for launch, record in History.of(self._run).running:
            if record.job_id == job_id:
                with contextlib.suppress(OSError):
                    names.update((launch.path / "job-name").read_text(errors="replace").split("\n"))
        return names

    def _log_says_out_of_time(self, job_id: str) -> bool:
        """Only of a job that ran: until then, the log may be that of an earlier job."""
        line = self._run.scheduler.out_of_time_in_log.replace("{id}", re.escape(job_id))
        ran = [record for _, record in History.of(self._run).launches if record.job_id == job_id]
        if not line or not ran:
            return False
        queued = [each.script for each in self._ledger.jobs if each.job_id == job_id]
        log = self._run.scheduler_log(
            queued[-1] if queued else self._run.plan.script_of(ran[0].phase)
        )
        try:
            return bool(re.search(line, log.read_text(errors="replace")))
        except OSError:
            return False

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
        try:
            by_hand = [self.job(each) for name in names for each in self._run.scheduler.find(name)]
        except NoAnswer as silence:
            # A run that shows no sign of use may have been rendered this very moment.
            is_in_use = self._ledger.jobs or history.launches
            by_hand = [Job("", JobState("unknown", str(silence)))] if is_in_use else []
        return _first_live(by_hand) or next(iter(known), None)


def _first_live(jobs: list[Job]) -> Job | None:
    return next((job for job in jobs if job.state.state != "ended"), None)
