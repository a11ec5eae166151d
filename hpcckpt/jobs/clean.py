"""Removes a run's checkpoints, when asked to or after a good read."""

import contextlib
import os
import shlex
import socket

from hpcckpt import text
from hpcckpt.errors import Failure, InputError
from hpcckpt.jobs.jobs_file import JobsFile
from hpcckpt.jobs.poll import Snapshot
from hpcckpt.jobs.submit import Say
from hpcckpt.records.launch import Launch
from hpcckpt.records.run_records import RunRecords
from hpcckpt.records.rundir import RunDir
from hpcckpt.records.status import Job
from hpcckpt.schedulers.states import State
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import mount_of
from hpcckpt.storage.locks import exclusively


def clean(seen: Snapshot, say: Say) -> None:
    run = seen.records.run
    check_owns_checkpoints(run)
    way_out = f"Wait, or first: hpcckpt cancel {shlex.quote(str(run.path))}"
    if seen.unasked and os.path.lexists(run.checkpoints.path):
        raise Failure(
            "nothing was removed, since a queued job may need the checkpoints, and the scheduler "
            f"cannot be asked here ({seen.unasked}). Type this on a login node. If you know that "
            f"no job is queued, delete {run.checkpoints.path} yourself."
        )
    # Before the lock is taken, since a job that is just starting would fail on finding it held.
    if live := [_describe(job) for job in seen.live_jobs]:
        raise Failure(f"nothing was removed, since {' and '.join(live)}. {way_out}")
    with exclusively(run.launch_lock) as free:
        has_changed = _launches(RunRecords.of(run)) != _launches(seen.records)
        if not free or has_changed or JobsFile.load(run) != seen.jobs_file or seen.records.running:
            raise Failure(f"nothing was removed, since a job or its ranks are at work. {way_out}")
        _check_they_are_not_elsewhere(seen.records)
        say(remove_checkpoints(run))


def _launches(records: RunRecords) -> list[Launch]:
    return [each.launch for each in records.launches]


def _describe(job: Job) -> str:
    if job.state.state is State.UNKNOWN:
        return f"it is unknown whether a {job.script} job lives ({job.state.detail})"
    return f"{job.script} job {job.id.number} is {job.state.state.name.lower()}"


def _check_they_are_not_elsewhere(records: RunRecords) -> None:
    """A folder that is missing here may be on a node's own disk, or on a mount that is not here."""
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
            f"Type this there: hpcckpt clean {shlex.quote(str(run.path))}"
        )


def check_owns_checkpoints(run: RunDir) -> None:
    if not run.owns_checkpoints:
        raise InputError(
            f"nothing was removed: {run.path} may be a copy of the run that was rendered in "
            f"{run.plan.settings.run_dir}. Clean the original, wherever it is now. If this is all "
            f"that is left of it, move it back there, or delete {run.checkpoints.path} yourself."
        )


def remove_checkpoints(run: RunDir) -> str:
    """Says what it did. The caller holds the run's launch lock."""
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
