"""--wait: polls until a run has ended, or until more waiting cannot help."""

import time
from collections.abc import Sequence
from pathlib import Path

from hpcckpt.errors import Unfinished
from hpcckpt.jobs import Say
from hpcckpt.jobs.poll import Snapshot, poll
from hpcckpt.jobs.submit import Submission
from hpcckpt.records.next_step import stuck_message
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.schedulers.base import SubmitError
from hpcckpt.schedulers.states import Reason

SLOWEST_POLL = 60.0
MOST_FAILED_POLLS = 6


class Watch:
    """Shows each change of state. Raises Unfinished if a job is stuck or the scheduler is down."""

    def __init__(self, folder: Path, say: Say) -> None:
        self._folder, self._say = folder, say
        self._last_shown, self._failed_polls = "", 0
        self._stuck_ids: set[str] = set()

    def show(self, snapshots: Sequence[Snapshot], name: str = "") -> bool:
        """Checks all these runs, and shows the first if it has changed. Returns whether it has."""
        summary = (name and f"{name}: ") + snapshots[0].status.summary
        has_changed, self._last_shown = summary != self._last_shown, summary
        if has_changed:
            self._say(f"{time.strftime('%H:%M:%S')}  {summary}")
        self._check_none_is_stuck(snapshots)
        self._check_scheduler_answers(snapshots)
        return has_changed

    def _check_none_is_stuck(self, snapshots: Sequence[Snapshot]) -> None:
        stuck = [phase for each in snapshots if (phase := each.status.stuck_phase)]
        for phase in stuck:
            if phase.job_id in self._stuck_ids:  # It takes two polls, since a hold may be brief.
                raise Unfinished(stuck_message(phase, self._folder))
        self._stuck_ids = {phase.job_id for phase in stuck}

    def _check_scheduler_answers(self, snapshots: Sequence[Snapshot]) -> None:
        jobs = [job.status for each in snapshots for job in each.live_jobs]
        errors = [job.detail for job in jobs if job.reason in (Reason.NO_ANSWER, Reason.CANNOT_ASK)]
        running = [launch for each in snapshots for launch in each.records.running]
        is_at_work = any(not each.record.is_overdue for each in running)
        self._failed_polls = self._failed_polls + 1 if errors and not is_at_work else 0
        if self._failed_polls > MOST_FAILED_POLLS:
            raise Unfinished(
                f"the scheduler does not answer ({errors[0]}). Try hpcckpt status later."
            )


def until_states_are_known(run: RunDir, say: Say) -> Snapshot:
    """Polls until it is clear what the run lacks, or one of its launches is seen running."""
    pause, watch = 1.0, Watch(run.path, say)
    while True:
        snapshot = poll(run)
        if snapshot.records.running or not snapshot.status.is_unknown:
            return snapshot
        watch.show([snapshot])
        sleep_until_records_change(run, pause)
        pause = min(pause * 1.5, SLOWEST_POLL)


def wait(run: RunDir, say: Say, read_is_queued: bool) -> None:
    """Returns when the run has ended. It queues a missing read, but repeats no failed phase."""
    pause, refusals, watch = 1.0, 0, Watch(run.path, say)
    while True:
        snapshot = poll(run)
        status = snapshot.status
        if status.write.failed or status.read.done or (read_is_queued and not status.live):
            return
        has_changed = watch.show([snapshot])
        if not (read_is_queued or status.is_unknown) and (status.write.done or has_changed):
            try:
                Submission(run, say).queue_missing(snapshot, read_only=True)
                read_is_queued, pause = True, 1.0
            except (Unfinished, SubmitError) as error:
                # The finished write job can hold its place in the queue a little longer.
                if status.write.done and (refusals := refusals + 1) > MOST_FAILED_POLLS:
                    raise Unfinished(f"the read job could not be queued: {error}") from None
        sleep_until_records_change(run, pause)
        pause = min(pause * 1.5, SLOWEST_POLL)


def sleep_until_records_change(run: RunDir, seconds: float) -> None:
    """Wakes early when a launch starts or ends. Watching files costs the scheduler nothing."""

    def statuses() -> list[str]:
        return [each.record.status for each in RunRecords.of(run).launches]

    before, deadline = statuses(), time.monotonic() + seconds
    while time.monotonic() < deadline and statuses() == before:
        time.sleep(1)
