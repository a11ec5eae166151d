"""Queues what a run still lacks, and waits for it."""

import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from hpcckpt.errors import Failure, InputError
from hpcckpt.jobs.avoid_writers import avoidable_writers
from hpcckpt.jobs.ledger import Ledger, Queued
from hpcckpt.jobs.survey import survey
from hpcckpt.plan.plan import Script
from hpcckpt.records.folder import CheckpointFolder
from hpcckpt.records.history import History
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.standing import Progress, Standing, Standings
from hpcckpt.schedulers.base import NoAnswer, Refused, Waits
from hpcckpt.storage.locks import exclusively

Say = Callable[[str], None]
Behind = Sequence[str] | None  # In a study: the jobs of its other runs, which must end first.
SLOWEST_POLL = 60.0
MOST_FAILED_POLLS = 6
_PAUSES_WHILE_ENDING = (1, 2, 3, 4, 5, 10, 15)  # Slurm gives a job 30 s to end, and PBS 10 s.


class Unfinished(Failure):
    exit_code = 3


class StillEnding(Failure):
    """Unlike after Unfinished, there is no job that --wait could wait for."""

    exit_code = 3


def lines_to_type(run: RunDir) -> list[str]:
    return run.scheduler.by_hand(*run.scripts_to_type())


def submit_missing(run: RunDir, say: Say, read_only: bool = False, behind: Behind = None) -> bool:
    """False if both phases have run already.

    Raises Refused if nothing could be queued, and Unfinished if only the write could.
    """
    if run.is_elsewhere:
        raise InputError(
            f"this run was rendered in {run.plan.settings.run_dir}, and its scripts point there. "
            "Submit that folder, or render a new run."
        )
    with exclusively(run.path / ".submit.lock") as free:
        if not free:
            raise Unfinished(f"another hpcckpt is submitting {run.path} right now.")
        write, read = survey(run).standings if read_only else _after_ending_jobs(run, say)
        if write.is_ending:
            raise Unfinished(f"write job {write.job_id} is {write.detail}.")
        if write.in_doubt or read.in_doubt:
            raise Unfinished(
                f"nothing was submitted, since the scheduler does not say whether this run's jobs "
                f"live ({(write if write.in_doubt else read).detail}). Try again later."
            )
        if read.done:
            return False
        if not read_only and not read.live:
            _tell_of_ignored_variables(run, say)
        if write.done or write.live:
            _submit_read(run, say, write, read, behind, check=not read_only)
        elif not read_only:
            _submit_both(run, say, read, behind)
        return True


def _after_ending_jobs(run: RunDir, say: Say) -> Standings:
    """Waits for jobs that are on their way out: a read that is queued behind one never runs."""
    pauses = list(_PAUSES_WHILE_ENDING)
    while True:
        standings = survey(run).standings
        ending = next((each for each in standings if each.is_ending), None)
        if ending is None:
            return standings
        what = f"{ending.phase} job {ending.job_id} is {ending.detail}"
        if not pauses:
            raise StillEnding(f"nothing was submitted: {what}. Try again when it has ended.")
        if len(pauses) == len(_PAUSES_WHILE_ENDING):
            say(f"The {what}. Waiting for it, up to {sum(pauses)} s.")
        time.sleep(pauses.pop(0))


def _tell_of_ignored_variables(run: RunDir, say: Say) -> None:
    if ignored := run.scheduler.ignored_variables(run.script(run.plan.script_of("write"))):
        say(
            f"Warning: ignoring {', '.join(ignored)}: the scripts decide that. To ask for it, use "
            "an option of hpcckpt, or extra_directives or launcher_args in a profile."
        )


def _check_checkpoints(run: RunDir) -> None:
    series = History.of(run).series
    if run.plan.site.mount or not series:
        return
    if problem := CheckpointFolder(run.plan).read_problem(series.name):
        lines = "".join(f"\n  {line}" for line in lines_to_type(run))
        raise InputError(
            f"nothing was submitted, since {problem}. If only compute nodes see that folder, "
            f"submit read.sh by hand. Otherwise start a new run, or write this one again:{lines}"
        )


def _submit_both(run: RunDir, say: Say, stale_read: Standing, behind: Behind) -> None:
    if stale_read.live and stale_read.job_id:
        run.scheduler.cancel(stale_read.job_id)
        say(f"Cancelled read job {stale_read.job_id}, whose write has failed.")
    job_id = _submit(run, say, run.plan.script_of("write"), None, behind)
    if run.plan.settings.one_job:
        return
    if run.plan.site.is_local:
        if survey(run).standings.write.done:
            _submit(run, say, "read", None, behind)
    else:
        _submit_after_write(run, say, job_id, behind, write_runs=False)


def _submit_read(
    run: RunDir, say: Say, write: Standing, read: Standing, behind: Behind, check: bool
) -> None:
    if read.live:
        say(f"Nothing is missing: the write is {write.progress}, and the read is {read.progress}.")
    elif write.done:
        if check:
            _check_checkpoints(run)
        _submit(run, say, "read", None, behind)
    elif run.plan.site.is_local or not write.job_id:
        raise Unfinished("the write is still running. Submit this run again when it has ended.")
    else:
        write_runs = write.progress is Progress.RUNNING
        _submit_after_write(run, say, write.job_id, behind, write_runs)


def _submit_after_write(
    run: RunDir, say: Say, write_id: str, behind: Behind, write_runs: bool
) -> None:
    queue, when = run.plan.queue, "ended"
    if queue and queue.max_jobs == 1:
        reason = f"queue {queue.target} takes one job at a time"
    elif queue and queue.max_queued == 1 and not write_runs:
        reason, when = f"queue {queue.target} takes one waiting job at a time", "started"
    else:
        try:
            _submit(run, say, "read", write_id, behind)
            return
        except Refused as refusal:
            reason = f"the scheduler refused it ({refusal})"
    raise Unfinished(
        f"write job {write_id} is submitted, but not the read job: {reason}.\n"
        f"Once the write job has {when}, type this (with --wait, it can be typed now):\n"
        f"  hpcckpt submit {shlex.quote(str(run.path))}"
    )


def _submit(run: RunDir, say: Say, script: Script, after: str | None, behind: Behind) -> str:
    # A read that is queued behind its write is moved by the write job, once its nodes are known.
    avoids = script == "read" and run.plan.settings.avoid_writers and not after
    waits = Waits(after, tuple(behind or ()))
    if after and behind is not None and run.scheduler.failure_spreads:
        waits = Waits(None, (after, *behind))  # After a failed write, the read then ends at once.
    try:
        job_id = run.scheduler.submit(
            run.script(script),
            run.job_name(script),
            waits,
            avoidable_writers(run) if avoids else (),
        )
    except Refused as refusal:
        try:
            found = run.scheduler.find(run.job_name(script)) if refusal.may_have_queued else []
        except NoAnswer:
            found = []
        if not found:
            raise
        job_id = found[-1]
    if not run.plan.site.is_local:
        what = "one job for both phases:" if script == "job" else f"the {script} job:"
        say(f"Queued {what} {job_id}" + (f", after {after}" if after else ""))
        ledger = Ledger.load(run)
        ledger.jobs.append(Queued(script, job_id))
        ledger.save(run)
    return job_id


def wait(run: RunDir, say: Say, read_is_queued: bool) -> None:
    """Returns when nothing more will happen. It queues a missing read, but never a second try."""
    pause, failed_polls, last_seen = 1.0, 0, ""
    while True:
        write, read = standings = survey(run).standings
        seen = standings.summary
        if write.failed or (read_is_queued and not write.live and not read.live):
            return
        if seen != last_seen:
            say(f"{time.strftime('%H:%M:%S')}  {seen}")
        elif stuck := next((each for each in (write, read) if each.cannot_start), None):
            # Seen twice, since a scheduler may give such a reason for a moment.
            raise Unfinished(cannot_start(run.path, stuck))
        if not read_is_queued and (write.done or seen != last_seen) and not write.in_doubt:
            try:
                submit_missing(run, say, read_only=True)
                read_is_queued, pause = True, 1.0
            except (Unfinished, Refused) as error:
                # The finished write job can hold its place in the queue a little longer.
                if write.done and (failed_polls := failed_polls + 1) > MOST_FAILED_POLLS:
                    raise Unfinished(f"the read job could not be queued: {error}") from None
        elif any(s.in_doubt and not s.has_started for s in (write, read)):
            if (failed_polls := failed_polls + 1) > MOST_FAILED_POLLS:
                raise Unfinished(
                    f"the scheduler does not answer ({seen}). Try hpcckpt status later."
                )
        else:
            failed_polls = 0
        last_seen = seen
        sleep_until_records_change(run, pause)
        pause = min(pause * 1.5, SLOWEST_POLL)


def cannot_start(folder: Path, standing: Standing) -> str:
    path = shlex.quote(str(folder))
    return (
        f"{standing.phase} job {standing.job_id} cannot start as things stand: {standing.detail}.\n"
        "It stays queued, since that may change, as when a file system or a node comes back.\n"
        f"  To wait again:  hpcckpt submit --wait {path}\n"
        f"  To give up:     hpcckpt cancel {path}"
    )


def sleep_until_records_change(run: RunDir, seconds: float) -> None:
    """Looking at files costs the scheduler nothing."""

    def statuses() -> list[str]:
        return [each.record.status for each in History.of(run).launches]

    before, deadline = statuses(), time.monotonic() + seconds
    while time.monotonic() < deadline and statuses() == before:
        time.sleep(1)
