"""--wait: polls until nothing more will happen, or until waiting cannot help."""

import time
from collections.abc import Sequence
from pathlib import Path

from hpcckpt.jobs.poll import Snapshot, poll
from hpcckpt.jobs.submit import Say, Submission, Unfinished
from hpcckpt.records.next_step import stuck_phase, what_holds_it
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.schedulers.base import Refused
from hpcckpt.schedulers.states import Reason

SLOWEST_POLL = 60.0
MOST_FAILED_POLLS = 6


class Watch:
    """Shows each change of state, and raises Unfinished where more waiting is of no use."""

    def __init__(self, folder: Path, say: Say) -> None:
        self._folder, self._say = folder, say
        self._last_seen, self._silent_polls = "", 0
        self._stuck: set[str] = set()

    def has_changed(self, seen: Snapshot, name: str = "", others: Sequence[Snapshot] = ()) -> bool:
        """Only `seen` is shown. The `others` are a study's live runs, which are waited for too."""
        summary = (name and f"{name}: ") + seen.status.summary
        has_changed, self._last_seen = summary != self._last_seen, summary
        if has_changed:
            self._say(f"{time.strftime('%H:%M:%S')}  {summary}")
        self._check_none_is_stuck([seen, *others])
        self._check_scheduler_answers([seen, *others])
        return has_changed

    def _check_none_is_stuck(self, snapshots: Sequence[Snapshot]) -> None:
        stuck = [phase for each in snapshots if (phase := stuck_phase(each.status))]
        for phase in stuck:
            if phase.job_id in self._stuck:  # Twice, since it may last only a moment.
                raise Unfinished(what_holds_it(phase, self._folder))
        self._stuck = {phase.job_id for phase in stuck}

    def _check_scheduler_answers(self, snapshots: Sequence[Snapshot]) -> None:
        states = [job.state for each in snapshots for job in each.live_jobs]
        silences = [s.detail for s in states if s.reason in (Reason.NO_ANSWER, Reason.CANNOT_ASK)]
        running = [launch for each in snapshots for launch in each.records.running]
        is_at_work = any(not each.record.is_overdue for each in running)
        self._silent_polls = self._silent_polls + 1 if silences and not is_at_work else 0
        if self._silent_polls > MOST_FAILED_POLLS:
            raise Unfinished(
                f"the scheduler does not answer ({silences[0]}). Try hpcckpt status later."
            )


def until_states_are_known(run: RunDir, say: Say) -> Snapshot:
    """Or until a launch is seen at work. Before that, nobody can say what the run lacks."""
    pause, watch = 1.0, Watch(run.path, say)
    while True:
        seen = poll(run)
        if seen.records.running or not any(each.in_doubt for each in seen.status):
            return seen
        watch.has_changed(seen)
        sleep_until_records_change(run, pause)
        pause = min(pause * 1.5, SLOWEST_POLL)


def wait(run: RunDir, say: Say, read_is_queued: bool) -> None:
    """It queues a missing read, but never a second try."""
    pause, refusals, watch = 1.0, 0, Watch(run.path, say)
    while True:
        seen = poll(run)
        write, read = seen.status
        if write.failed or read.done or (read_is_queued and not write.live and not read.live):
            return
        has_changed = watch.has_changed(seen)
        if (
            not read_is_queued
            and (write.done or has_changed)
            and not (write.in_doubt or read.in_doubt)
        ):
            try:
                Submission(run, say).queue_missing(seen, read_only=True)
                read_is_queued, pause = True, 1.0
            except (Unfinished, Refused) as error:
                # The finished write job can hold its place in the queue a little longer.
                if write.done and (refusals := refusals + 1) > MOST_FAILED_POLLS:
                    raise Unfinished(f"the read job could not be queued: {error}") from None
        sleep_until_records_change(run, pause)
        pause = min(pause * 1.5, SLOWEST_POLL)


def sleep_until_records_change(run: RunDir, seconds: float) -> None:
    """Looking at files costs the scheduler nothing."""

    def statuses() -> list[str]:
        return [each.record.status for each in RunRecords.of(run).launches]

    before, deadline = statuses(), time.monotonic() + seconds
    while time.monotonic() < deadline and statuses() == before:
        time.sleep(1)
