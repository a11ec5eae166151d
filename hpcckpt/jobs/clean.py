"""Removes a run's checkpoints, when asked to or after a good read."""

import contextlib
import os
import socket

from hpcckpt import text
from hpcckpt.errors import Failure, InputError
from hpcckpt.jobs import Say
from hpcckpt.jobs.jobs_file import JobsFile
from hpcckpt.jobs.poll import Snapshot
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir, command_for
from hpcckpt.records.status import Job
from hpcckpt.schedulers.states import JobState, Reason
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import mount_of
from hpcckpt.storage.locks import exclusively


def clean(snapshot: Snapshot, say: Say) -> None:
    """Removes the checkpoints, unless a job may still need them."""
    run, records = snapshot.run, snapshot.records
    check_owns_checkpoints(run)
    way_out = f"Wait, or first: {command_for('cancel', run.path)}"
    if snapshot.unreachable and os.path.lexists(run.checkpoints.path):
        raise Failure(
            "nothing was removed, since a queued job may need the checkpoints, and the scheduler "
            f"cannot be asked here ({snapshot.unreachable}). Type this on a login node. If you "
            f"know that no job is queued, delete {run.checkpoints.path} yourself."
        )
    # This comes before the lock, since a job that is just starting would fail on finding it held.
    if live := [_describe(job) for job in snapshot.live_jobs]:
        if all(_is_on_its_way_out(job) for job in snapshot.live_jobs):
            way_out = "Try again in a few seconds."
        raise Failure(f"nothing was removed, since {' and '.join(live)}. {way_out}")
    with exclusively(run.launch_lock) as is_free:
        launches = [each.launch for each in RunRecords.of(run).launches]
        has_new_launch = launches != [each.launch for each in records.launches]
        has_new_job = JobsFile.load(run) != snapshot.jobs_file
        if not is_free or has_new_launch or has_new_job or records.running:
            raise Failure(f"nothing was removed, since a job or its ranks are at work. {way_out}")
        _check_they_are_not_elsewhere(records)
        say(remove_checkpoints(run))


def _is_on_its_way_out(job: Job) -> bool:
    return job.status.state is JobState.ENDING or job.status.reason is Reason.CANCELLED


def _describe(job: Job) -> str:
    if job.status.is_unknown:
        return f"it is unknown whether there is a live {job.script} job ({job.status.detail})"
    return f"{job.script} job {job.id.number} is {job.status.state.name.lower()}"


def _check_they_are_not_elsewhere(records: RunRecords) -> None:
    """Checkpoints that are missing here may be on a node's own disk, or on another mount."""
    run, writes = records.run, records.series_writes
    was_removed = records.complete("read") and not run.plan.settings.keep
    if not writes or was_removed or os.path.lexists(run.checkpoints.path) or run.plan.site.mount:
        return
    launch, record = writes[-1]
    hosts = [node.host for node in record.hosts]
    is_shared = kind_of(record.filesystem).remote or socket.gethostname().partition(".")[0] in hosts
    is_seen_here = is_shared and mount_of(run.checkpoints.path).type == record.filesystem.type
    if not (is_seen_here or launch.cleaned_mark.exists()):
        raise Failure(
            f"nothing was removed: this machine does not see {run.checkpoints.path}. The "
            f"checkpoints were written to {record.filesystem.type} on {text.some(hosts)}. "
            f"Type this there: {command_for('clean', run.path)}"
        )


def check_owns_checkpoints(run: RunDir) -> None:
    if not run.owns_checkpoints:
        raise InputError(
            f"nothing was removed: {run.path} may be a copy of the run that was rendered in "
            f"{run.plan.settings.run_dir}. Clean the original, wherever it is now. If this is all "
            f"that is left of it, move it back there, or delete {run.checkpoints.path} yourself."
        )


def remove_checkpoints(run: RunDir) -> str:
    """Returns what it did. The caller must hold the run's launch lock."""
    folder = run.checkpoints
    if run.plan.source:
        return f"This run wrote no checkpoints. It leaves {run.plan.source.path} as it is."
    if not os.path.lexists(folder.path):
        mounted = " It is mounted only in jobs; mount it here first." if run.plan.site.mount else ""
        return f"There is no {folder.path}.{mounted}"
    left = [str(path.relative_to(folder.path)) for path in folder.remove_all()]
    for write in RunRecords.of(run).series_writes:
        with contextlib.suppress(OSError):
            write.launch.cleaned_mark.touch()
    if left:
        return (
            f"Removed the run's checkpoints from {folder.path}. The folder stays, since the run "
            f"did not write {text.some(left)}."
        )
    return f"Removed {folder.path}"
