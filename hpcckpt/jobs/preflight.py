"""The checks on the login node before a job is queued. `submit` and `doctor` both run them."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from hpcckpt import text
from hpcckpt.config.settings import flag
from hpcckpt.errors import InputError, NotChecked
from hpcckpt.jobs.interpreter import Inspection, check_interpreter, inspect_interpreter
from hpcckpt.jobs.launch_command import bundled_mpiexec, check_fits, find_launcher
from hpcckpt.jobs.scripts import scripts
from hpcckpt.parsing.keys import located
from hpcckpt.plan import estimates, space
from hpcckpt.plan.plan import Plan
from hpcckpt.plan.refusals import check_cold_is_provable, check_memory, lock_problem
from hpcckpt.records.rundir import RunDir
from hpcckpt.schedulers.base import JobRequest
from hpcckpt.schedulers.launchers import LAUNCHERS
from hpcckpt.storage.filesystems import striping
from hpcckpt.storage.filesystems.kinds import kind_of
from hpcckpt.storage.filesystems.mounts import mount_of, nearest_existing
from hpcckpt.storage.filesystems.room import free_room


class Doubt(NotChecked):
    """A check is undecided for a reason that may spoil the run. `submit` shows it as a warning."""


def check_before_submitting(runs: Sequence[tuple[str, Plan]]) -> list[str]:
    """Refuses these named runs, or returns warnings. Outside a study, a run's name is empty."""
    inspections: dict[object, Inspection] = {}
    concerned: dict[str, list[str]] = {}
    for name, plan in runs:
        with located(name) if name else contextlib.nullcontext():
            for warning in Checks(RunDir.planned(plan), False, inspections).before_submitting():
                concerned.setdefault(warning, []).append(name)
    if len(runs) > 1:
        _check_room_for_kept([plan for _, plan in runs])
    return [
        warning if len(names) == len(runs) else f"{'; '.join(names)}: {warning}"
        for warning, names in concerned.items()
    ]


class Checks:
    """The checks of one run. Each returns what it found, or raises InputError or NotChecked."""

    def __init__(
        self, run: RunDir, thorough: bool = False, cache: dict[object, Inspection] | None = None
    ) -> None:
        """The runs of a study share a `cache`, since inspecting an interpreter takes seconds."""
        self._run, self._plan, self._thorough = run, run.plan, thorough
        self._inspections = {} if cache is None else cache
        self._existing = nearest_existing(Path(self._plan.settings.checkpoint_folder))
        self._filesystem = kind_of(mount_of(self._existing))
        self._layout: striping.FileLayout = ()  # The checkpoints' layout. `_striping` sets it.

    def by_name(self) -> dict[str, Callable[[], str]]:
        """The checks that apply to this run, in the order in which they must be run."""
        plan = self._plan
        checks = {
            "commands": lambda: _commands(plan),
            "set-up": self._set_up,
            "python": lambda: check_interpreter(plan, self._inspection()),
            "launcher": self._launcher,
            "folder": lambda: _folder(plan),
            "sharing": lambda: _sharing(plan),
            "striping": self._striping,
            "space": self._space,
            "limits": lambda: _limits(self._run),
            "scripts": self._scripts,
        }
        if plan.source:  # It writes nothing, and trying a layout would.
            del checks["striping"], checks["space"]
        elif not (self._filesystem.stripes or any(plan.settings.striping)):
            del checks["striping"]
        return checks

    def before_submitting(self) -> list[str]:
        """Refuses the run, or returns warnings."""
        checks, doubts = self.by_name(), []
        del checks["scripts"]  # Submitting them is that check.
        for name, check in checks.items():
            try:
                check()
            except Doubt as doubt:
                doubts.append(f"{doubt}.")
            except NotChecked:
                continue
            except InputError as error:
                if name != "set-up":  # A line may work only on compute nodes.
                    raise
                doubts.append(str(error))
        return [*self.warnings().values(), *doubts]

    def warnings(self) -> dict[str, str]:
        """What may spoil the run, but is no reason to refuse it. Call this after the checks."""
        found = {"mpi": _shadowed_mpi(self._plan), "cache": _read_on_the_writer(self._plan)}
        found["layout"] = _shared_file_on_one_stripe(self._plan, self._layout)
        return {name: warning for name, warning in found.items() if warning}

    def _inspection(self) -> Inspection:
        plan, site = self._plan, self._plan.site
        key = (plan.settings.python, *plan.packages, *site.setup, *site.environment.items())
        if key not in self._inspections:
            self._inspections[key] = inspect_interpreter(plan, really_import=self._thorough)
        return self._inspections[key]

    def _set_up(self) -> str:
        site = self._plan.site
        if failed := self._inspection().failed_lines:
            lines = "; ".join(f"`{line}` ({said or 'no output'})" for line, said in failed.items())
            raise InputError(
                f"these set-up lines fail here, and one that fails stops a job: {lines}"
            )
        ran = f"{text.count(len(site.setup), 'line')} ran here" if site.setup else "there is none"
        if site.mount:
            raise NotChecked(f"{ran}; the lines that mount the folder run only in jobs")
        return ran

    def _launcher(self) -> str:
        found, report = find_launcher(self._plan), self._inspection().report
        if not (report and report.mpi):
            raise NotChecked("mpi4py's library is unknown")
        check_fits(found, report.mpi)
        if not LAUNCHERS[found.family].libraries:
            raise NotChecked(f"only a job shows whether {found.command} can start mpi4py's library")
        return f"{found.command} ({found.family}) fits mpi4py's library"

    def _striping(self) -> str:
        """Tries the layout on a scratch folder, and on a file in it."""
        filesystem, asked = self._filesystem, self._plan.settings.striping
        if self._plan.site.mount:
            raise NotChecked("it is checked in the job")
        if not any(asked):
            self._layout = filesystem.layout_in(filesystem.stripe(self._existing, asked))
            if not self._layout:
                raise NotChecked("the folder's layout is unknown. The report gives the files' own")
            return f"the folder's own: {striping.describe(self._layout)}"
        try:
            with tempfile.TemporaryDirectory(prefix="hpcckpt-", dir=self._existing) as scratch:
                self._layout = filesystem.layout_in(filesystem.stripe(Path(scratch), asked))
                Path(scratch, "file").touch()
                stored = filesystem.stored_file(Path(scratch, "file"))
        except OSError as error:
            raise InputError(
                f"no file with that layout can be made in {self._existing}: {error.strerror}. "
                "Check the options, and the quota."
            ) from None
        if not (self._layout and stored):
            raise Doubt("the layout could not be tried here, so the files may not get it")
        if missed := striping.departures(stored.layout, asked):
            flags = " and ".join(map(flag, missed))
            raise Doubt(f"a file got {striping.describe(stored.layout)}, whatever {flags} says")
        return striping.describe(stored.layout)

    def _space(self) -> str:
        plan = self._plan
        if plan.site.mount:
            raise NotChecked("it is checked in the job")
        rooms = self._filesystem.rooms(self._existing, self._layout, space.file_sizes(plan))
        if problem := space.shortage(plan, rooms, self._existing):
            raise InputError(problem)
        if doubts := [room.doubt for room in rooms if room.doubt]:
            raise Doubt(f"{space.describe(plan, rooms)}; but {text.some(doubts, 2)}")
        return space.describe(plan, rooms)

    def _scripts(self) -> str:
        """Tries a rendered run's scripts as they are now, or else those that it would get."""
        run = self._run
        if not self._plan.settings.walltime:
            raise NotChecked("there are none without a plan")
        names = list(dict.fromkeys(f"{run.plan.script_of(each)}.sh" for each in run.plan.phases))
        with tempfile.TemporaryDirectory() as scratch:
            folder = run.path
            if not (folder / names[0]).exists():
                folder = Path(scratch)
                for name, script in scripts(run).items():
                    (folder / name).write_text(script)
            verdicts = []
            for name in names:
                with located(name):
                    verdicts.append(f"{name}: {run.scheduler.try_script(folder / name)}")
        return "; ".join(verdicts)


def _check_room_for_kept(plans: Sequence[Plan]) -> None:
    """Under --keep, the checkpoints of all the runs of a study are on disk at once."""
    needed: dict[str, int] = {}
    for plan in plans:
        if plan.settings.keep and not plan.site.mount:
            folder = nearest_existing(Path(plan.settings.checkpoint_folder))
            point, room = mount_of(folder).point, free_room(folder).bytes
            needed[point] = needed.get(point, 0) + estimates.disk(plan)
            if room is not None and needed[point] > room:
                raise InputError(
                    f"with --keep, the runs together need over {text.size(needed[point])}, and "
                    f"{folder} has room for {text.size(room)}. Leave out --keep, or make room."
                )


def _shared_file_on_one_stripe(plan: Plan, layout: striping.FileLayout) -> str | None:
    is_shared = plan.write.ranks > 1 and any(spec.shares_a_file for spec in plan.specs)
    if not (is_shared and striping.is_on_one_stripe(layout, plan.write.padded_bytes)):
        return None
    return (
        f"The shared file would lie on one stripe, so all {plan.write.ranks:,} ranks would wait "
        "for one OST. Give --stripe-count -1 to spread it over all of them."
    )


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
    if not buffered or plan.source or plan.write.nodes > 1 or settings.avoid_writers or site.mount:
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
    needed = plan.site.traits.commands
    if missing := [command for command in needed if not shutil.which(command)]:
        raise InputError(
            f"{' and '.join(missing)} not found. Is this a login node of site {plan.site.name}? "
            "hpcckpt render writes the scripts anywhere."
        )
    return ", ".join(needed)


def _folder(plan: Plan) -> str:
    folder, expected = Path(plan.settings.checkpoint_folder), plan.settings.expect_filesystem
    if plan.site.mount:
        raise NotChecked(f"{folder} is mounted only in jobs, and checked there")
    existing, mount = nearest_existing(folder), mount_of(folder)
    if expected and not mount.is_a(expected):
        where = f"{existing} is on {mount.type}, not on {expected}"
        if existing == folder:
            raise InputError(f"{where}. Check that it is mounted, or change --expect-filesystem.")
        raise InputError(
            f"{folder} does not exist, and {where}. Check --account, or give --checkpoint-folder."
        )
    check_cold_is_provable(plan, kind_of(mount))
    if plan.source:
        return f"{folder} is on {mount.type}, and will only be read"
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"{existing} is not a folder that you may write in. Give another one.")
    if problem := lock_problem(plan, existing):
        raise InputError(problem)
    locks = ", and takes locks" if any(spec.needs_file_locks for spec in plan.specs) else ""
    return f"{folder} is on {mount.type}, writable{locks}"


def _sharing(plan: Plan) -> str:
    """Checks that all nodes see the folder. They must see the run directory, so it is the model."""
    if plan.site.is_local:
        return "one machine does it all"
    folder = Path(plan.settings.checkpoint_folder)
    mount, of_run_dir = mount_of(folder), mount_of(Path(plan.settings.run_dir))
    kind = kind_of(mount)
    if kind.remote and not plan.site.mount:
        return f"{mount.type} is a shared file system"
    is_own_disk = kind.in_memory or (
        mount.source.startswith("/dev/") and kind_of(of_run_dir).remote
    )
    has_several = max(each.nodes for each in plan.job_layouts) > 1
    if is_own_disk and has_several and mount != of_run_dir and not plan.site.mount:
        raise InputError(
            f"{folder} is on this machine's own {mount.type}, so the nodes would each see another "
            "folder. Give a --checkpoint-folder that they share. If they do share it, as when only "
            "they mount it, add --skip-checks."
        )
    raise NotChecked(f"only a job shows whether all nodes see the same {folder}")


def _limits(run: RunDir) -> str:
    plan, site, settings = run.plan, run.plan.site, run.plan.settings
    walltime = settings.walltime  # It is zero in a plan that was refused.
    if site.is_local:
        check_memory(plan, psutil.virtual_memory().available, "this machine has only")
    request = JobRequest(
        queue=plan.queue.target if plan.queue else "",
        nodes=max(each.nodes for each in plan.job_layouts),
        walltime=walltime,
        node_memory=estimates.node_memory(plan),
        nodelist=settings.nodelist,
        exclude=settings.exclude,
    )
    if not site.queues and site.queue_option == "partition":  # Else the profile has the limits.
        run.scheduler.check_limits(request)
    found = [f"about {text.size(request.node_memory)} of memory a node"]
    if request.queue:
        found.append(f"queue {request.queue}")
    if walltime:
        found.append(f"walltime {text.clock(walltime)}")
    return ", ".join(found)
