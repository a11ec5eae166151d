"""How runs differ: in their settings, their versions and their storage."""

import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from hpcckpt.config.settings import KEYS, typed_form
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.results.judged.statements import Statement
from hpcckpt.text import printable

_NOT_WORTH_LISTING = {"run_dir", "timeout", "walltime"}
# These come first, since the size and the read job's shape may only follow from them.
_NAMING_ORDER = ["label", "nodes", "ranks_per_node", "size_per_node", *KEYS]
_LONGEST_NAME = 32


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
    changed = {name: " then ".join(both) for name, both in run.measured.changed_versions.items()}
    versions = {**run.measured.versions, **changed}
    return {
        **run.asked.shared_settings,
        # `python` is both a setting and a package.
        **{f"{name}_version" if name in KEYS else name: each for name, each in versions.items()},
        "filesystem": storage.type if storage else "",
        "mount": run.measured.mount,
        "checkpoint_folder": settings.checkpoint_folder.replace(settings.run_dir, "RUN"),
        "mount_options": machine.mount_options if machine else "",
        "striping": machine.striping if machine else "",
    }


def shown(name: str, value: object) -> str:
    """A value of `differing_settings`, as it would be typed."""
    return "-" if value in (None, "") else typed_form(name, value) if name in KEYS else str(value)


def names_of(runs: Sequence[JudgedRun], differences: dict[str, list[object]]) -> list[str]:
    """By the fewest settings that tell the runs apart; failing that, by their folders."""
    names = [""] * len(runs)
    for key in sorted(differences.keys() & KEYS.keys(), key=_NAMING_ORDER.index):
        words = [shown(key, value) for value in differences[key]]
        words = words if key == "label" else [f"{key}={word}" for word in words]
        longer = [f"{name} {word}".strip() for name, word in zip(names, words, strict=True)]
        if len(set(longer)) > len(set(names)) and max(map(len, longer)) <= _LONGEST_NAME:
            names = longer
    return names if len(set(names)) == len(runs) else folder_names([run.run_dir for run in runs])


def folder_names(paths: Sequence[str]) -> list[str]:
    """Without the start that they have in common."""
    common = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    return [printable(os.path.relpath(path, common)) for path in paths]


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
