"""Checks and prepares the checkpoint folder before any timing.

Each write launch that starts afresh begins a series of checkpoints under its own name, so no
file name is ever used twice and no node can hold a stale copy.
"""

import os
import time
from pathlib import Path
from typing import NamedTuple

from hpcckpt.errors import Failure, InputError
from hpcckpt.plan.plan import Phase, Plan
from hpcckpt.plan.refusals import lock_problem
from hpcckpt.plan.space import shortage
from hpcckpt.ranks.parallel_files import remove_in_parallel
from hpcckpt.ranks.watchdog import Watchdog
from hpcckpt.ranks.world import World
from hpcckpt.records.checkpoint_folder import CheckpointFolder, SourceFolder, folder_to_read
from hpcckpt.records.launch import Launch
from hpcckpt.records.run_records import RunRecords, Series
from hpcckpt.records.rundir import RunDir
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import Mount, mount_of
from hpcckpt.storage.filesystems.room import free_room

# A network file system may show another node's changes late: NFS by up to a minute.
LONGEST_LAG = 60.0
_USUAL_LAG = 5.0
NEW_FOLDER_LAG = 10.0  # Until the other nodes see a folder that rank 0 has made.


class OpenedSeries(NamedTuple):
    """The series that a launch will write or read."""

    series: Series
    fsynced: bool = False  # Every save so far was.
    striping: str = ""
    superseded: frozenset[str] = frozenset()  # Earlier series, which the write removes.


def open_series(
    world: World, phase: Phase, records: RunRecords, launch: Launch
) -> tuple[OpenedSeries, Mount]:
    """Rank 0 opens the series, with its `records`. Each node then checks that it sees the same."""
    plan = records.run.plan
    folder = folder_to_read(plan)
    mount = world.run_on_root(lambda: _checked_mount(plan, folder))

    def open_on_root() -> OpenedSeries:
        if isinstance(folder, SourceFolder):
            return _open_source(records, folder)
        if phase == "write":
            return _open_for_writing(records, launch, folder, mount)
        return _open_for_reading(records, folder)

    opened = world.run_on_root(open_on_root)
    if world.is_node_leader:
        _check_shared(plan, folder, mount, world.node.host)
    world.barrier()
    return opened, mount


def prepare_for_writing(plan: Plan, world: World, watchdog: Watchdog, opened: OpenedSeries) -> None:
    """Makes the series' folders, and deletes the checkpoints that the write supersedes or redoes.

    Since it deletes, it must come after every refusal, and after the series is on record.
    """
    folder, name, kept = CheckpointFolder(plan), opened.series.name, opened.series.kept(plan)
    task = f"preparing {folder.path}"
    watchdog.begin_task(task, plan.slow_task_timeout)
    if world.rank == 0 and (lost := folder.missing(name, kept)):
        watchdog.begin_task(task, plan.slow_task_timeout, reading=lost[0])
        path = folder.checkpoint(name, lost[0])
        raise Failure(f"{path} was committed, and is gone. Check the storage.")

    def leftovers() -> list[Path]:
        for variant in range(len(plan.variants)):
            folder.variant(name, variant).mkdir(parents=True, exist_ok=True)
        found = [path for each in (*opened.superseded, name) for path in folder.on_disk(each)]
        # A checkpoint that was cut short, or that has no timing on record, is written again.
        complete = {folder.checkpoint(name, checkpoint) for checkpoint in kept}
        return [path for path in found if path not in complete]

    remove_in_parallel(world, folder, leftovers)
    if world.rank == 0:
        for superseded in opened.superseded:
            folder.remove_empty_folders(superseded)


def wait_for_the_write(run: RunDir) -> None:
    """Gives the write's last record a bounded time to become visible on this node."""
    started = time.monotonic()
    while True:
        records = RunRecords.of(run)
        may_be_ending = records.damaged or any(r.record.phase == "write" for r in records.running)
        limit = LONGEST_LAG if may_be_ending else _USUAL_LAG
        if records.complete("write") or time.monotonic() - started > limit:
            return
        time.sleep(0.5)


def _open_for_writing(
    records: RunRecords, launch: Launch, folder: CheckpointFolder, mount: Mount
) -> OpenedSeries:
    plan = records.run.plan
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


def _open_for_reading(records: RunRecords, folder: CheckpointFolder) -> OpenedSeries:
    write, series = records.write, records.series
    if write is None and records.foreign:
        other_run = records.foreign[-1].record.run_id
        raise Failure(f"the write record belongs to run {other_run}, not to this one.")
    if not (write and series and records.complete("write")):
        state = f"has status {write.record.status!r}" if write else "has left no readable record"
        raise Failure(f"the write job did not finish (it {state}), so there is nothing to read.")
    deadline = time.monotonic() + _USUAL_LAG
    numbers = records.run.plan.kept_of(series.last)
    while problem := folder.read_problem(series.name, numbers):
        if not folder.is_ours() or time.monotonic() > deadline:
            raise Failure(
                f"{problem}. A good read removes them unless the run has --keep; otherwise, is the "
                "folder shared between nodes? Run write.sh again."
            )
        time.sleep(0.5)
    return OpenedSeries(series, records.was_fsynced, write.record.striping)


def _open_source(records: RunRecords, folder: SourceFolder) -> OpenedSeries:
    plan, series = records.run.plan, records.series
    assert plan.source and series
    if problem := folder.read_problem(series.name, plan.kept_of(series.last)):
        raise Failure(f"{problem}, so there is nothing to read.")
    return OpenedSeries(series, striping=plan.source.striping)


def _checked_mount(plan: Plan, folder: CheckpointFolder | SourceFolder) -> Mount:
    mount, expected = mount_of(folder.path), plan.settings.expect_filesystem
    if expected and not mount.is_a(expected):
        raise Failure(
            f"{folder.path.parent} is on {mount.type} on {os.uname().nodename}, not on {expected}, "
            "so the run would measure the wrong storage. Did a mount fail?"
        )
    return mount


def _check_shared(
    plan: Plan, folder: CheckpointFolder | SourceFolder, first: Mount, host: str
) -> None:
    """Checks that this node sees rank 0's folder, and on the same kind of file system."""
    own, deadline = _checked_mount(plan, folder), time.monotonic() + NEW_FOLDER_LAG
    while own.type != first.type or not folder.is_ours():
        if own.type != first.type or time.monotonic() > deadline:
            raise InputError(
                f"{host} does not see the same {folder.path} as the first node (it is on "
                f"{own.type} here, {first.type} there). Start a new run, with a "
                "--checkpoint-folder that all nodes share."
            )
        time.sleep(0.25)


def _resumable(records: RunRecords, folder: CheckpointFolder) -> Series | None:
    write, series = records.write, records.series
    if not (write and series and write.record.status == "stopped"):
        return None
    was_cleaned = not (folder.path / series.name).exists()
    return None if was_cleaned else series


def _check_room(plan: Plan, folder: CheckpointFolder, superseded: set[str]) -> None:
    """The superseded series count as free, since they will be deleted before the first save."""
    room = free_room(folder.path)
    if not shortage(plan, [room], folder.path.parent):  # That spares a walk through them.
        return
    going = [path for name in superseded for path in (folder.path / name).rglob("*")]
    if room.bytes is not None:
        room = room._replace(bytes=room.bytes + sum(path.lstat().st_size for path in going))
    if room.files is not None:
        room = room._replace(files=room.files + len(going))
    if problem := shortage(plan, [room], folder.path.parent):
        raise Failure(problem)
