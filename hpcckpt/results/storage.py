"""Whether two runs measured the same storage."""

import os
from pathlib import PurePath
from typing import NamedTuple

from hpcckpt.results.report import Report


def storage_of(report: Report) -> str:
    """The file system's type, its name on the server if it has one, and where it is mounted.

    A device's name and a server's address are left out, since they change while the storage stays.
    """
    machine = report.machine
    if machine is None:
        return ""
    kind = report.filesystem.partition(" ")[0]
    _, is_remote, export = machine.mount_source.rpartition(":/")
    name = f"{kind} :/{export}" if is_remote else kind
    return f"{name} at {machine.mount_point}" if machine.mount_point else name


class Place(NamedTuple):
    site: str
    folder: str


def place_of(report: Report) -> Place:
    """What was asked for. The default folder, in the run directory, counts as that one's parent."""
    keys = ("site", "checkpoint_folder", "run_dir")
    site, folder, run_dir = (str(report.settings.get(key)) for key in keys)
    return Place(
        site, os.path.dirname(run_dir) if f"{folder}/".startswith(f"{run_dir}/") else folder
    )


def was_mounted_for(earlier: Report, later: Report) -> bool:
    """Whether the later run's folder would be on the earlier one's mount, were it there."""
    site, folder = place_of(later)
    if not (earlier.machine and later.machine) or site != place_of(earlier).site:
        return False
    mount = PurePath(earlier.machine.mount_point)
    is_below = bool(mount.name) and PurePath(folder).is_relative_to(mount)
    return is_below and mount.is_relative_to(later.machine.mount_point)  # Else it has its own.


def storage_change(earlier: Report, later: Report) -> str:
    """A sentence, if the same folder or mount point of the same site had two file systems."""
    before, after = storage_of(earlier), storage_of(later)
    is_same_place = place_of(earlier) == place_of(later) or was_mounted_for(earlier, later)
    if not (before and after and is_same_place) or before == after:
        return ""
    return (
        f"{place_of(later).folder} is on another file system: {after}, where {earlier.run_dir} had "
        f"{before}. Is it mounted?"
    )
