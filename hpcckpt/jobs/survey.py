"""Asks the scheduler about a run's jobs, and puts its answers beside the run's history."""

import contextlib
import re
from typing import NamedTuple

from hpcckpt.errors import Failure
from hpcckpt.jobs.asker import Asker
from hpcckpt.plan.plan import PHASES
from hpcckpt.records.history import History
from hpcckpt.records.launch import Ending, Launch
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.standing import Job, Progress, Standings


class Survey(NamedTuple):
    history: History
    standings: Standings


def survey(run: RunDir) -> Survey:
    """It also closes records whose job is known to have died."""
    asker = Asker(run)
    abandoned = _close_abandoned(run, asker)
    history = History.of(run, abandoned)
    jobs = {phase: job for phase in PHASES if (job := asker.job_of(phase, history))}
    # Read again: a job may have finished while the scheduler was being asked.
    history = History.of(run, abandoned)
    for job in jobs.values():
        if job.state.out_of_time:
            _blame_walltime(history, job)
    write, read = Standings.of(history, jobs)
    shares_its_job = read.live and read.job_id == write.job_id
    if shares_its_job and write.progress is Progress.RUNNING and not write.is_ending:
        read = read._replace(progress=Progress.HELD, detail="follows the write in the same job")
    return Survey(history, Standings(write, read))


def _blame_walltime(history: History, job: Job) -> None:
    """The ranks see only a signal, the same as after a cancel. This puts the cause on record."""
    own = [each for each in history.launches if each.record.job_id == job.id]
    if not own or own[-1].record.status not in ("failed", "stopped"):
        return
    launch, record = own[-1]
    error, cause = record.error or "", job.state.detail
    if error.startswith(cause):
        return
    if error and not re.search("received SIG|was killed", error):
        cause += f". Before that: {error}"
    ending = Ending(record.status, cause, record.unreadable)
    ending.apply_to(record)
    with contextlib.suppress(OSError, Failure):
        launch.close(ending)


def _close_abandoned(run: RunDir, asker: Asker) -> dict[Launch, Ending]:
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
