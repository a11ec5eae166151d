"""What the login node can know before a job waits in the queue. `doctor` shows the same checks."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import psutil

from hpcckpt import text
from hpcckpt.errors import InputError
from hpcckpt.jobs.interpreter import check_interpreter
from hpcckpt.jobs.launchers import bundled_mpiexec, find_launcher
from hpcckpt.plan import estimates, space
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.refusals import check_cold_is_provable, check_memory, lock_problem
from hpcckpt.records.rundir import RunDir
from hpcckpt.schedulers.base import Demand
from hpcckpt.schedulers.launchers import LAUNCHERS
from hpcckpt.storage.filesystems import lustre
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import mount_of, nearest_existing
from hpcckpt.storage.filesystems.room import free_room


def checks(plan: Plan, thorough: bool = False) -> dict[str, Callable[[], str]]:
    """Each says what it found, or raises InputError."""
    return {
        "commands": lambda: _commands(plan),
        "python": lambda: check_interpreter(plan, really_import=thorough),
        "folder": lambda: _folder(plan),
        "space": lambda: _space(plan),
        "limits": lambda: _limits(plan),
    }


def warnings(plan: Plan) -> dict[str, str]:
    """What may spoil the run, but is not certain enough to refuse it."""
    found = {"mpi": _shadowed_mpi(plan), "cache": _read_on_the_writer(plan)}
    return {name: warning for name, warning in found.items() if warning}


def _shadowed_mpi(plan: Plan) -> str | None:
    bundled, launcher = bundled_mpiexec(plan), LAUNCHERS.get(plan.site.launcher)
    if bundled and launcher and launcher.needs_its_own_mpi:
        return (
            f"{bundled.parent} has an MPI of its own, which may not start under {plan.site.name}'s "
            "launcher. Install hpcckpt there without the `local` extra."
        )
    return None


def _read_on_the_writer(plan: Plan) -> str | None:
    """A lone node has no other to swap shards with, so only eviction could make its read cold."""
    site, settings = plan.site, plan.settings
    buffered = " or ".join(sorted({spec.name for spec in plan.specs if not spec.uses_o_direct}))
    if not buffered or plan.write.nodes > 1 or settings.avoid_writers or site.mount:
        return None
    filesystem = kind_of(mount_of(Path(settings.checkpoint_folder)))
    if not filesystem.own_cache:
        return None
    if site.is_local or not filesystem.remote:
        cure = "Give a --checkpoint-folder on another file system"
    elif site.traits.can_exclude_nodes and not settings.one_job:
        cure = "Add --avoid-writers, or write from 2 nodes or more"
    else:
        cure = "Write from 2 nodes or more"
    return (
        f"{filesystem.name} has a cache that cannot be emptied. If the one node that writes also "
        f"reads, a read by {buffered} is warm, and the run is invalid. {cure}."
    )


def _commands(plan: Plan) -> str:
    needed = list(plan.site.traits.commands)
    if plan.settings.stripe_count or plan.settings.stripe_size:
        needed.append(lustre.COMMAND)
    if missing := [command for command in needed if not shutil.which(command)]:
        raise InputError(
            f"{' and '.join(missing)} not found. Is this a login node of site {plan.site.name}? "
            "hpcckpt render writes the scripts anywhere."
        )
    launcher = find_launcher(plan)
    return f"{', '.join(needed)}; launcher {launcher.command} ({launcher.family})"


def _folder(plan: Plan) -> str:
    folder, expected = Path(plan.settings.checkpoint_folder), plan.settings.expect_filesystem
    if plan.site.mount:
        return f"{folder} is mounted only in jobs, and checked there"
    existing, mount = nearest_existing(folder), mount_of(folder)
    if expected and not mount.is_a(expected):
        raise InputError(
            f"{folder} would be on {mount.type}, not on {expected} ({existing} is as much of it as "
            "exists). Check --account, or give --checkpoint-folder."
        )
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{existing} is not a folder that you may write in. Give another one.")
    check_cold_is_provable(plan, kind_of(mount))
    if problem := lock_problem(plan, existing):
        raise InputError(problem)
    locks = ", and takes locks" if any(spec.needs_file_locks for spec in plan.specs) else ""
    return f"{folder} is on {mount.type}, writable{locks}"


def _space(plan: Plan) -> str:
    if plan.site.mount:
        return "checked in the job"
    existing = nearest_existing(Path(plan.settings.checkpoint_folder))
    rooms = [free_room(existing), *lustre.quotas(existing)]
    if problem := space.shortage(plan, rooms, existing):
        raise InputError(problem)
    return space.describe(plan, rooms)


def _limits(plan: Plan) -> str:
    site, walltime = plan.site, plan.settings.walltime  # It is unset in a plan that was refused.
    if site.is_local:
        check_memory(plan, psutil.virtual_memory().available, "this machine has only")
    demand = Demand(
        queue=plan.queue.target if plan.queue else "",
        nodes=max(plan.write.nodes, plan.read.nodes),
        walltime=walltime,
        node_memory=estimates.node_memory(plan),
    )
    if not site.queues and site.queue_option == "partition":  # Else the profile has the limits.
        RunDir(Path(plan.settings.run_dir), plan).scheduler.check_limits(demand)
    found = [f"about {text.size(demand.node_memory)} of memory a node"]
    if demand.queue:
        found.append(f"queue {demand.queue}")
    if walltime:
        found.append(f"walltime {text.clock(walltime)}")
    return ", ".join(found)
