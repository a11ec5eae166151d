"""How runs differ: in their settings, their versions and their storage."""

import os
from collections.abc import Sequence, Set
from pathlib import PurePath
from typing import NamedTuple

from hpcckpt.config.settings import KEYS, typed_form
from hpcckpt.results.judged.run import JudgedRun
from hpcckpt.text import printable

_NOT_WORTH_LISTING = {"run_dir", "timeout", "walltime"}
# These come first, since the size and the read job's shape may only follow from them.
_NAMING_ORDER = ["label", "nodes", "ranks_per_node", "size_per_node", *KEYS]
_LONGEST_NAME = 32
# Runs of different node counts may differ in these too, and still lie on one curve.
_WITH_THE_NODES = {"nodes", "read_nodes", "size", "size_per_node", "replicas", "checkpoints"}
_WITH_THE_NODES |= {"queue", "account", "nodelist", "exclude", "reservation", "label", "engine"}
_WITH_THE_NODES |= {"keep", "keep_last", "min_write", "min_read", "mtbf", "checkpoint_folder"}
_WITH_THE_NODES |= {"time_budget", "max_stall", "server_cache"}

Differences = dict[str, list[object]]  # Each run's value, by the name of what differs.


def differing_settings(runs: Sequence[JudgedRun], ignoring: Set[str] = frozenset()) -> Differences:
    """Versions and the file system count too. With MLPerf's results, only the workload does."""
    has_mlperf = any(run.measured.mlperf for run in runs)
    tables = [{"workload": r.asked.description} if has_mlperf else _described(r) for r in runs]
    ignored = _NOT_WORTH_LISTING | ignoring
    names = dict.fromkeys(name for table in tables for name in table if name not in ignored)
    columns: Differences = {name: [table.get(name) for table in tables] for name in names}
    return {name: values for name, values in columns.items() if any(v != values[0] for v in values)}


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
    is_unset = value in (None, "") or (value == 0 and name in ("size", "size_per_node"))
    return "-" if is_unset else typed_form(name, value) if name in KEYS else str(value)


def names_of(runs: Sequence[JudgedRun], differences: Differences) -> list[str]:
    """Names the runs by the fewest settings that tell them apart, or else by their folders."""
    names = [""] * len(runs)
    for key in sorted(differences.keys() & KEYS.keys(), key=_NAMING_ORDER.index):
        words = [shown(key, value) for value in differences[key]]
        words = words if key == "label" else [f"{key}={word}" for word in words]
        longer = [f"{name} {word}".strip() for name, word in zip(names, words, strict=True)]
        if len(set(longer)) > len(set(names)) and max(map(len, longer)) <= _LONGEST_NAME:
            names = longer
    return names if len(set(names)) == len(runs) else folder_names([run.run_dir for run in runs])


def curve_groups(runs: Sequence[JudgedRun], differences: Differences) -> list[str]:
    """For each run, the settings that keep it off the other runs' scaling curves."""
    names = [n for n in differences if n in {*KEYS, "filesystem", "striping"} - _WITH_THE_NODES]
    return [
        " ".join(f"{name}={shown(name, differences[name][index])}" for name in names)
        for index in range(len(runs))
    ]


def folder_names(paths: Sequence[str]) -> list[str]:
    """The paths, without the start that they have in common."""
    common = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    return [printable(os.path.relpath(path, common)) for path in paths]


class Place(NamedTuple):
    site: str
    folder: str


def place_of(run: JudgedRun) -> Place:
    """Where it was asked to write. For the default folder, that is the run directory's parent."""
    settings = run.asked.settings
    is_default = f"{settings.checkpoint_folder}/".startswith(f"{settings.run_dir}/")
    folder = os.path.dirname(settings.run_dir) if is_default else settings.checkpoint_folder
    return Place(settings.site, folder)


def was_mounted_for(earlier: JudgedRun, later: JudgedRun) -> bool:
    """Whether the later run's folder would be on the earlier run's mount, if that were mounted."""
    before, after = earlier.measured.storage, later.measured.storage
    site, folder = place_of(later)
    if not (before and after) or site != place_of(earlier).site:
        return False
    mount = PurePath(before.mount_point)
    is_below = bool(mount.name) and PurePath(folder).is_relative_to(mount)
    return is_below and mount.is_relative_to(after.mount_point)  # Else it has a deeper mount.


def storage_change(earlier: JudgedRun, later: JudgedRun) -> str:
    """Says so if the two runs found different file systems in the same place. Else it is empty."""
    before, after = earlier.measured.storage, later.measured.storage
    is_same_place = place_of(earlier) == place_of(later) or was_mounted_for(earlier, later)
    if not (before and after and is_same_place) or before == after:
        return ""
    return (
        f"{place_of(later).folder} is on another file system: {after}, where {earlier.run_dir} "
        f"had {before}. Is it mounted?"
    )
