"""Rank 0's look at the checkpoint folder before any timing.

Each write launch that starts afresh begins a series of checkpoints under its own name, so no
file name is ever used twice and no node can hold a stale copy.
"""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import Failure
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.refusals import lock_problem
from hpcckpt.plan.space import shortage
from hpcckpt.records.checkpoint_folder import CheckpointFolder, SourceFolder
from hpcckpt.records.launch import Launch
from hpcckpt.records.metadata import Metadata
from hpcckpt.records.run_records import RunRecords, Series
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import Mount, mount_of
from hpcckpt.storage.filesystems.room import free_room

# A network file system may show another node's changes late: NFS by up to a minute.
LONGEST_LAG = 60.0
_USUAL_LAG = 5.0


class OpenedSeries(NamedTuple):
    """The series that a launch will write or read."""

    series: Series
    fsynced: bool = False  # Of the saves so far.
    striping: str = ""
    superseded: frozenset[str] = frozenset()  # Earlier series, which the write removes.


def open_for_writing(records: RunRecords, launch: Launch, folder: CheckpointFolder) -> OpenedSeries:
    plan = records.run.plan
    mount = check_filesystem(plan, folder)
    folder.claim()
    if problem := lock_problem(plan, folder.path):
        raise Failure(problem)

    resumed = _resumable(records, folder)
    series = resumed or Series(launch.name)
    kept = records.complete_series_names if plan.settings.keep else set()
    superseded = records.series_names - kept - {series.name}
    if not resumed:
        _check_room(plan, folder, superseded)
    return OpenedSeries(
        series,
        fsynced=resumed is not None and records.was_fsynced,
        striping=kind_of(mount).stripe(folder.path, plan.settings.striping),
        superseded=frozenset(superseded),
    )


def leftovers(plan: Plan, folder: CheckpointFolder, opened: OpenedSeries) -> list[Path]:
    """Makes the series' folders, and lists what must go before the first save."""
    series = opened.series
    for variant in range(len(plan.variants)):
        folder.variant(series.name, variant).mkdir(parents=True, exist_ok=True)
    found = [path for name in (*opened.superseded, series.name) for path in folder.on_disk(name)]
    # A checkpoint that was cut short, or that has no timing on record, is written again.
    kept = {folder.checkpoint(series.name, checkpoint) for checkpoint in series.kept(plan)}
    return [path for path in found if path not in kept]


def wait_for_the_write(run: RunDir) -> None:
    """Gives the write's last record a bounded time to become visible on this node."""
    started = time.monotonic()
    while True:
        records = RunRecords.of(run)
        may_be_ending = records.damaged or any(r.record.phase == "write" for r in records.running)
        patience = LONGEST_LAG if may_be_ending else _USUAL_LAG
        if records.complete("write") or time.monotonic() - started > patience:
            return
        time.sleep(0.5)


def open_source(records: RunRecords, folder: SourceFolder) -> OpenedSeries:
    plan, series = records.run.plan, records.series
    assert plan.source and series
    check_filesystem(plan, folder)
    if problem := folder.read_problem(series.name, plan.kept_of(series.last)):
        raise Failure(f"{problem}, so there is nothing to read.")
    return OpenedSeries(series, striping=plan.source.striping)


def launches_of_source(plan: Plan) -> list[Metadata]:
    """Those that handled the checkpoints of the run that is restored, as far as they are known."""
    with contextlib.suppress(Failure, OSError):
        if plan.source and plan.source.run_dir:
            return [
                each.record for each in RunRecords.of(RunDir.open(plan.source.run_dir)).in_series
            ]
    return []


def open_for_reading(records: RunRecords, folder: CheckpointFolder) -> OpenedSeries:
    write, series = records.write, records.series
    if write is None and records.foreign:
        other_run = records.foreign[-1].record.run_id
        raise Failure(f"the write record belongs to run {other_run}, not to this one.")
    if not (series and records.complete("write")):
        state = f"has status {write.record.status!r}" if write else "has left no readable record"
        raise Failure(f"the write job did not finish (it {state}), so there is nothing to read.")
    check_filesystem(records.run.plan, folder)
    deadline = time.monotonic() + _USUAL_LAG
    numbers = records.run.plan.kept_of(series.last)
    while problem := folder.read_problem(series.name, numbers):
        if not folder.is_ours() or time.monotonic() > deadline:
            raise Failure(
                f"{problem}. A good read removes them unless the run has --keep; otherwise, is the "
                "folder shared between nodes? Run write.sh again."
            )
        time.sleep(0.5)
    return OpenedSeries(series, records.was_fsynced, write.record.striping if write else "")


def check_filesystem(plan: Plan, folder: CheckpointFolder | SourceFolder) -> Mount:
    mount, expected = mount_of(folder.path), plan.settings.expect_filesystem
    if expected and not mount.is_a(expected):
        raise Failure(
            f"{folder.path.parent} is on {mount.type} on {os.uname().nodename}, not on {expected}, "
            "so the run would measure the wrong storage. Did a mount fail?"
        )
    return mount


def _resumable(records: RunRecords, folder: CheckpointFolder) -> Series | None:
    write, series = records.write, records.series
    if not (write and series and write.record.status == "stopped"):
        return None
    was_cleaned = not (folder.path / series.name).exists()
    return None if was_cleaned else series


def _check_room(plan: Plan, folder: CheckpointFolder, superseded: set[str]) -> None:
    room = free_room(folder.path)
    if shortage(plan, [room], folder.path.parent):  # Only then is it worth walking through these.
        going = [path for name in superseded for path in (folder.path / name).rglob("*")]
        if room.bytes is not None:
            room = room._replace(bytes=room.bytes + sum(path.lstat().st_size for path in going))
        if room.files is not None:
            room = room._replace(files=room.files + len(going))
    if problem := shortage(plan, [room], folder.path.parent):
        raise Failure(problem)
