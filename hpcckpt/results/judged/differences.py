"""How runs differ: in their settings, their versions and their storage."""

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from hpcckpt.config.settings import KEYS, typed_form
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.statements import Statement

_NOT_WORTH_LISTING = {"run_dir", "timeout", "walltime"}


def differing_settings(runs: Sequence[JudgedRun]) -> dict[str, list[object]]:
    """With the versions and the file system. MLPerf's results have none of our settings."""
    has_mlperf = any(run.measured.mlperf for run in runs)
    tables = [{"workload": r.asked.description} if has_mlperf else _described(r) for r in runs]
    names = dict.fromkeys(name for table in tables for name in table)
    columns: dict[str, list[object]] = {n: [table.get(n) for table in tables] for n in names}
    return {
        name: values
        for name, values in columns.items()
        if name not in _NOT_WORTH_LISTING and any(value != values[0] for value in values)
    }


def _described(run: JudgedRun) -> dict[str, object]:
    settings, machine, storage = run.asked.settings, run.measured.machine, run.measured.storage
    return {
        **run.asked.shared_settings,
        **run.measured.versions,
        "filesystem": storage.type if storage else "",
        "mount": run.measured.mount,
        "checkpoint_folder": settings.checkpoint_folder.replace(settings.run_dir, "RUN"),
        "mount_options": machine.mount_options if machine else "",
        "striping": machine.striping if machine else "",
    }


def shown(name: str, value: object) -> str:
    """A value of `differing_settings`, as it would be typed."""
    return "-" if value in (None, "") else typed_form(name, value) if name in KEYS else str(value)


class Place(NamedTuple):
    site: str
    folder: str


def place_of(run: JudgedRun) -> Place:
    """What was asked for. The default folder, in the run directory, counts as that one's parent."""
    settings = run.asked.settings
    is_default = f"{settings.checkpoint_folder}/".startswith(f"{settings.run_dir}/")
    folder = os.path.dirname(settings.run_dir) if is_default else settings.checkpoint_folder
    return Place(settings.site, folder)


def was_mounted_for(earlier: JudgedRun, later: JudgedRun) -> bool:
    """Whether the later run's folder would be on the earlier one's mount, were it there."""
    before, after, (site, folder) = (
        earlier.measured.storage,
        later.measured.storage,
        place_of(later),
    )
    if not (before and after) or site != place_of(earlier).site:
        return False
    mount = PurePath(before.mount_point)
    is_below = bool(mount.name) and PurePath(folder).is_relative_to(mount)
    return is_below and mount.is_relative_to(after.mount_point)  # Else it has its own.


def storage_change(earlier: JudgedRun, later: JudgedRun) -> Statement | None:
    """If the same folder or mount point of the same site had two file systems."""
    before, after = earlier.measured.storage, later.measured.storage
    is_same_place = place_of(earlier) == place_of(later) or was_mounted_for(earlier, later)
    if not (before and after and is_same_place) or before == after:
        return None
    return Statement(
        "{folder} is on another file system: {after}, where {earlier} had {before}. Is it mounted?",
        folder=place_of(later).folder,
        after=after,
        earlier=earlier.run_dir,
        before=before,
    )
